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
pub use elf::Dependencies;
pub use memory::{HostMemory, host_memory};
pub use replace::{MappedFileGuard, replace_file};
pub use system::*;

/// A path that no file can have. When libggml opens it, the hook of `guanaco run` answers with the path of the app's own
/// libggml and [`APP_GGML_END`]. Opening that fails too, so nothing is loaded, and the loader's error carries the path.
pub const APP_GGML_REQUEST: &str = "/dev/null/the libggml of the app";
pub const APP_GGML_END: &str = "/is the libggml of the app";
