//! Matrix multiplication.

use ggml_abi::{ggml_op_hint, ggml_prec};
use ggml_ops::{MulMat, MulMatId, Op, OutProd};

use super::divides;
use crate::{Tensor, Type, sys};

impl Tensor<'_> {
    fn as_weights(self) -> Self {
        self.require_type(self.has_weight_type(), "mul_mat");
        if self.raw.is_transposed() { self.cont() } else { self.with_contiguous_rows() }
    }

    /// The dot product of each row of these weights, `[k, m]`, with each row of `activations`, `[k, n]`, as `[m, n]`.
    /// The weights are repeated along the outer two dimensions.
    pub fn mul_mat(self, activations: Self) -> Self {
        let weights = self.as_weights().raw;
        self.node(Op::MulMat(MulMat::new(weights, self.operand(activations.f32_rows("mul_mat")))))
    }

    /// Multiplies each token's activations with those of these experts that its `ids` choose. See [`MulMatId`].
    pub fn mul_mat_id(self, activations: Self, ids: Self) -> Self {
        activations.require_type(activations.ty() == Type::F32, "mul_mat_id");
        let experts = self.as_weights().raw;
        let activations = self.operand(activations.with_contiguous_rows());
        self.node(Op::MulMatId(MulMatId::new(experts, activations, self.operand(ids))))
    }

    /// The sum of the outer products of the rows of this `[m, k]` with those of `other`, `[n, k]`, as `[m, n]`.
    pub fn out_prod(self, other: Self) -> Self {
        other.require_type(other.ty() == Type::F32, "out_prod");
        self.node(Op::OutProd(OutProd { a: self.raw, b: self.operand(other) }))
    }

    /// Multiplies each `n` elements by the `[n, n]` Hadamard matrix, which backends may do as a fast transform.
    pub fn hadamard(self, matrix: Self) -> Self {
        let n = matrix.dim(0);
        if !divides(n, self.dim(0)) || matrix.shape() != [n, n, 1, 1] {
            self.graph.fail(format!("{matrix:?} is no Hadamard matrix for {self:?}"));
        }
        let rotated = matrix.mul_mat(self.reshape([n, self.n_elements() / n]));
        // SAFETY: the node is a live MUL_MAT.
        unsafe { sys::ggml_mul_mat_set_hint(rotated.raw, ggml_op_hint::SRC0_IS_HADAMARD) };
        rotated.reshape(self.shape())
    }

    /// Sets the lowest precision that a `mul_mat` or flash attention may sum in. Other nodes ignore it.
    pub fn with_acc_prec(self, precision: ggml_prec) -> Self {
        // SAFETY: the node is live.
        unsafe { sys::ggml_prec_set_acc(self.raw, precision) };
        self
    }

    /// Sets the lowest precision that a `mul_mat` may round its activations to.
    pub fn with_src_prec(self, precision: ggml_prec) -> Self {
        // SAFETY: the node is live.
        unsafe { sys::ggml_prec_set_src(self.raw, precision, 1) };
        self
    }
}
