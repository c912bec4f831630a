//! `cargo xtask test`: every test of the project.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::Mutex;
use std::{fs, thread};

use crate::dist::{self, Part};
use crate::tools::{self, cargo, files, root, target, with_dist};
use crate::{Result, link};

/// Builds programs on every core, so that they are up to date when their turn comes. A failure shows again then.
fn build_ahead(sources: &[PathBuf]) {
    let waiting = Mutex::new(sources.iter());
    let next = || waiting.lock().ok()?.next();
    thread::scope(|scope| {
        for _ in 0..thread::available_parallelism().map_or(1, usize::from).min(sources.len()) {
            scope.spawn(|| std::iter::from_fn(next).for_each(|source| drop(link::program(source))));
        }
    });
}

/// Builds a program and runs it in an empty folder of its own.
fn run_program(source: &Path, configure: impl FnOnce(&mut Command) -> &mut Command) -> Result {
    let program = link::program(source)?;
    let folder = target("scratch").join(program.file_name().unwrap_or_default());
    if folder.exists() {
        fs::remove_dir_all(&folder)?;
    }
    fs::create_dir_all(&folder)?;
    tools::run(configure(with_dist(Command::new(program).current_dir(&folder))))?;
    Ok(fs::remove_dir_all(folder)?)
}

/// Runs the programs in `capi-tests/device` on a device of the libraries that are built, perhaps only the tests with
/// a word in their names.
pub fn on_device(name: &str, word: Option<&str>) -> Result {
    let folder = root().join("capi-tests/device");
    let sources = files(&folder, &["cpp"])?;
    build_ahead(&sources);
    let usual = sources.into_iter().map(|source| (source, None));
    for (source, variable) in usual.chain([(folder.join("models.cpp"), Some(("GUANACO_GPU_INVARIANT", "1")))]) {
        run_program(&source, |program| program.args(word).env("TEST_DEVICE", name).envs(variable))?;
    }
    println!("all tests passed on {name}");
    Ok(())
}

pub fn run() -> Result {
    dist::build(&Part::ALL)?;
    // In release, so that the kernels are built once. The generator of the headers is tested by running it.
    let rust_tests = ["test", "--release", "--workspace", "--exclude", "headers", "--no-fail-fast"];
    let mut results = vec![tools::run(with_dist(cargo().args(rust_tests)))];

    let programs = |folder| files(&root().join(folder), &["c", "cpp"]);
    let (tests, examples) = (programs("capi-tests")?, programs("examples")?);
    build_ahead(&[tests.as_slice(), &examples].concat());
    for source in tests {
        let result = run_program(&source, |program| program);
        println!(
            "test {} ... {}",
            source.strip_prefix(root())?.display(),
            if result.is_ok() { "ok" } else { "FAILED" }
        );
        results.push(result);
    }
    results.extend(examples.iter().map(|source| link::program(source).map(drop)));
    results.push(crate::headers(&["--check"]));

    let failures: Vec<String> = results.into_iter().filter_map(Result::err).map(|error| error.to_string()).collect();
    if failures.is_empty() {
        println!("all tests passed");
    }
    if failures.is_empty() { Ok(()) } else { Err(failures.join("\n").into()) }
}
