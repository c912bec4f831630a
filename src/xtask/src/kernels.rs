//! `cargo xtask test-kernels`: all that can be tested of CUDA and Metal without their hardware.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::PathBuf;
use std::process::Command;
use std::sync::Mutex;
use std::time::Instant;
use std::{env, fs, thread};

use crate::dist::{self, Part};
use crate::tools::{cxx, empty_folder, files, make, root, run, target, with_dist};
use crate::{Result, link, test};

const NVRTC_PACKAGE: &str = "nvidia-cuda-nvrtc==13.5.79";
const MOCK: &str = "libcuda.so.1";
const APPLE: &str = "aarch64-apple-darwin";

struct Job {
    name: String,
    command: Command,
}

/// Runs the jobs on every core, in their order.
fn run_all(jobs: Vec<Job>) -> Vec<Result> {
    let waiting = Mutex::new(jobs.into_iter());
    let work = || {
        let mut outcomes = Vec::new();
        for Job { name, mut command } in std::iter::from_fn(|| waiting.lock().ok()?.next()) {
            let start = Instant::now();
            let result = run(&mut command);
            println!("test {name} ... {} ({:.0?})", test::verdict(&result), start.elapsed());
            outcomes.push(result);
        }
        outcomes
    };
    thread::scope(|scope| {
        let workers: Vec<_> = (0..cores()).map(|_| scope.spawn(work)).collect();
        workers.into_iter().flat_map(|worker| worker.join().expect("running a job does not panic")).collect()
    })
}

fn cores() -> usize {
    thread::available_parallelism().map_or(1, usize::from)
}

fn emulator_path(path: &str) -> PathBuf {
    target("emulator").join(path)
}

struct Emulator {
    sources: PathBuf,
    /// For compiled kernels. It is named after the emulator's own sources.
    cache: PathBuf,
    metal_plugin: PathBuf,
}

impl Emulator {
    fn build() -> Result<Self> {
        let sources = root().join("kernels/emulator");
        let others = vec![sources.join("metal_stdlib"), root().join("kernels/cuda/vectors.h")];
        let inputs = [files(&sources, &["h", "cpp"])?, others].concat();
        let compiler = |kind: &str| {
            let mut compiler = cxx();
            compiler.current_dir(&sources).args(["-std=c++17", "-O1", "-Wall", "-fPIC", kind]);
            compiler
        };
        let fibers = emulator_path("fibers.o");
        make(&fibers, &inputs, compiler("-c").arg("fibers.cpp"))?;
        let mocks = ["mock_driver.cpp", "mock_nvrtc.cpp", "mock_cublaslt.cpp"];
        make(&emulator_path(MOCK), &inputs, compiler("-shared").args(mocks).arg(&fibers))?;
        make(&emulator_path("libcuda.so"), &inputs, compiler("-shared").arg("stub_driver.cpp"))?;

        let mut hasher = DefaultHasher::new();
        for input in &inputs {
            fs::read(input)?.hash(&mut hasher);
        }
        let cache = emulator_path(&format!("compiled/{:x}", hasher.finish()));
        if !cache.exists() {
            empty_folder(&emulator_path("compiled"))?;
            fs::create_dir(&cache)?;
        }
        empty_folder(&emulator_path("images"))?;
        empty_folder(&emulator_path("texts"))?;
        Ok(Self { metal_plugin: link::plugin_into(&emulator_path(""), "emulator", &[fibers])?, sources, cache })
    }

    /// A program of `capi-tests`, on a mock GPU of some compute capability or else on Metal's kernels. A setting is
    /// `VARIABLE=VALUE`.
    fn job(&self, source: &str, capability: Option<u32>, word: Option<&str>, settings: &[&str]) -> Result<Job> {
        let program = link::program(&root().join("capi-tests").join(source))?;
        let device = capability.map_or("Metal".into(), |number| format!("sm_{number}"));
        let name = [&[source, &device], word.as_slice(), settings].concat().join(" ");
        let folder = emulator_path("scratch").join(name.replace('/', " "));
        empty_folder(&folder)?;
        let mut command = Command::new(program);
        with_dist(&mut command).args(word).current_dir(folder);
        command.envs(settings.iter().filter_map(|setting| setting.split_once('=')));
        command.env("EMULATOR_SOURCES", &self.sources).env("EMULATOR_CACHE", &self.cache);
        command.env("GGML_VK_VISIBLE_DEVICES", "").env("GUANACO_KERNEL_CACHE", emulator_path("images"));
        match capability {
            Some(number) => command
                .env("LD_LIBRARY_PATH", env::join_paths([emulator_path(""), target("dist/lib")])?)
                .env("GUANACO_NVRTC", emulator_path(MOCK))
                .env("GUANACO_CUBLASLT", emulator_path(MOCK))
                .env("MOCK_CUDA_CAPABILITY", number.to_string())
                .env("MOCK_CUDA_TEXTS", emulator_path("texts"))
                .env("TEST_DEVICES", "CUDA0"),
            None => command.env("GGML_BACKEND_PATH", &self.metal_plugin).env("TEST_DEVICES", "Emulated0"),
        };
        Ok(Job { name, command })
    }

