//! ggml without a backend.
//!
//! A [`Context`] holds tensors, and its methods in [`build`] describe computations on them. [`graph`] puts those in
//! order and derives their gradients, [`alloc`] gives them memory, and a [`Scheduler`] spreads them over the back
//! ends that the [`Registry`] knows.
//!
//! Like the C interface, graph building cannot report a mistake such as a wrong shape: it aborts, through the abort
//! callback.

pub mod alloc;
mod app_ggml;
pub mod build;
mod context;
pub mod gguf;
pub mod graph;
pub mod opt;
mod plugins;
mod registry;
pub mod sched;
pub mod tensor;

pub use app_ggml::AppGgml;
pub use context::{Context, Object, TENSOR_OVERHEAD};
pub use plugins::PluginError;
pub use registry::Registry;
pub use sched::Scheduler;

type TensorMap<V> = rustc_hash::FxHashMap<ggml_abi::Tensor, V>;
