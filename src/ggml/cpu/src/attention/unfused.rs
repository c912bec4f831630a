//! The last step of attention without `FLASH_ATTN_EXT`: the `MUL_MAT` of the values by a `SOFT_MAX`.
//!
//! A masked cell has a weight of 0, and may hold anything: another sequence's values, or those of a token that was
//! removed. Zero times NaN or infinity is NaN, so a `mul_mat` that meets one is done again without such cells.

use ggml_abi::{Tensor, ggml_op, ggml_tensor};
use ggml_ops::MulMat;

use crate::mul_mat::nodes::{self, MulMats};
use crate::output::Output;
use crate::repack;
use crate::scratch::Scratch;
use crate::threads::Workers;
use crate::view::View;

pub fn supports(node: Tensor, op: &MulMat<Tensor>) -> bool {
    let values = op.weights;
    op.activations.op() == ggml_op::SOFT_MAX
        && values.ty().block_len() == 1
        && !repack::is_repacked(values)
        && nodes::supports(node)
}

/// # Safety
/// The node must be [supported](supports), with its operands computed in host memory that its result does not share.
pub unsafe fn compute(node: Tensor, use_ref: bool, workers: &Workers) {
    // SAFETY: the node is a supported `MUL_MAT` in host memory, as the caller has promised, and nothing writes its
    // result while that is read.
    unsafe {
        nodes::compute(MulMats::Separate(&[node]), use_ref, workers);
        if has_nan(&View::new(node)) {
            compute_without_bad_cells(node, use_ref, workers);
        }
    }
}

/// A value that is not finite spoils the result of every query, so each head's first stands for all.
fn has_nan(results: &View) -> bool {
    let [_, _, n_head, n_seqs] = results.ne;
    (0..n_head * n_seqs).any(|matrix| {
        let row = results.row([0, matrix % n_head, matrix / n_head]).bytes().as_chunks().0;
        row.iter().fold(false, |found, &bytes| found | !f32::from_ne_bytes(bytes).is_finite())
    })
}

/// Multiplies by a copy of the values that has zeros for those that are not finite. A query that has a weight for one
/// of those gets NaN.
///
/// # Safety
/// As for [`compute`].
#[cold]
unsafe fn compute_without_bad_cells(node: Tensor, use_ref: bool, workers: &Workers) {
    let op = MulMat::decode(node).expect("a supported node decodes");
    // SAFETY: the operands are in host memory, and only the result is written.
    let [values, weights] = [op.weights, op.activations].map(|operand| unsafe { View::new(operand) });
    let [n_kv, head_dim, n_head_kv, n_seqs_kv] = values.ne;
    let element_bytes = values.ty.block_bytes();
    let row_bytes = n_kv * element_bytes;

    let mut scratch = Scratch::default();
    let [finite] = scratch.slices::<u8, 1>([row_bytes * head_dim * n_head_kv * n_seqs_kv]);
    let mut is_bad = vec![false; n_kv * n_head_kv * n_seqs_kv];
    let mut spare = vec![0.0; n_kv];
    for (row, copy) in finite.chunks_exact_mut(row_bytes).enumerate() {
        let matrix = row / head_dim;
        let at = values.row_index(row);
        copy.copy_from_slice(values.row(at).bytes());
        for (cell, _) in values.row(at).floats(&mut spare).iter().enumerate().filter(|(_, value)| !value.is_finite()) {
            copy[cell * element_bytes..][..element_bytes].fill(0);
            is_bad[matrix * n_kv + cell] = true;
        }
    }
    if !is_bad.contains(&true) {
        return;
    }

    let mut stand_in = ggml_tensor { data: finite.as_mut_ptr().cast(), ..ggml_tensor::new(values.ty, values.ne) };
    let mut copy = node.read();
    // SAFETY: the copy of the node differs only in its values, which have the same type and shape. Both structs and the
    // values outlive the call.
    unsafe {
        let [copy, stand_in] =
            [&raw mut copy, &raw mut stand_in].map(|raw| Tensor::from_raw(raw).expect("it is not null"));
        MulMat { weights: stand_in, ..op }.encode(copy);
        nodes::compute(MulMats::Separate(&[copy]), use_ref, workers);
    }

    let [_, _, n_head, n_seqs] = weights.ne;
    let nans = vec![f32::NAN; head_dim];
    for row in 0..weights.n_rows() {
        let at @ [_, head, seq] = weights.row_index(row);
        let matrix = head / (n_head / n_head_kv) + seq / (n_seqs / n_seqs_kv) * n_head_kv;
        let mut cells = weights.row(at).floats(&mut spare).iter().zip(&is_bad[matrix * n_kv..]);
        if cells.any(|(&weight, &is_bad)| is_bad && weight != 0.0) {
            // SAFETY: the result is contiguous `f32`, and the workers are done with it.
            unsafe { Output::new(node).write(row, 0, &nans) };
        }
    }
}
