//! Matrix products and triangular matrices.

use ggml_abi::ggml_op::{FLASH_ATTN_EXT, MUL_MAT, MUL_MAT_ID};
use ggml_abi::ggml_type::*;
use ggml_abi::*;

use super::{broadcasts_from, with_row_len};
use crate::Context;

impl Context {
    /// The dot product of each row of `a` with each row of `b`.
    pub fn mul_mat(self, a: Tensor, b: Tensor) -> Tensor {
        check!(a, b => a.ne()[0] == b.ne()[0], broadcasts_from(2, a, b), !a.is_transposed());
        node!(self.tensor(F32, with_row_len(b.ne(), a.ne()[1])), MUL_MAT(a, b))
    }

    /// Multiplies each token's rows of `b` with the matrices that its `ids` choose among the `experts`.
    pub fn mul_mat_by_id(self, experts: Tensor, b: Tensor, ids: Tensor) -> Tensor {
        let [n_chosen, n_tokens, ..] = ids.ne();
        check!(experts, b, ids =>
            experts.is_3d() && !experts.is_transposed(),
            ids.is_matrix() && ids.ty() == I32,
            b.ne() == [experts.ne()[0], b.ne()[1], n_tokens, 1],
            n_chosen.is_multiple_of(b.ne()[1]));
        node!(self.tensor(F32, [experts.ne()[1], n_chosen, n_tokens, 1]), MUL_MAT_ID(experts, b, ids))
    }

    /// The sum of the outer products of matching rows.
    pub fn outer_product(self, a: Tensor, b: Tensor) -> Tensor {
        check!(a, b => a.ne()[1] == b.ne()[1], broadcasts_from(2, a, b), !a.is_transposed());
        node!(self.tensor(F32, [a.ne()[0], b.ne()[0], b.ne()[2], b.ne()[3]]), OUT_PROD(a, b))
    }

    pub fn diagonal(self, a: Tensor) -> Tensor {
        let [len, n_rows, ne2, ne3] = a.ne();
        check!(a => n_rows == 1);
        node!(self.tensor(a.ty(), [len, len, ne2, ne3]), DIAG(a))
    }

    pub fn triangle(self, a: Tensor, part: ggml_tri_type) -> Tensor {
        check!(a => matches!(a.ty(), F32 | F16 | BF16), a.is_contiguous(), a.ne()[0] == a.ne()[1]);
        node!(self.tensor_like(a), TRI(a)[part as i32])
    }

    /// Solves `a x = b` for a lower triangular `a`.
    pub fn solve_lower(self, a: Tensor, b: Tensor) -> Tensor {
        check!(a, b =>
            [a, b].iter().all(|operand| operand.ty() == F32 && operand.is_contiguous()),
            a.ne() == with_row_len(b.ne(), b.ne()[1]));
        node!(self.tensor_like(b), SOLVE_TRI(a, b))
    }
}

pub fn set_hint(product: Tensor, hint: CEnum<ggml_op_hint>) {
    check!(product => product.op() == MUL_MAT);
    product.set_param(1, hint);
}

fn accumulator_slot(node: Tensor) -> Option<usize> {
    match node.op() {
        MUL_MAT | MUL_MAT_ID => Some(0),
        FLASH_ATTN_EXT => Some(3),
        _ => None,
    }
}

/// Only the activations of a product have a precision.
fn source_slot(node: Tensor, source: usize) -> Option<usize> {
    check!(source => source < GGML_MAX_SRC);
    (matches!(node.op(), MUL_MAT | MUL_MAT_ID) && source == 1).then_some(3)
}

pub fn accumulator_precision(node: Tensor) -> CEnum<ggml_prec> {
    accumulator_slot(node).map_or(ggml_prec::UNDEFINED.into(), |slot| node.param(slot))
}

/// False if the operator has no such option.
pub fn set_accumulator_precision(node: Tensor, precision: CEnum<ggml_prec>) -> bool {
    accumulator_slot(node).map(|slot| node.set_param(slot, precision)).is_some()
}

pub fn source_precision(node: Tensor, source: usize) -> CEnum<ggml_prec> {
    source_slot(node, source).map_or(ggml_prec::UNDEFINED.into(), |slot| node.param(slot))
}

/// False if the operator has no such option.
pub fn set_source_precision(node: Tensor, source: usize, precision: CEnum<ggml_prec>) -> bool {
    source_slot(node, source).map(|slot| node.set_param(slot, precision)).is_some()
}
