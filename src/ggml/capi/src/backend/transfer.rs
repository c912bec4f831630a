//! Moving a tensor's bytes.

use ::ggml_backend::transfer::{self, Piece, Rows};

use crate::prelude::*;

/// Writes `size` bytes of a tensor, from its byte `offset` on. Here and below, a range outside the tensor aborts.
#[export]
pub unsafe extern "C-unwind" fn ggml_backend_tensor_set(
    tensor: Arg<Tensor>,
    data: *const c_void,
    offset: usize,
    size: usize,
) {
    // SAFETY: the caller has that many bytes.
    unsafe { transfer::write_rows(*tensor, data.cast(), Rows::one(offset, size)) }
}

/// Reads `size` bytes of a tensor, from its byte `offset` on.
#[export]
pub unsafe extern "C-unwind" fn ggml_backend_tensor_get(
    tensor: ConstArg<Tensor>,
    data: *mut c_void,
    offset: usize,
    size: usize,
) {
    // SAFETY: the caller has that many bytes.
    unsafe { transfer::read_rows(*tensor, data.cast(), Rows::one(offset, size)) }
}

/// Sets `size` bytes of a tensor to `value`.
#[export]
pub extern "C-unwind" fn ggml_backend_tensor_memset(tensor: Arg<Tensor>, value: u8, offset: usize, size: usize) {
    transfer::fill(*tensor, offset, size, value);
}

/// Writes `n_copies` ranges of `size` bytes, evenly spaced in the tensor and in `data`.
#[export]
pub unsafe extern "C-unwind" fn ggml_backend_tensor_set_2d(
    tensor: Arg<Tensor>,
    data: *const c_void,
    offset: usize,
    size: usize,
    n_copies: usize,
    stride_tensor: usize,
    stride_data: usize,
) {
    let rows = Rows { offset, size, count: n_copies, tensor_stride: stride_tensor, host_stride: stride_data };
    // SAFETY: the caller has those ranges.
    unsafe { transfer::write_rows(*tensor, data.cast(), rows) }
}

/// Reads such ranges.
#[export]
pub unsafe extern "C-unwind" fn ggml_backend_tensor_get_2d(
    tensor: ConstArg<Tensor>,
    data: *mut c_void,
    offset: usize,
    size: usize,
    n_copies: usize,
    stride_tensor: usize,
    stride_data: usize,
) {
    let rows = Rows { offset, size, count: n_copies, tensor_stride: stride_tensor, host_stride: stride_data };
    // SAFETY: the caller has those ranges.
    unsafe { transfer::read_rows(*tensor, data.cast(), rows) }
}

/// Queues `ggml_backend_tensor_set`. `data` must stay as it is until the backend has been waited for.
#[export]
pub unsafe extern "C-unwind" fn ggml_backend_tensor_set_async(
    backend: Arg<Backend>,
    tensor: Arg<Tensor>,
    data: *const c_void,
    offset: usize,
    size: usize,
) {
    // SAFETY: the header demands that `data` stay as it is until the backend has been waited for.
    unsafe { transfer::write_async(*backend, *tensor, data.cast(), Rows::one(offset, size)) }
}

/// Queues `ggml_backend_tensor_get`. `data` is complete once the backend has been waited for.
#[export]
pub unsafe extern "C-unwind" fn ggml_backend_tensor_get_async(
    backend: Arg<Backend>,
    tensor: ConstArg<Tensor>,
    data: *mut c_void,
    offset: usize,
    size: usize,
) {
    // SAFETY: the header demands that `data` stay valid until the backend has been waited for.
    unsafe { transfer::read_async(*backend, *tensor, data.cast(), Rows::one(offset, size)) }
}

/// Queues `ggml_backend_tensor_set_2d`.
#[export]
pub unsafe extern "C-unwind" fn ggml_backend_tensor_set_2d_async(
    backend: Arg<Backend>,
    tensor: Arg<Tensor>,
    data: *const c_void,
    offset: usize,
    size: usize,
    n_copies: usize,
    stride_tensor: usize,
    stride_data: usize,
) {
    let rows = Rows { offset, size, count: n_copies, tensor_stride: stride_tensor, host_stride: stride_data };
    // SAFETY: the caller keeps those ranges until the work is done.
    unsafe { transfer::write_async(*backend, *tensor, data.cast(), rows) }
}

