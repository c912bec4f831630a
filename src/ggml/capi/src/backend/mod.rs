//! `ggml-backend.h`.

mod buffer;
mod device;
mod queue;
pub mod registry;
mod sched;
mod transfer;
