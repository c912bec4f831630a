//! Giving tensors memory: one after another for good, or for as long as a graph needs them.

mod free_space;
mod graph;
mod lifetimes;
mod linear;

use ggml_abi::ggml_op::{self, *};
pub use graph::{Fit, GraphAllocator};
pub use lifetimes::Lifetimes;
pub use linear::{allocate_context, allocate_tensors, context_size, place_next, start_of, tensors_size};

/// Whether every backend can compute the operator in the memory of a source with the result's layout.
pub fn can_compute_in_place(op: ggml_op) -> bool {
    matches!(
        op,
        ADD | ADD_ID | SUB | MUL | DIV | SQR | SQRT | LOG | UNARY | SCALE | CLAMP | FILL | RMS_NORM | SOFT_MAX | ROPE
    ) || matches!(op, SILU_BACK | SIGMOID_BACK | RMS_NORM_BACK | SOFT_MAX_BACK | ROPE_BACK)
}

/// Whether a backend may ask for scratch memory behind the operator's result.
pub fn may_take_extra_room(op: ggml_op) -> bool {
    matches!(op, MUL_MAT | MUL_MAT_ID | FLASH_ATTN_EXT | CONV_2D | CUMSUM | ARGMAX | ARGSORT | TOP_K)
}
