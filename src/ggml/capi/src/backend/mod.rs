//! `ggml-backend.h`.

mod buffer;
mod device;
mod meta;
mod queue;
pub mod registry;
mod sched;
mod transfer;
