//! Looking inside the meta device.

use crate::prelude::*;

fn members(backend: Backend) -> Vec<Backend> {
    ggml_meta::members_of(backend).unwrap_or_else(|| abort!("{backend} is not a meta backend"))
}

/// Whether a backend works on a meta device.
#[export]
pub extern "C-unwind" fn ggml_backend_is_meta(backend: Option<Backend>) -> bool {
    backend.and_then(ggml_meta::members_of).is_some()
}

/// Whether memory is a meta device's.
#[export]
pub extern "C-unwind" fn ggml_backend_buft_is_meta(buft: Option<BufferType>) -> bool {
    buft.is_some_and(ggml_meta::is_meta_buffer_type)
}

/// Whether a buffer is in such memory.
#[export]
pub extern "C-unwind" fn ggml_backend_buffer_is_meta(buffer: Option<Buffer>) -> bool {
    ggml_backend_buft_is_meta(buffer.map(Buffer::buffer_type))
}

/// Says what each device's part of such a buffer holds.
#[export]
pub extern "C-unwind" fn ggml_backend_meta_buffer_set_usage(
    buffer: Arg<Buffer>,
    usage: CEnum<ggml_backend_buffer_usage>,
) {
    ggml_meta::set_usage_of_parts(*buffer, usage);
}

/// How many backends a meta backend works with.
#[export]
pub extern "C-unwind" fn ggml_backend_meta_n_backends(backend: Arg<Backend>) -> usize {
    members(*backend).len()
}

/// One of them, or NULL.
#[export]
pub extern "C-unwind" fn ggml_backend_meta_simple_backend(backend: Arg<Backend>, index: usize) -> Option<Backend> {
    members(*backend).get(index).copied()
}
