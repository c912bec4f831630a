//! `ggml.h`.

mod attention;
mod context;
mod convolution;
mod custom;
mod elementwise;
mod graph;
mod images;
mod layout;
mod matrices;
mod recurrent;
mod reductions;
pub mod system;
mod tensor;
mod training;
pub mod types;
