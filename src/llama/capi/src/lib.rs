//! The C interface of libllama. Each function checks what it is given, calls the `llama` crate and maps the result.
//!
//! # Safety
//! Every function asks the same of its caller: a pointer is null or points to a live object of its type, an array has
//! as many elements as its count says, and text ends with NUL.
#![allow(non_camel_case_types, clippy::missing_safety_doc)]

mod adapters;
mod batch;
mod batch_ext;
mod boundary;
mod chat;
mod context;
mod drafting;
/// cbindgen:ignore
mod ext;
mod library;
mod logging;
mod memory;
mod model;
mod outputs;
mod overrides;
mod quantize;
mod sampler;
mod state;
mod tokenize;
mod training;
mod vocab;
