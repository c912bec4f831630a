//! The types of `ggml-alloc.h`.

use std::ffi::c_void;

use crate::{ggml_backend, ggml_backend_buffer, ggml_backend_buffer_type, ggml_gallocr};

/// A buffer type: a kind of memory, from which buffers are allocated.
pub type ggml_backend_buffer_type_t = *mut ggml_backend_buffer_type;
/// A block of memory that holds tensors.
pub type ggml_backend_buffer_t = *mut ggml_backend_buffer;
/// A backend: a queue of work on a device.
pub type ggml_backend_t = *mut ggml_backend;
/// Places the tensors of a graph in buffers, reusing memory whose contents are no longer needed.
pub type ggml_gallocr_t = *mut ggml_gallocr;

/// Places tensors one after another in a buffer.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct ggml_tallocr {
    pub buffer: ggml_backend_buffer_t,
    pub base: *mut c_void,
    pub alignment: usize,
    /// Where the next tensor goes, in bytes from `base`.
    pub offset: usize,
}
