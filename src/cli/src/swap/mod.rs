//! `guanaco check` and `guanaco run`: running a program that was built for llama.cpp on our libraries.

mod binary;
mod probe;
mod survey;

use std::env;
use std::ffi::{OsStr, OsString};
use std::os::unix::fs::PermissionsExt;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, bail, ensure};
use binary::Binary;
use guanaco_redirect::{HOOK, Role, SONAMES, STRICT_VARIABLE, TRANSLATOR};
pub use probe::Probe;
use survey::{Survey, Swap};

use crate::output::{errln, outln};

const VERSION: &str = env!("CARGO_PKG_VERSION");

/// Say whether a program or library that was built for llama.cpp will run on Guanaco.
#[derive(clap::Args)]
pub struct Check {
    /// A path, or the name of a program in PATH
    program_or_library: PathBuf,
}

/// Run a program that was built for llama.cpp on Guanaco's libraries, whatever its RPATH says
#[derive(clap::Args)]
pub struct Run {
    /// End any process that would keep its own libraries
    #[arg(long)]
    strict: bool,
    /// The program and its arguments
    #[arg(required = true, trailing_var_arg = true, value_name = "PROGRAM")]
    command_line: Vec<OsString>,
}

/// Print `replace`, `translate [RELEASE]` or `keep REASON`, for the hook of `run` and for `guanaco.activate()`
#[derive(clap::Args)]
pub struct Verdict {
    /// One of llama.cpp's libraries
    library: PathBuf,
    /// The program or library that has asked for it
    requester: Option<PathBuf>,
}

fn library_folder() -> Result<PathBuf> {
    crate::installation::library_folder(SONAMES.into_iter().chain([HOOK, TRANSLATOR]))
}

fn prefers_guanaco_gpus() -> bool {
    env::var_os("GUANACO_GPU_BACKEND").is_some_and(|choice| choice.eq_ignore_ascii_case("guanaco"))
}

/// How an app's libraries are replaced, in words that follow those of their replacement.
fn translation(swap: Swap) -> String {
    match swap {
        Swap::Direct => String::new(),
        Swap::Translated(Some(release)) => format!(", with the interface of llama.cpp {release}"),
        Swap::Translated(None) => ", with the interface of another release of ggml".into(),
    }
}

/// Finds a program as a shell does.
fn locate(name: &Path) -> Result<PathBuf> {
    if name.as_os_str().as_encoded_bytes().contains(&b'/') {
        return Ok(name.to_owned());
    }
    let is_program =
        |path: &PathBuf| path.metadata().is_ok_and(|file| file.is_file() && file.permissions().mode() & 0o111 != 0);
    let found = env::split_paths(&env::var_os("PATH").unwrap_or_default())
        .map(|folder| Path::new(".").join(folder).join(name))
        .find(is_program);
    found.with_context(|| format!("there is no program {} in PATH", name.display()))
}

/// Other tools' `run` takes a model, so people try that here.
fn refuse_model(given: &Path) -> Result<()> {
    // A bare name may be that of a program in PATH, whatever file of that name is here.
    let has_folder = given.components().count() > 1;
    let is_model = given.extension().is_some_and(|extension| extension.eq_ignore_ascii_case("gguf"))
        || has_folder && crate::convert::is_gguf(given);
    ensure!(
        !is_model,
        "{0} is a model, not a program. Name one of llama.cpp's programs, and give it the model:\n  \
         guanaco run llama-cli -m {0}\n  guanaco run llama-server -m {0}",
        given.display()
    );
    Ok(())
}

impl Check {
    pub fn run(self) -> Result<()> {
        let given = self.program_or_library;
        refuse_model(&given)?;
        let path = if given.exists() { Path::new(".").join(&given) } else { locate(&given)? };
        let survey = Survey::of(&path, &library_folder()?, None)?;
        survey.refuse_if_unfit(&given)?;
        if survey.replaced.is_empty() {
            bail!(
                "{} does not link llama.cpp's libraries. If it starts a program or opens a library that does, check that",
                given.display()
            );
        }
        for family in &survey.linked_backends {
            outln!("it keeps its own {family} backend");
        }
        outln!(
            "{} will run on Guanaco {VERSION}, which replaces {} and has all {} functions that it imports from them{}",
            given.display(),
            Vec::from_iter(survey.replaced).join(", "),
            survey.n_imports,
            translation(survey.swap)
        );
        Ok(())
    }
}

impl Verdict {
    fn swap(&self) -> Result<Swap> {
        let folder = library_folder()?;
        let mut subject = &self.library;
        if let Some(requester) = &self.requester
            && let Ok(binary) = Binary::read_library(requester)
        {
            ensure!(
                !binary.exports.contains("llama_decode"),
                "{} is a libllama that has been loaded under another name, and needs its own libggml",
                requester.display()
            );
            // One that opens the library by `dlopen` shows no imports.
            if binary.needed.iter().any(|name| Role::of(name) != Role::Unrelated) {
                subject = requester;
            }
        }
        let survey = Survey::of(subject, &folder, self.library.parent())?;
        survey.refuse_if_unfit(subject)?;
        Ok(survey.swap)
    }

    pub fn run(self) -> Result<()> {
        match self.swap() {
            Ok(Swap::Direct) => outln!("replace"),
            Ok(Swap::Translated(None)) => outln!("translate"),
            Ok(Swap::Translated(Some(release))) => outln!("translate {release}"),
            Err(reason) => outln!("keep {reason:#}"),
        }
        Ok(())
    }
}

impl Run {
    /// Returns only on failure: the program replaces this process.
    pub fn run(self) -> Result<()> {
        let (given, arguments) = self.command_line.split_first().context("name a program")?;
        refuse_model(given.as_ref())?;
        let path = locate(given.as_ref())?;
        let folder = library_folder()?;
        let survey = Survey::of(&path, &folder, None)?;
        survey.refuse_if_unfit(given.as_ref())?;

        let others = env::var_os("LD_AUDIT").unwrap_or_default();
        // Under another `guanaco run`, the innermost decides.
        let others =
            env::split_paths(&others).filter(|hook| hook.file_name().is_some_and(|name| name != OsStr::new(HOOK)));
        let hooks = env::join_paths(others.chain([folder.join(HOOK)]))
            .with_context(|| format!("the loader cannot take a path with a colon: {}", folder.display()))?;

        let what = if survey.replaced.is_empty() { "any llama.cpp that is loaded by " } else { "" };
        let how = translation(survey.swap);
        errln!("guanaco: running {what}{} on Guanaco {VERSION} ({}){how}", given.display(), folder.display());
        let mut program = Command::new(&path);
        if self.strict {
            program.env(STRICT_VARIABLE, "1");
        }
        let error = program.arg0(given).args(arguments).env("LD_AUDIT", hooks).exec();
        Err(error).with_context(|| format!("cannot run {}", path.display()))
    }
}
