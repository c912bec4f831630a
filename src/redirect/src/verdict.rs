//! What becomes of the libraries of another release. `guanaco verdict` decides, since a probe must not run in the app.

use std::io::{self, Read};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::{Mutex, MutexGuard, OnceLock, PoisonError};

use crate::audit::report_kept;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Verdict {
    /// By our libraries themselves.
    Replace,
    /// By the translating library.
    Translate,
    Keep,
}

/// The release that the translating library is to have. There can be only one in a process.
static RELEASE: OnceLock<String> = OnceLock::new();

/// The libraries in one folder belong together, and are all replaced or all kept.
fn verdicts() -> MutexGuard<'static, Vec<(PathBuf, Verdict)>> {
    static VERDICTS: Mutex<Vec<(PathBuf, Verdict)>> = Mutex::new(Vec::new());
    VERDICTS.lock().unwrap_or_else(PoisonError::into_inner)
}

fn folder_of(library: &Path) -> PathBuf {
    library.parent().and_then(|folder| folder.canonicalize().ok()).unwrap_or_default()
}

fn ask_command(library: &Path, requester: &Path, own_folder: &Path) -> io::Result<String> {
    let mut command = Command::new(own_folder.join("../bin/guanaco"));
    command.arg("verdict").args([library, requester]).env_remove("LD_AUDIT").stdin(Stdio::null());
    let mut child = command.stdout(Stdio::piped()).spawn()?;
    let mut answer = String::new();
    child.stdout.take().ok_or(io::ErrorKind::BrokenPipe)?.read_to_string(&mut answer)?;
    // An app that ignores SIGCHLD, or reaps every child, leaves no status to wait for.
    let _ = child.wait();
    Ok(answer)
}

fn decide(library: &Path, requester: &Path, own_folder: &Path) -> Result<Verdict, String> {
    let answer = ask_command(library, requester, own_folder).map_err(|error| format!("cannot run guanaco: {error}"))?;
    let answer = answer.trim_end();
    match answer.split_once(' ').unwrap_or((answer, "")) {
        ("replace", _) => Ok(Verdict::Replace),
        // libggml alone needs no struct of a particular release.
        ("translate", "") => Ok(Verdict::Translate),
        ("translate", release) => match RELEASE.get_or_init(|| release.into()) {
            first if first == release => Ok(Verdict::Translate),
            first => Err(format!("{} is of llama.cpp {release}, and it has loaded {first} already", library.display())),
        },
        ("keep", reason) => Err(reason.into()),
        _ => Err(format!("guanaco gave no verdict on {}", library.display())),
    }
}

/// The verdict on a library that `requester` has asked for. The first that keeps a folder's libraries is reported.
pub fn of(library: &Path, requester: &Path, own_folder: &Path) -> Verdict {
    let folder = folder_of(library);
    let mut verdicts = verdicts();
    if let Some(&(_, verdict)) = verdicts.iter().find(|(known, _)| *known == folder) {
        return verdict;
    }
    let verdict = decide(library, requester, own_folder).unwrap_or_else(|reason| {
        report_kept(&reason);
        Verdict::Keep
    });
    verdicts.push((folder, verdict));
    verdict
}

pub fn is_translated(library: &Path) -> bool {
    verdicts().contains(&(folder_of(library), Verdict::Translate))
}

pub fn release() -> Option<&'static str> {
    RELEASE.get().map(String::as_str)
}
