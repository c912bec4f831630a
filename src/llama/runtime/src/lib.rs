//! Loads models and runs batches through them.
//!
//! A [`ModelFile`] becomes a [`Model`], which allocates each weight on some device. A [`Context`] on that model splits
//! each [`Batch`] into ubatches, finds them a slot in its [`Memory`] (the KV cache and the recurrent state), and
//! computes one graph for each. Prefill and decode take the same path, `Context::process`.

mod adapters;
mod batch;
mod context;
mod defaults;
mod file;
mod lookahead;
mod memory;
mod model;
mod moe_cache;
mod storage;

pub use adapters::Lora;
pub use batch::{AddError, Batch, BatchLimits};
pub use context::{
    Context, ContextParams, FlashAttention, GraphSampler, MemoryBreakdown, Outputs, ProcessError, Sampled, SampledRow,
    Sizes, StateFile, StateOptions, Target, Timings, TrainingParams,
};
pub use file::{FileTensor, ModelFile, ReadAt, replace_file, split_suffix};
pub use memory::{Memory, Positions};
pub use model::{Cancelled, DeviceParams, LoadParams, MmapMode, Model, SplitMode};
pub use moe_cache::MoeCacheParams;
