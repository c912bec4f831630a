//! What the libraries need of the operating system, and the standard library does not have.
//!
//! `unix.rs` and `windows.rs` have the same functions, which the first documents.

#[cfg(target_os = "linux")]
mod cgroup;
#[cfg(target_os = "linux")]
mod elf;
mod memory;
mod replace;
#[cfg_attr(unix, path = "unix.rs")]
#[cfg_attr(windows, path = "windows.rs")]
mod system;

#[cfg(target_os = "linux")]
pub use cgroup::cpu_quota;
#[cfg(target_os = "linux")]
pub use elf::{Dependencies, exports, file_exports};
pub use memory::{HostMemory, host_memory};
pub use replace::{MappedFileGuard, replace_file};
pub use system::*;

/// Paths that no file can have. When one is opened, the hook of `guanaco run` answers with another such path: see
/// [`ask_hook`]. This one asks for the app's own libggml.
pub const APP_GGML_REQUEST: &str = "/dev/null/the libggml of the app";
/// The answer is `/dev/null/` and the name of the app's release of llama.cpp.
pub const APP_RELEASE_REQUEST: &str = "/dev/null/the release of the app";
pub const ANSWER_END: &str = "/is the answer";

/// The hook's answer to a request. Opening that fails too, so nothing is loaded, and the loader's error carries it.
pub fn ask_hook(request: &'static str) -> Option<String> {
    assert!(request.starts_with("/dev/null/"), "{request} is no request");
    // SAFETY: no file can have this path, nor the one that the hook gives for it.
    let error = unsafe { Library::open(request.as_ref()) }.err()?.to_string();
    error.split_once(ANSWER_END).map(|(answer, _)| answer.into())
}
