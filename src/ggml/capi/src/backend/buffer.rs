//! Buffer types and buffers.

use ::ggml_backend::host;
use ggml_core::alloc;

use crate::prelude::*;

/// The name of a buffer type, such as `CPU`.
#[export]
pub extern "C-unwind" fn ggml_backend_buft_name(buft: Arg<BufferType>) -> *const c_char {
    buft.name().as_ptr()
}

/// A new buffer with undefined contents, or NULL if there is not enough memory.
#[export]
pub extern "C-unwind" fn ggml_backend_buft_alloc_buffer(buft: Arg<BufferType>, size: usize) -> Option<Owned<Buffer>> {
    buft.alloc(size)
}

/// Allocates a buffer for those of the tensors that have no memory. NULL if there are none, or on failure.
#[export]
pub unsafe extern "C-unwind" fn ggml_backend_buft_alloc_buffer_n(
    buft: Arg<BufferType>,
    tensors: *mut *mut ggml_tensor,
    n_tensors: c_int,
) -> Option<Buffer> {
    // SAFETY: the array holds that many tensors, and the header forbids their use once the buffer is freed.
    unsafe { alloc::allocate_tensors(*buft, &handles(tensors, size(n_tensors))) }.map(Aliased::release)
}

/// The alignment of tensors.
#[export]
pub extern "C-unwind" fn ggml_backend_buft_get_alignment(buft: Arg<BufferType>) -> usize {
    buft.alignment()
}

/// The size of the largest buffer.
#[export]
pub extern "C-unwind" fn ggml_backend_buft_get_max_size(buft: Arg<BufferType>) -> usize {
    buft.max_size()
}

/// The bytes that a tensor takes in a buffer: at least `ggml_nbytes`.
#[export]
pub extern "C-unwind" fn ggml_backend_buft_get_alloc_size(buft: Arg<BufferType>, tensor: ConstArg<Tensor>) -> usize {
    buft.alloc_size(*tensor)
}

/// The bytes that `ggml_backend_buft_alloc_buffer_n` would allocate.
#[export]
pub unsafe extern "C-unwind" fn ggml_backend_buft_get_alloc_size_n(
    buft: Arg<BufferType>,
    tensors: *mut *mut ggml_tensor,
    n_tensors: c_int,
) -> usize {
    // SAFETY: the array holds that many tensors.
    alloc::tensors_size(*buft, &unsafe { handles(tensors, size(n_tensors)) })
}

/// Whether a tensor's `data` points to its ordinary layout in host memory.
#[export]
pub extern "C-unwind" fn ggml_backend_buft_is_host(buft: Arg<BufferType>) -> bool {
    buft.is_host()
}

/// The device that the memory belongs to. NULL for plain host memory.
#[export]
pub extern "C-unwind" fn ggml_backend_buft_get_device(buft: Arg<BufferType>) -> Option<Device> {
    buft.device()
}

/// The buffer type of plain host memory.
#[export]
pub extern "C-unwind" fn ggml_backend_cpu_buffer_type() -> BufferType {
    host::buffer_type()
}

/// A buffer over the caller's memory, which must be aligned to 32 bytes and outlive it.
#[export]
pub unsafe extern "C-unwind" fn ggml_backend_cpu_buffer_from_ptr(memory: *mut c_void, size: usize) -> Owned<Buffer> {
    // SAFETY: the header demands memory that outlives the buffer.
    unsafe { host::wrap(ptr::slice_from_raw_parts_mut(memory.cast(), size)) }
}

/// The name of the buffer's type.
#[export]
pub extern "C-unwind" fn ggml_backend_buffer_name(buffer: Arg<Buffer>) -> *const c_char {
    buffer.buffer_type().name().as_ptr()
}

/// Frees a buffer. Its tensors must not be used again.
#[export]
pub extern "C-unwind" fn ggml_backend_buffer_free(buffer: Option<Owned<Buffer>>) {
    drop(buffer);
}

/// The address that tensors are placed from. NULL if the buffer is empty or has several parts.
#[export]
pub extern "C-unwind" fn ggml_backend_buffer_get_base(buffer: Arg<Buffer>) -> *mut c_void {
    buffer.base().cast()
}

/// The buffer's size in bytes.
#[export]
pub extern "C-unwind" fn ggml_backend_buffer_get_size(buffer: Arg<Buffer>) -> usize {
    buffer.size()
}

/// Tells the buffer of a tensor that lies in it.
#[export]
pub extern "C-unwind" fn ggml_backend_buffer_init_tensor(
    buffer: Arg<Buffer>,
    tensor: Arg<Tensor>,
) -> CEnum<ggml_status> {
    raw_status(buffer.init_tensor(*tensor))
}

/// `ggml_backend_buft_get_alignment` for the buffer's type.
#[export]
pub extern "C-unwind" fn ggml_backend_buffer_get_alignment(buffer: Arg<Buffer>) -> usize {
    buffer.buffer_type().alignment()
}

/// `ggml_backend_buft_get_max_size` for the buffer's type.
#[export]
pub extern "C-unwind" fn ggml_backend_buffer_get_max_size(buffer: Arg<Buffer>) -> usize {
    buffer.buffer_type().max_size()
}

/// `ggml_backend_buft_get_alloc_size` for the buffer's type.
#[export]
pub extern "C-unwind" fn ggml_backend_buffer_get_alloc_size(buffer: Arg<Buffer>, tensor: ConstArg<Tensor>) -> usize {
    buffer.buffer_type().alloc_size(*tensor)
}

/// Sets every byte of the buffer.
#[export]
pub extern "C-unwind" fn ggml_backend_buffer_clear(buffer: Arg<Buffer>, value: u8) {
    buffer.clear(value);
}

/// `ggml_backend_buft_is_host` for the buffer's type.
#[export]
pub extern "C-unwind" fn ggml_backend_buffer_is_host(buffer: Arg<Buffer>) -> bool {
    buffer.is_host()
}

/// Says what the buffer holds.
#[export]
pub extern "C-unwind" fn ggml_backend_buffer_set_usage(buffer: Arg<Buffer>, usage: CEnum<ggml_backend_buffer_usage>) {
    buffer.set_usage(usage);
}

/// What the buffer holds.
#[export]
pub extern "C-unwind" fn ggml_backend_buffer_get_usage(buffer: Arg<Buffer>) -> CEnum<ggml_backend_buffer_usage> {
    buffer.usage()
}

/// The buffer's type.
#[export]
pub extern "C-unwind" fn ggml_backend_buffer_get_type(buffer: Arg<Buffer>) -> BufferType {
    buffer.buffer_type()
}

/// Makes the buffer forget its tensors, before others take their places.
#[export]
pub extern "C-unwind" fn ggml_backend_buffer_reset(buffer: Arg<Buffer>) {
    buffer.reset();
}

/// Gives a tensor the memory at `addr` in a buffer.
#[export]
pub extern "C-unwind" fn ggml_backend_tensor_alloc(
    buffer: Arg<Buffer>,
    tensor: Arg<Tensor>,
    addr: *mut c_void,
) -> CEnum<ggml_status> {
    raw_status(buffer.place(*tensor, addr.addr().wrapping_sub(buffer.base().addr())))
}

/// Points a view at the memory of its `view_src`, once that is in a buffer.
#[export]
pub extern "C-unwind" fn ggml_backend_view_init(tensor: Arg<Tensor>) -> CEnum<ggml_status> {
    raw_status(Buffer::place_view(*tensor))
}
