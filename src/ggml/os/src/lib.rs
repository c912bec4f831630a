//! What the libraries need of the operating system, and the standard library does not have.
//!
//! `unix.rs` and `windows.rs` have the same functions, which the first documents.

mod replace;
#[cfg_attr(unix, path = "unix.rs")]
#[cfg_attr(windows, path = "windows.rs")]
mod system;

pub use replace::replace_file;
pub use system::*;
