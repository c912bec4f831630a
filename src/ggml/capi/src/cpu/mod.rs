//! `ggml-cpu.h`.

mod backend;
mod compute;
mod elements;
mod features;
mod traits;
