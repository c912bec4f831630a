//! What the GPU back ends share.
//!
//! [`lower`] turns a graph into launches of the kernels in `kernels/shared`, in waves that need no barrier within.
//! [`family`] builds ggml's devices, buffers and back ends on that. A back end itself is only a [`driver`]: it
//! allocates memory, compiles a [`Source`] under its prelude, and queues work.

pub mod disk_cache;
pub mod driver;
mod grids;
mod launch;
pub mod lower;
pub mod plugin;
mod runtime;
mod source;
mod view;
mod waves;

pub use launch::Launch;
pub use runtime::{family, with_queue};
pub use source::Source;
