//! Where things are, and the programs that the tasks run.

use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::{env, fs, io};

use crate::Result;
use crate::test::NoTestMatches;

/// The root of the workspace.
pub fn root() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR")).ancestors().nth(2).expect("this crate lies two folders below the root")
}

/// A path in cargo's target folder.
pub fn target(path: impl AsRef<Path>) -> PathBuf {
    env::var_os("CARGO_TARGET_DIR").map_or_else(|| root().join("target"), |folder| root().join(folder)).join(path)
}

pub fn cargo() -> Command {
    let mut cargo = tool("CARGO", "cargo");
    // What `cargo run` says about this crate would make build scripts rerun that a plain `cargo build` has run.
    for (name, _) in env::vars_os() {
        if name.to_str().is_some_and(|name| name.starts_with("CARGO_PKG_") || name.starts_with("CARGO_MANIFEST_")) {
            cargo.env_remove(name);
        }
    }
    cargo.current_dir(root());
    cargo
}

pub fn cc() -> Command {
    tool("CC", "cc")
}

pub fn cxx() -> Command {
    tool("CXX", "c++")
}

pub fn tool(variable: &str, default: &str) -> Command {
    Command::new(env::var_os(variable).unwrap_or(default.into()))
}

pub fn run(command: &mut Command) -> Result {
    let program = command.get_program().to_owned();
    let words: Vec<_> =
        [program.as_os_str()].into_iter().chain(command.get_args()).map(|word| word.to_string_lossy()).collect();
    let line = words.join(" ");
    match command.status() {
        Ok(status) if status.success() => Ok(()),
        Ok(status) if status.code() == Some(NoTestMatches::STATUS) => Err(NoTestMatches.into()),
        Ok(status) => Err(format!("`{line}` failed ({status})").into()),
        Err(error) => Err(format!("cannot run {}: {error}", program.display()).into()),
    }
}

/// What a command prints.
pub fn output(command: &mut Command) -> Result<String> {
    let program = command.get_program().display().to_string();
    let output = command.stderr(Stdio::inherit()).output().map_err(|error| format!("cannot run {program}: {error}"))?;
    if !output.status.success() {
        return Err(format!("{program} failed ({})", output.status).into());
    }
    Ok(String::from_utf8(output.stdout)?)
}

pub fn symlink(original: &Path, link: &Path) -> io::Result<()> {
    #[cfg(unix)]
    return std::os::unix::fs::symlink(original, link);
    #[cfg(windows)]
    return std::os::windows::fs::symlink_file(original, link);
}

/// Makes a folder, or empties it.
pub fn empty_folder(folder: &Path) -> Result {
    if folder.exists() {
        fs::remove_dir_all(folder)?;
    }
    Ok(fs::create_dir_all(folder)?)
}

/// Runs a command that writes `output`, unless the same command has done so since the inputs last changed.
pub fn make(output: &Path, inputs: &[PathBuf], command: &mut Command) -> Result {
    command.arg("-o").arg(output);
    let modified = |path: &Path| fs::metadata(path).and_then(|metadata| metadata.modified()).ok();
    let state = |command: &Command| {
        let times: Vec<_> = inputs.iter().map(PathBuf::as_path).chain([output]).map(modified).collect();
        format!("{command:?}\n{times:?}\n")
    };
    let record = target("made").join(output.file_name().ok_or("an output has no name")?);
    if fs::read_to_string(&record).is_ok_and(|recorded| recorded == state(command)) {
        return Ok(());
    }
    fs::create_dir_all(target("made"))?;
    fs::create_dir_all(output.parent().ok_or("an output has no folder")?)?;
    run(command)?;
    Ok(fs::write(record, state(command))?)
}

/// The files of a folder that have one of these extensions, by name. A missing folder has none.
pub fn files(folder: &Path, extensions: &[&str]) -> Result<Vec<PathBuf>> {
    if !folder.is_dir() {
        return Ok(Vec::new());
    }
    let mut paths = fs::read_dir(folder)?.map(|entry| Ok(entry?.path())).collect::<Result<Vec<_>>>()?;
    paths.retain(|path| path.extension().is_some_and(|found| extensions.iter().any(|wanted| found == *wanted)));
    paths.sort();
    Ok(paths)
}

/// Copies a file if the copy is missing or differs in size or age, so that what depends on it is not made again.
pub fn install(from: &Path, folder: &Path) -> Result {
    let to = folder.join(from.file_name().ok_or("a file has no name")?);
    let source = fs::metadata(from).map_err(|error| format!("cannot read {}: {error}", from.display()))?;
    if let Ok(copy) = fs::metadata(&to) {
        if copy.len() == source.len() && copy.modified()? >= source.modified()? {
            return Ok(());
        }
        // A running program cannot be overwritten, but it can be replaced.
        fs::remove_file(&to)?;
    }
    fs::create_dir_all(folder)?;
    fs::copy(from, to)?;
    Ok(())
}

/// Makes a command link and load the libraries in `target/dist`, whatever else is installed.
pub fn with_dist(command: &mut Command) -> &mut Command {
    for variable in ["LIBRARY_PATH", "LD_LIBRARY_PATH"] {
        let mut folders = target("dist/lib").into_os_string();
        if let Some(others) = env::var_os(variable).filter(|others| !others.is_empty()) {
            folders.extend([":".into(), others]);
        }
        command.env(variable, folders);
    }
    command
}
