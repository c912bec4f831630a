//! The project's tasks: `cargo xtask TASK`.
#![forbid(unsafe_code)]

mod archive;
mod bench;
mod demo;
mod dist;
mod install;
mod kernels;
mod link;
mod linker;
mod test;
mod tools;

use std::process::ExitCode;

use dist::Part;

type Result<T = ()> = std::result::Result<T, Box<dyn std::error::Error + Send + Sync>>;

const USAGE: &str = "usage: cargo xtask TASK

  dist [--only PART]          build the libraries, headers and programs into target/dist, or one of
                              ggml, llama, vulkan, cuda, metal and guanaco
  install --prefix DIR        copy those, and the static libraries, into DIR/{bin,include,lib}
  package                     put the same into an archive in target/package
  bench --against DIR ARGS    run the llama-bench of a llama.cpp build, with ARGS, on its libraries and on ours
  demo [MODEL.gguf [PROMPT]]  answer a prompt with the C example, by default on a small model that it fetches
  test                        run the Rust tests and the programs in capi-tests/, and check the headers
  test-device NAME [WORD]     after dist, test a GPU such as Vulkan0 against the CPU
  test-kernels [WORD]         compile the CUDA kernels, run them and Metal's on the CPU, and lint the Metal driver
  memcheck [PROGRAM...]       run the programs in capi-tests/ under valgrind
  growth                      measure how time and memory grow with the size of the input
  headers [--check]           generate include/ from the Rust sources, or check that it is up to date";

fn headers(flags: &[&str]) -> Result {
    tools::run(tools::cargo().args(["run", "--quiet", "--package", "headers", "--"]).args(flags))
}

fn run(arguments: &[&str]) -> Result {
    match arguments {
        ["dist"] => dist::build(Part::ALL),
        ["dist", "--only", "ggml"] => dist::build(&[Part::Ggml]),
        ["dist", "--only", "llama"] => dist::build(&[Part::Llama]),
        ["dist", "--only", "guanaco"] if linker::IS_MACOS => dist::build(&[Part::Command]),
        ["dist", "--only", "guanaco"] => {
            dist::build(&[Part::Ggml, Part::Llama, Part::Translate, Part::Redirect, Part::Command])
        }
        ["dist", "--only", "vulkan"] => dist::build(&[Part::Ggml, Part::Vulkan]),
        ["dist", "--only", "cuda"] => dist::build(&[Part::Ggml, Part::Cuda]),
        ["dist", "--only", "metal"] => dist::build(&[Part::Ggml, Part::Metal]),
        ["install", "--prefix", prefix] => install::everything(prefix.as_ref()),
        ["install", "--prefix", prefix, "--for-wheel"] => install::for_wheel(prefix.as_ref()),
        ["package"] => install::package(),
        ["bench", "--against", build, rest @ ..] => bench::run(build.as_ref(), rest),
        ["demo", rest @ ..] if rest.len() <= 2 => demo::run(rest.first().copied(), rest.get(1).copied()),
        ["test"] => test::run(),
        ["test-device", name, word @ ..] if word.len() <= 1 => test::on_device(name, word.first().copied()),
        ["test-kernels", word @ ..] if word.len() <= 1 => kernels::test(word.first().copied()),
        ["memcheck", names @ ..] => test::memcheck(names),
        ["growth"] => test::growth(),
        ["headers", flags @ ..] if matches!(flags, [] | ["--check"]) => headers(flags),
        ["help" | "--help" | "-h"] => {
            println!("{USAGE}");
            Ok(())
        }
        _ => Err(USAGE.into()),
    }
}

fn main() -> ExitCode {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    match run(&arguments.iter().map(String::as_str).collect::<Vec<_>>()) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("{error}");
            ExitCode::FAILURE
        }
    }
}
