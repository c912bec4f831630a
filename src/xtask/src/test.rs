//! `cargo xtask test`: every test of the project.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::Mutex;
use std::{fmt, fs, thread};

use crate::dist::{self, Part};
use crate::tools::{self, cargo, files, root, target, with_dist};
use crate::{Result, link};

const VALGRIND: [&str; 7] = [
    "valgrind",
    "--quiet",
    "--error-exitcode=99",
    // Without fair scheduling, a thread that spins at a barrier starves the one that it waits for.
    "--fair-sched=yes",
    "--leak-check=full",
    "--show-leak-kinds=definite,indirect",
    "--errors-for-leak-kinds=definite,indirect",
];

/// A program of `capi-tests` has no test with the word that was asked for.
#[derive(Debug)]
pub struct NoTestMatches;

impl NoTestMatches {
    pub const STATUS: i32 = 77;
}

impl fmt::Display for NoTestMatches {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str("no test has that word in its name")
    }
}

impl std::error::Error for NoTestMatches {}

fn is_unmatched(result: &Result) -> bool {
    result.as_ref().is_err_and(|error| error.is::<NoTestMatches>())
}

pub fn verdict(result: &Result) -> &'static str {
    match result {
        Ok(()) => "ok",
        Err(_) if is_unmatched(result) => "no such test",
        Err(_) => "FAILED",
    }
}

/// Of several programs that are given one word, it is enough that one has such a test.
pub fn drop_unmatched(mut results: Vec<Result>) -> Result<Vec<Result>> {
    results.retain(|result| !is_unmatched(result));
    if results.is_empty() { Err(NoTestMatches.into()) } else { Ok(results) }
}

/// Builds programs on every core, so that they are up to date when their turn comes. A failure shows again then.
pub fn build_ahead(sources: &[PathBuf]) {
    let waiting = Mutex::new(sources.iter());
    let next = || waiting.lock().ok()?.next();
    thread::scope(|scope| {
        for _ in 0..thread::available_parallelism().map_or(1, usize::from).min(sources.len()) {
            scope.spawn(|| {
                while let Some(source) = next() {
                    let _ = link::program(source);
                }
            });
        }
    });
}

fn programs(folder: &str) -> Result<Vec<PathBuf>> {
    files(&root().join(folder), &["c", "cpp"])
}

/// Builds a program and runs it in an empty folder of its own. `tool` is the start of the command, if any.
fn run_program(source: &Path, tool: &[&str], configure: impl FnOnce(&mut Command) -> &mut Command) -> Result {
    let result = link::program(source).and_then(|program| {
        let folder = target("scratch").join(program.file_name().unwrap_or_default());
        tools::empty_folder(&folder)?;
        let words: Vec<&Path> = tool.iter().map(Path::new).chain([program.as_path()]).collect();
        tools::run(configure(with_dist(Command::new(words[0]).args(&words[1..]).current_dir(&folder))))?;
        Ok(fs::remove_dir_all(folder)?)
    });
    println!("test {} ... {}", source.strip_prefix(root())?.display(), verdict(&result));
    result
}

/// Gives a fuzz target the inputs that once found bugs.
fn replay(source: &Path) -> Result {
    let inputs = files(&root().join("fuzz/regressions").join(source.file_stem().unwrap_or_default()), &["bin"])?;
    run_program(source, &[], |program| program.args(inputs))
}

pub fn summarize(results: Vec<Result>) -> Result {
    let failures: Vec<String> = results.into_iter().filter_map(Result::err).map(|error| error.to_string()).collect();
    if !failures.is_empty() {
        return Err(failures.join("\n").into());
    }
    println!("all tests passed");
    Ok(())
}

/// Runs the programs in `capi-tests/device`, and that of the MoE cache, on a device of the libraries that are built.
/// Two devices with a comma between them run that of splitting instead. With a word, only the tests that have it in
/// their names run.
pub fn on_device(name: &str, word: Option<&str>) -> Result {
    let folder = root().join("capi-tests/device");
    if name.contains(',') {
        let source = root().join("capi-tests/splitting.cpp");
        return run_program(&source, &[], |program| program.args(word).env("TEST_DEVICES", name));
    }
    let sources = [files(&folder, &["cpp"])?, vec![root().join("capi-tests/moe_cache.cpp")]].concat();
    build_ahead(&sources);
    let usual = sources.into_iter().map(|source| (source, None));
    let mut results = Vec::new();
    for (source, variable) in usual.chain([(folder.join("models.cpp"), Some(("GUANACO_GPU_INVARIANT", "1")))]) {
        results.push(run_program(&source, &[], |program| program.args(word).env("TEST_DEVICES", name).envs(variable)));
    }
    summarize(drop_unmatched(results)?)
}

pub fn run() -> Result {
    dist::build(Part::ALL)?;
    // In release, so that the kernels are built once. The generator of the headers is tested by running it.
    let rust_tests = ["test", "--release", "--workspace", "--exclude", "headers", "--no-fail-fast"];
    let mut results = vec![tools::run(with_dist(cargo().args(rust_tests)))];

    let tests = programs("capi-tests")?;
    let fuzz_targets = programs("fuzz")?;
    let only_built = [programs("examples")?, programs("capi-tests/measure")?].concat();
    build_ahead(&[tests.as_slice(), &fuzz_targets, &only_built].concat());
    results.extend(tests.iter().map(|source| run_program(source, &[], |program| program)));
    results.extend(fuzz_targets.iter().map(|source| replay(source)));
    results.extend(only_built.iter().map(|source| link::program(source).map(drop)));
    results.push(crate::headers(&["--check"]));
    summarize(results)
}

/// Runs the named programs of `capi-tests`, or all, under valgrind. A leak is a failure too.
pub fn memcheck(names: &[&str]) -> Result {
    let mut sources = programs("capi-tests")?;
    let is_named = |source: &PathBuf, name: &str| source.file_stem().is_some_and(|stem| stem == name);
    if let Some(name) = names.iter().find(|name| !sources.iter().any(|source| is_named(source, name))) {
        return Err(format!("capi-tests has no program named {name}").into());
    }
    sources.retain(|source| names.is_empty() || names.iter().any(|name| is_named(source, name)));
    dist::build(&[Part::Ggml, Part::Llama])?;
    tools::run(cargo().args(["build", "--release", "--package", "ggml-tests", "--example", "ggml_mock"]))?;
    build_ahead(&sources);
    let suppressions = format!("--suppressions={}", root().join("capi-tests/support/valgrind.supp").display());
    let valgrind = [VALGRIND.as_slice(), &[&suppressions]].concat();
    summarize(sources.iter().map(|source| run_program(source, &valgrind, |program| program)).collect())
}

pub fn growth() -> Result {
    dist::build(&[Part::Ggml, Part::Llama])?;
    run_program(&root().join("capi-tests/measure/growth.cpp"), &[], |program| program)
}
