//! The last step of attention without `FLASH_ATTN_EXT`: the `MUL_MAT` of the values by a `SOFT_MAX`.
//!
//! A masked cell has a weight of 0, and may hold anything: another sequence's values, or those of a token that was removed.
//! Zero times NaN or infinity is NaN, so a product that meets one is done again without such cells.

use ggml_abi::{Tensor, ggml_op, ggml_tensor};

use crate::array::{Array, Results};
use crate::matmul::nodes::{self as products, Products};
use crate::repack;
use crate::scratch::Scratch;
use crate::threads::Workers;

pub fn supports(node: Tensor) -> bool {
    let [Some(values), Some(weights), ..] = node.src_slots() else { return false };
    node.op() == ggml_op::MUL_MAT
        && weights.op() == ggml_op::SOFT_MAX
        && values.ty().block_len() == 1
        && !repack::is_repacked(values)
        && products::supports(node)
}

/// # Safety
/// The node must be [supported](supports), with its operands computed in host memory that its result does not share.
pub unsafe fn compute(node: Tensor, is_plain: bool, workers: &Workers) {
    // SAFETY: the node is a supported product, as required above, and nothing writes its result while that is read.
    unsafe {
        products::compute(Products::Separate(&[node]), is_plain, workers);
        if has_nan(&Array::new(node)) {
            compute_without_bad_cells(node, is_plain, workers);
        }
    }
}

/// A value that is not finite spoils the result of every query, so each head's first stands for all.
fn has_nan(results: &Array) -> bool {
    let [len, _, heads, slices] = results.ne;
    (0..heads * slices).any(|matrix| {
        let row = results.starting_at([0, matrix % heads, matrix / heads])[..4 * len].as_chunks().0;
        row.iter().fold(false, |found, &bytes| found | !f32::from_ne_bytes(bytes).is_finite())
    })
}

/// Multiplies by a copy of the values that has zeros for those that are not finite. A query that has a weight for one of
/// those gets NaN.
///
/// # Safety
/// As for [`compute`].
#[cold]
unsafe fn compute_without_bad_cells(node: Tensor, is_plain: bool, workers: &Workers) {
    let [Some(values), Some(weights), ..] = node.src_slots() else { return };
    // SAFETY: the operands are in host memory, and only the result is written.
    let [values, weights] = [values, weights].map(|operand| unsafe { Array::new(operand) });
    let [n_cells, len, kv_heads, kv_slices] = values.ne;
    let element_bytes = values.ty.block_bytes();
    let row_bytes = n_cells * element_bytes;

    let mut scratch = Scratch::default();
    let [finite] = scratch.slices::<u8, 1>([row_bytes * len * kv_heads * kv_slices]);
    let mut is_bad = vec![false; n_cells * kv_heads * kv_slices];
    let mut spare = vec![0.0; n_cells];
    for (row, copy) in finite.chunks_exact_mut(row_bytes).enumerate() {
        let matrix = row / len;
        let at = [row % len, matrix % kv_heads, matrix / kv_heads];
        copy.copy_from_slice(&values.starting_at(at)[..row_bytes]);
        for (cell, _) in values.floats(at, &mut spare).iter().enumerate().filter(|(_, value)| !value.is_finite()) {
            copy[cell * element_bytes..][..element_bytes].fill(0);
            is_bad[matrix * n_cells + cell] = true;
        }
    }
    if !is_bad.contains(&true) {
        return;
    }

    let mut stand_in = ggml_tensor { data: finite.as_mut_ptr().cast(), ..ggml_tensor::new(values.ty, values.ne) };
    let mut product = node.read();
    product.src[0] = &raw mut stand_in;
    // SAFETY: the copy of the node differs only in its values, which have the same type and shape and outlive the call.
    unsafe {
        let product = Tensor::from_raw(&raw mut product).expect("it is not null");
        products::compute(Products::Separate(&[product]), is_plain, workers);
    }

    let [_, queries, heads, slices] = weights.ne;
    let nans = vec![f32::NAN; len];
    for row in 0..queries * heads * slices {
        let at @ [_, head, slice] = [row % queries, row / queries % heads, row / (queries * heads)];
        let matrix = head / (heads / kv_heads) + slice / (slices / kv_slices) * kv_heads;
        let mut cells = weights.floats(at, &mut spare).iter().zip(&is_bad[matrix * n_cells..]);
        if cells.any(|(&weight, &is_bad)| is_bad && weight != 0.0) {
            // SAFETY: the result is contiguous `f32`, and the workers are done with it.
            unsafe { Results::new(node).write(row, 0, &nans) };
        }
    }
}
