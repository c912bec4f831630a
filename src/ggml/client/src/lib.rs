//! A safe way to use libggml, ours or llama.cpp's, through its public C functions alone.
//!
//! - [`Device`] and [`BufferType`] say where memory and work can go.
//! - [`Storage`] holds tensors that outlive a graph, such as weights and the KV cache.
//! - [`Graph`] and [`Tensor`] describe a computation. Every operator checks its operands first, so a wrong shape is
//!   an [`Error`] from [`Graph::build`] and never reaches ggml, which would abort.
//! - [`Scheduler`] runs a graph.
//!
//! Safe code cannot reach freed memory through this crate: graphs and transfers keep alive what they use. Tensor data
//! is never lent as a reference while a backend may use it. It is not locked, though: whoever writes a [`Stored`]
//! tensor must first wait for the graphs and threads that use it, or they see unspecified values.

mod callback;
mod device;
mod graph;
mod meta;
mod ops;
mod optimizer;
mod region;
mod scheduler;
mod storage;
pub mod sys;
mod tensor;
mod weight_copy;

use std::ffi::{CStr, c_char};

pub use callback::Callback;
pub use device::{BufferType, Device, Registry};
pub use ggml_abi::{ggml_glu_op as Glu, ggml_op as Op, ggml_type as Type, ggml_unary_op as Unary};
pub use ggml_exception::{Exception, MayThrow, catch, catch_raised};
pub use ggml_ops::RopeParams;
pub use graph::{Graph, Port, UnloadedGraph};
pub use half::f16;
pub use meta::ShardSpec;
pub use ops::{AttentionParams, Clock};
pub use optimizer::{Dataset, Optimizer, OptimizerParams};
pub use region::Region;
pub use scheduler::{Backends, Reallocations, Scheduler, SchedulerParams, Threads};
pub use storage::{Backing, MappedAt, Storage, Stored, TensorSpec};
pub use tensor::{Element, Tensor};
pub use weight_copy::{CopyCallback, WeightCopy};

#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// An operator cannot take the operands that it was given.
    #[error("{0}")]
    Operands(String),
    #[error("cannot allocate {:.2} MiB of {buffer_type} memory", *bytes as f64 / 1048576.0)]
    OutOfMemory { buffer_type: String, bytes: usize },
    #[error("cannot allocate the compute buffers")]
    NoComputeBuffers,
    #[error("a graph may have at most {0} tensors")]
    GraphTooLarge(usize),
    #[error("no device can compute {0}")]
    Unsupported(String),
    #[error("the backend of {0} did not start")]
    NoBackend(String),
    #[error("the abort callback stopped the computation")]
    Aborted,
    /// The device's buffers, and anything read from them since, are invalid.
    #[error("the device {0} has failed")]
    DeviceFailed(String),
    #[error("the computation failed")]
    ComputeFailed,
    #[error(transparent)]
    Exception(#[from] Exception),
}

pub type Result<T> = std::result::Result<T, Error>;

/// A vector of `len` zeros, or an error if it cannot be allocated.
pub fn zeros<T: Clone + Default>(len: usize) -> Result<Vec<T>> {
    let mut values = Vec::new();
    let out_of_memory =
        |_| Error::OutOfMemory { buffer_type: "host".into(), bytes: len.saturating_mul(size_of::<T>()) };
    values.try_reserve_exact(len).map_err(out_of_memory)?;
    values.resize(len, T::default());
    Ok(values)
}

/// Microseconds on ggml's clock.
pub fn time_us() -> i64 {
    sys::ggml_time_init();
    sys::ggml_time_us()
}

/// # Safety
/// `text` must be null or a C string.
unsafe fn owned_text(text: *const c_char) -> Option<String> {
    // SAFETY: the caller promises that `text` is a C string if it is not null.
    (!text.is_null()).then(|| unsafe { CStr::from_ptr(text) }.to_string_lossy().into_owned())
}
