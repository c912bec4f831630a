//! What the libraries need of the operating system, and the standard library does not have.
//!
//! `unix.rs` and `windows.rs` have the same functions, which the first documents.

#[cfg(target_os = "linux")]
mod cgroup;
mod memory;
mod replace;
#[cfg_attr(unix, path = "unix.rs")]
#[cfg_attr(windows, path = "windows.rs")]
mod system;

#[cfg(target_os = "linux")]
pub use cgroup::cpu_quota;
pub use memory::{HostMemory, host_memory};
pub use replace::{MappedFileGuard, replace_file};
pub use system::*;

/// A path that no file can have. When libggml opens it, the hook of `guanaco run` gives the app's own libggml instead.
pub const APP_GGML_REQUEST: &str = "/dev/null/the libggml of the app";
