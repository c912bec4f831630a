//! Whether a node is one that a device can compute. Devices take that for granted, and index memory by it.

use std::io;

use ggml_abi::ggml_op::*;
use ggml_abi::{Tensor, ggml_op};
use ggml_core::alloc;
use ggml_ops::{MulMat, MulMatId, Op};

use crate::protocol::invalid;

/// Devices keep lists of a `mul_mat`'s rows and matrices.
const MAX_MUL_MAT_ROWS: usize = 1 << 26;
const MAX_MATRICES: usize = 1 << 20;
const MAX_SLEEP_MICROSECONDS: i32 = 10_000_000;

pub fn check_node(node: Tensor) -> io::Result<()> {
    check(node).map_err(|cause| invalid(format!("{node:?} is no result of {:?}: {cause}", node.op_name())))
}

fn check(node: Tensor) -> Result<(), String> {
    // This refuses custom operators too, which would call an address of the client's choice.
    let op = Op::decode(node).map_err(|error| format!("it {error}"))?;
    let expected = op.validate().map_err(|error| error.to_string())?;
    let found = node.layout();
    if found.ty != expected.ty || found.ne != expected.ne {
        return Err(format!("it should be {}{:?}", expected.ty, expected.ne));
    }
    let has_expected_strides = (0..4).all(|dim| found.ne[dim] == 1 || found.nb[dim] == expected.nb[dim]);
    let is_in_place = node.src(0).is_some_and(|first| first.data() == node.data() && first.same_layout(node));
    if !has_expected_strides && !is_in_place {
        return Err(format!("its strides should be {:?}", expected.nb));
    }
    let is_within_limits = match op {
        Op::MulMat(MulMat { weights, .. }) | Op::MulMatId(MulMatId { experts: weights, .. }) => {
            found.n_rows() <= MAX_MUL_MAT_ROWS && weights.ne()[2] * weights.ne()[3] <= MAX_MATRICES
        }
        Op::Sleep(sleep) => sleep.microseconds <= MAX_SLEEP_MICROSECONDS,
        _ => true,
    };
    if is_within_limits { Ok(()) } else { Err("it is past this server's limits".into()) }
}

/// Whether the allocator or a builder can put an operator's result where an operand is.
pub fn may_share_memory(op: ggml_op) -> bool {
    alloc::can_compute_in_place(op)
        || matches!(op, DUP | SIN | COS | LEAKY_RELU | NORM | L2_NORM | GROUP_NORM | ADD_REL_POS | SLEEP)
        || matches!(op, CPY | ACC | SET | SET_ROWS | OPT_STEP_SGD | OPT_STEP_ADAMW)
}

pub fn is_aligned(tensor: Tensor) -> bool {
    tensor.layout().is_aligned(tensor.view_src().map_or(0, |_| tensor.view_offs()) | tensor.data().addr())
}
