//! Marking tensors, and reaching their bytes whether or not they are in a buffer.

use ggml_abi::{Tensor, ggml_op, ggml_tensor_flag, ggml_type};
use ggml_backend::{Buffer, require, transfer};

pub fn mark_input(tensor: Tensor) {
    require!(tensor.op() == ggml_op::NONE, "{tensor:?} is computed, so it cannot be an input");
    tensor.add_flag(ggml_tensor_flag::INPUT);
}

/// Marks the tensor and, if it is a view, the owner of its memory.
pub fn mark_output(tensor: Tensor) {
    tensor.add_flag(ggml_tensor_flag::OUTPUT);
    tensor.owner().add_flag(ggml_tensor_flag::OUTPUT);
}

pub fn mark_parameter(tensor: Tensor) {
    require!(tensor.op() == ggml_op::NONE, "{tensor:?} is computed, so it cannot be trained");
    tensor.add_flag(ggml_tensor_flag::PARAM);
}

pub fn mark_loss(tensor: Tensor) {
    require!(tensor.is_scalar() && tensor.ty() == ggml_type::F32, "a loss must be one f32, which {tensor:?} is not");
    tensor.add_flag(ggml_tensor_flag::LOSS);
}

/// Whether the tensor lies in a buffer of weights.
pub fn is_weight(tensor: Tensor) -> bool {
    Buffer::recorded_in(tensor).is_some_and(|buffer| buffer.usage() == ggml_abi::ggml_backend_buffer_usage::WEIGHTS)
}

/// The first `len` bytes of a tensor that is in no buffer, and so in host memory.
fn plain_data(tensor: Tensor, len: usize) -> Option<*mut u8> {
    (len > 0 && Buffer::of(tensor).is_none()).then(|| {
        require!(!tensor.data().is_null() && len <= tensor.n_bytes(), "{tensor:?} does not have {len} bytes of data");
        tensor.data()
    })
}

pub fn zero(tensor: Tensor) {
    match plain_data(tensor, tensor.n_bytes()) {
        // SAFETY: the tensor has that many bytes there.
        Some(data) => unsafe { data.write_bytes(0, tensor.n_bytes()) },
        None => transfer::fill(tensor, 0, tensor.n_bytes(), 0),
    }
}

/// Sets the start of a tensor's data.
pub fn write(tensor: Tensor, bytes: &[u8]) {
    match plain_data(tensor, bytes.len()) {
        // SAFETY: the tensor has that many bytes there.
        Some(data) => unsafe { data.copy_from(bytes.as_ptr(), bytes.len()) },
        None => transfer::write(tensor, 0, bytes),
    }
}

/// Reads the start of a tensor's data.
pub fn read(tensor: Tensor, bytes: &mut [u8]) {
    match plain_data(tensor, bytes.len()) {
        // SAFETY: the tensor has that many bytes there.
        Some(data) => unsafe { data.copy_to(bytes.as_mut_ptr(), bytes.len()) },
        None => transfer::read(tensor, 0, bytes),
    }
}