/// Queues `ggml_backend_tensor_get_2d`.
#[export]
pub unsafe extern "C-unwind" fn ggml_backend_tensor_get_2d_async(
    backend: Arg<Backend>,
    tensor: ConstArg<Tensor>,
    data: *mut c_void,
    offset: usize,
    size: usize,
    n_copies: usize,
    stride_tensor: usize,
    stride_data: usize,
) {
    let rows = Rows { offset, size, count: n_copies, tensor_stride: stride_tensor, host_stride: stride_data };
    // SAFETY: the caller keeps those ranges until the work is done.
    unsafe { transfer::read_async(*backend, *tensor, data.cast(), rows) }
}

/// # Safety
/// Each array must have `count` entries, the first of tensors.
unsafe fn pieces<P>(tensors: *const P, [offsets, sizes, host_offsets]: [*const usize; 3], count: usize) -> Vec<Piece> {
    // SAFETY: each array has `count` entries.
    let (tensors, offsets, sizes, host_offsets) =
        unsafe { (handles(tensors, count), array(offsets, count), array(sizes, count), array(host_offsets, count)) };
    let piece = |index: usize| Piece {
        tensor: tensors[index],
        offset: offsets[index],
        size: sizes[index],
        host_offset: host_offsets[index],
    };
    (0..count).map(piece).collect()
}

/// Writes one range of each tensor, from `data` plus its entry in `data_offsets`, in as few transfers as the buffers
/// allow.
#[export]
pub unsafe extern "C-unwind" fn ggml_backend_tensor_set_n(
    tensors: *const *mut ggml_tensor,
    data: *const c_void,
    offsets: *const usize,
    sizes: *const usize,
    data_offsets: *const usize,
    n_tensors: usize,
) {
    // SAFETY: the caller has those arrays and ranges.
    unsafe { transfer::write_batch(&pieces(tensors, [offsets, sizes, data_offsets], n_tensors), data.cast()) }
}

/// Reads such ranges.
#[export]
pub unsafe extern "C-unwind" fn ggml_backend_tensor_get_n(
    tensors: *const *const ggml_tensor,
    data: *mut c_void,
    offsets: *const usize,
    sizes: *const usize,
    data_offsets: *const usize,
    n_tensors: usize,
) {
    // SAFETY: the caller has those arrays and ranges.
    unsafe { transfer::read_batch(&pieces(tensors, [offsets, sizes, data_offsets], n_tensors), data.cast()) }
}

/// Copies between two tensors of the same layout, in any buffers.
#[export]
pub extern "C-unwind" fn ggml_backend_tensor_copy(src: ConstArg<Tensor>, dst: Arg<Tensor>) {
    transfer::copy(*src, *dst);
}

/// `ggml_backend_tensor_copy` for several pairs, in as few transfers as the buffers allow.
#[export]
pub unsafe extern "C-unwind" fn ggml_backend_tensor_copy_n(
    srcs: *const *const ggml_tensor,
    dsts: *const *mut ggml_tensor,
    n_tensors: usize,
) {
    // SAFETY: both arrays hold that many tensors.
    let (srcs, dsts) = unsafe { (handles(srcs, n_tensors), handles(dsts, n_tensors)) };
    transfer::copy_batch(srcs.into_iter().zip(dsts));
}

/// Copies after the work queued on both backends, and before whatever `backend_dst` is given next.
#[export]
pub extern "C-unwind" fn ggml_backend_tensor_copy_async(
    backend_src: Arg<Backend>,
    backend_dst: Arg<Backend>,
    src: ConstArg<Tensor>,
    dst: Arg<Tensor>,
) {
    transfer::copy_async(*backend_src, *backend_dst, *src, *dst);
}
