//! `ggml-opt.h`.

mod dataset;
mod epochs;
mod outcome;
mod trainer;