    fn jobs(&self, word: Option<&str>) -> Result<Vec<Job>> {
        let programs = [
            "device/graphs.cpp",
            "device/models.cpp",
            "device/transfers.cpp",
            "cuda/functions.cpp",
            "cuda/self_test.cpp",
            "cuda/variants.cpp",
            "cuda/tuner.cpp",
            "cuda/decode.cpp",
        ];
        test::build_ahead(&programs.map(|source| root().join("capi-tests").join(source)));
        let [graphs, models, transfers, functions, self_test, variants, tuner, decode] = programs;
        let shared = "GUANACO_GPU_VARIANT=shared";
        // No variant has this name, so each problem gets its first. The tuner's own search depends on the time.
        let first = "GUANACO_GPU_VARIANT=first";
        let mut jobs = vec![
            self.job(variants, Some(90), word, &[]),
            self.job(graphs, None, word, &[]),
            self.job(graphs, Some(90), word, &[shared]),
            self.job(models, None, word, &[]),
            self.job(models, Some(90), word, &[shared]),
            self.job(models, Some(90), word, &[first, "GUANACO_GPU_INVARIANT=1"]),
            self.job(decode, Some(86), word, &[first]),
            self.job(tuner, Some(90), word, &[]),
            self.job(transfers, Some(90), word, &[]),
            self.job(functions, Some(90), word, &[]),
            self.job(self_test, Some(90), word, &[]),
            // Turing has smaller instructions for its tensor cores.
            self.job(graphs, Some(75), word.or(Some("mul_mat")), &[]),
        ];
        // Vulkan's widest subgroups, on the kernels that depend on their size.
        let wide = ["tile", "flash_attn in", "fused", "vocabulary", "gated_delta_net"];
        let wide = if word.is_some() { word.as_slice() } else { &wide };
        jobs.extend(wide.iter().map(|word| self.job(graphs, None, Some(word), &["EMULATOR_SUBGROUP=64"])));
        jobs.into_iter().collect()
    }
}

/// `GUANACO_NVRTC`, or else NVIDIA's package from PyPI.
fn nvrtc() -> Result<PathBuf> {
    if let Some(chosen) = env::var_os("GUANACO_NVRTC") {
        return Ok(chosen.into());
    }
    let library = target("nvrtc/nvidia/cu13/lib/libnvrtc.so.13");
    if !library.exists() {
        let install = ["-m", "pip", "install", "--quiet", "--disable-pip-version-check", NVRTC_PACKAGE, "--target"];
        run(Command::new("python3").args(install).arg(target("nvrtc")))?;
    }
    Ok(library)
}

/// Whether a kernel is a tuned one that a Q4_K_M model runs. Those come in every variant.
fn is_hot(text: &str) -> bool {
    let defines = |name| text.contains(&format!("#define {name}"));
    defines("IS_TUNED") && ["USES_Q4_K", "USES_Q6_K", "HEAD_DIM"].into_iter().any(defines)
}

/// Runs the real NVRTC on each kernel source that the mock one was given.
fn compilations() -> Result<Vec<Job>> {
    let library = nvrtc()?;
    let texts = files(&emulator_path("texts"), &["cu"])?;
    let texts_where = |holds: fn(&str) -> bool| {
        texts.iter().filter(|path| fs::read_to_string(path).is_ok_and(|text| holds(&text))).collect::<Vec<_>>()
    };
    let job = |capability: &str, texts: Vec<&PathBuf>| {
        let mut command = Command::new(target("release/nvrtc-report"));
        // NVRTC would take what it has compiled before from the driver's cache, and give no figures.
        command.arg(&library).arg(capability).args(texts).env("CUDA_CACHE_DISABLE", "1");
        Job { name: format!("NVRTC sm_{capability}"), command }
    };
    let mut jobs = Vec::from(["80", "90"].map(|capability| job(capability, texts.iter().collect())));
    jobs.extend(["120", "86", "89"].map(|capability| job(capability, texts_where(is_hot))));
    jobs.push(job("75", texts_where(|text| text.contains("#define TILE 128u"))));
    Ok(jobs)
}

/// Clippy for macOS, with the toolchain that `.ci/other-systems` uses too.
fn metal_lint() -> Result<Job> {
    run(Command::new(root().join(".ci/rust-for-others")).arg(target("rust-for-others")))?;
    let tools = target("rust-for-others/bin");
    let mut command = Command::new(tools.join("cargo"));
    let path = env::var_os("PATH").unwrap_or_default();
    command.env("PATH", env::join_paths([tools.clone()].into_iter().chain(env::split_paths(&path)))?);
    command.env("RUSTC", tools.join("rustc")).env_remove("CARGO").current_dir(root());
    // It keeps ggml-exception from compiling its C++, which would need a compiler for macOS.
    command.env("DOCS_RS", "1");
    command.args(["clippy", "--quiet", "--locked", "--package", "ggml-metal", "--target", APPLE, "--target-dir"]);
    command.arg(target("others")).args(["--", "-D", "warnings"]);
    Ok(Job { name: format!("clippy ggml-metal {APPLE}"), command })
}

/// With a word, only the tests that have it in their names are run, and only their kernels compiled.
pub fn test(word: Option<&str>) -> Result {
    // With fewer parts, cargo would choose other features and compile everything again.
    dist::build(&[Part::ALL, &[Part::Emulator]].concat())?;
    let mut results = test::drop_unmatched(run_all(Emulator::build()?.jobs(word)?))?;
    results.extend(run_all([metal_lint()?].into_iter().chain(compilations()?).collect()));
    test::summarize(results)
}
