//! The C interface of libllama. Each function checks what it is given, calls Rust and maps the result.
//!
//! # Safety
//! Every function asks the same of its caller, which `SAFETY` comments here call "the caller's promise": a pointer is
//! null or points to a live object of its type, an array has as many elements as its count says, and text ends with NUL.
#![allow(non_camel_case_types, clippy::missing_safety_doc)]

pub mod boundary;
pub mod chat;
pub mod logging;
pub mod sampler;
pub mod tokenize;
pub mod types;
pub mod vocab;
