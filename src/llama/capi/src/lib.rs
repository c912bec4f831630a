//! The C interface of libllama. Each function checks what it is given, calls Rust and maps the result.
//!
//! # Safety
//! Every function asks the same of its caller, which `SAFETY` comments here call "the caller's promise": a pointer is
//! null or points to a live object of its type, an array has as many elements as its count says, and text ends with NUL.
#![allow(non_camel_case_types, clippy::missing_safety_doc)]

pub mod adapters;
pub mod batch;
pub mod batch_ext;
pub mod boundary;
pub mod chat;
pub mod context;
pub mod drafting;
/// cbindgen:ignore
mod ext;
pub mod graph_sampling;
pub mod library;
pub mod logging;
pub mod memory;
pub mod model;
pub mod outputs;
pub mod quantize;
pub mod sampler;
pub mod state;
pub mod tokenize;
pub mod training;
pub mod types;
pub mod vocab;
