//! What the GPU backends share.
//!
//! [`lower`] turns a graph into kernel launches, in sets that may run concurrently. [`registration`] builds ggml's
//! devices, buffers and backends on that. A backend itself is only a [`driver`]: it allocates memory, compiles a
//! [`Source`] under its prelude, and queues work. It may also have [kernels of its own](driver::DriverKernels).

mod barriers;
pub mod disk_cache;
pub mod driver;
mod grids;
mod launch;
pub mod lower;
mod parts;
pub mod plugin;
pub mod problem;
mod runtime;
mod source;
mod tuning;
mod view;

pub use launch::{Call, Launch};
pub use parts::{PartSize, split_into_parts};
pub use runtime::{registration, with_queue};
pub use source::{KernelFile, LaunchAttributes, Source};
pub use view::View;
