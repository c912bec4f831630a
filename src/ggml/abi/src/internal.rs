//! Layouts that no public header shows, but that plug-ins read inline.

use std::ffi::{c_int, c_void};

use crate::{CEnum, ggml_tensor};

/// The alignment of tensor data in host buffers: all that a mapped GGUF file promises.
pub const TENSOR_ALIGNMENT: usize = 32;

/// A set of tensors, open-addressed: the search starts at `(address >> 4) % size` and steps by one.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct ggml_hash_set {
    pub size: usize,
    /// One bit a slot.
    pub used: *mut u32,
    /// Meaningful only in used slots.
    pub keys: *mut *mut ggml_tensor,
}

/// The order in which a node's sources enter a graph.
/// cbindgen:prefix-with-name
/// cbindgen:enum-trailing-values=[COUNT]
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum ggml_cgraph_eval_order {
    LEFT_TO_RIGHT,
    RIGHT_TO_LEFT,
}

crate::enumeration!(ggml_cgraph_eval_order: LEFT_TO_RIGHT RIGHT_TO_LEFT);

/// Tensors in an order in which they can be computed.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct ggml_cgraph {
    /// Room in `nodes` and in `leafs`. 0 in a view of another graph.
    pub size: c_int,
    pub n_nodes: c_int,
    pub n_leafs: c_int,
    /// The computed and the trainable tensors.
    pub nodes: *mut *mut ggml_tensor,
    /// The gradient for each slot of `visited_hash_set`. NULL without gradients.
    pub grads: *mut *mut ggml_tensor,
    /// For each slot, the tensor in which gradients add up over batches.
    pub grad_accs: *mut *mut ggml_tensor,
    /// The other tensors.
    pub leafs: *mut *mut ggml_tensor,
    /// For each slot, how often the tensor is a source.
    pub use_counts: *mut i32,
    pub visited_hash_set: ggml_hash_set,
    pub order: CEnum<ggml_cgraph_eval_order>,
    /// Unless 0, a graph with the same value is the same graph.
    pub uid: u64,
}

/// The `op_params` of the custom operators. `F` is the operator's function type, such as `ggml_custom1_op_t`.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct ggml_custom_op_params<F> {
    pub fun: F,
    pub n_tasks: c_int,
    pub userdata: *mut c_void,
}
