//! The types of `gguf.h`.

use std::ffi::c_void;

use crate::ggml_context;

/// The version of the format that is written. Version 2 is read too.
pub const GGUF_VERSION: u32 = 3;
/// The alignment of tensor data in a file that names none.
pub const GGUF_DEFAULT_ALIGNMENT: usize = 32;

/// The type of a metadata value.
/// cbindgen:prefix-with-name
/// cbindgen:enum-trailing-values=[COUNT]
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum gguf_type {
    UINT8,
    INT8,
    UINT16,
    INT16,
    UINT32,
    INT32,
    FLOAT32,
    BOOL,
    STRING,
    ARRAY,
    UINT64,
    INT64,
    FLOAT64,
}

crate::enumeration!(gguf_type: UINT8 INT8 UINT16 INT16 UINT32 INT32 FLOAT32 BOOL STRING ARRAY UINT64 INT64 FLOAT64);

/// What to load besides the metadata.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct gguf_init_params {
    /// Describe the tensors without reading their data.
    pub no_alloc: bool,
    /// Unless NULL, receives a new context with the file's tensors, which the caller frees.
    pub ctx: *mut *mut ggml_context,
}

/// Copies up to `len` bytes at `offset` of a file to `output`, and returns how many it copied.
pub type gguf_reader_callback_t =
    Option<unsafe extern "C" fn(userdata: *mut c_void, output: *mut c_void, offset: u64, len: usize) -> usize>;
