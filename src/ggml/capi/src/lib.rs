//! The functions that libggml exports, in one module for each header.
//!
//! Their doc comments become the headers' comments, so they speak to a C programmer. What C must promise about a
//! pointer is in the type that receives it (see [`boundary`]); a function is `unsafe` only if it also takes a raw one.
//! It is `C-unwind` if an exception from a backend or a callback, the abort callback included, can pass through it.
//! A panic goes to the abort callback, through `#[export]`, unless the body turns it into the function's failure value.

mod alloc;
mod backend;
mod base;
mod boundary;
mod cpu;
mod gguf;
mod internal;
mod opt;
mod rpc;
mod shim;

/// What nearly every exported function's signature needs.
mod prelude {
    pub use std::ffi::{c_char, c_int, c_void};
    pub use std::ptr;

    pub use ::ggml_backend::exception::{MayThrow, catch_logged, catch_status};
    pub use ::ggml_backend::implement::raw_status;
    pub use ::ggml_backend::{
        Aliased, Backend, Buffer, BufferType, Device, Event, Owned, Registration, abort, error, require,
    };
    pub use ggml_abi::*;
    pub use ggml_core::Context;
    pub use ggml_export::export;

    pub use crate::boundary::*;
}
