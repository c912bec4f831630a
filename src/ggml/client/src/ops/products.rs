//! Matrix products.

use ggml_abi::{ggml_op_hint, ggml_prec};

use super::divides;
use crate::{Tensor, Type, sys};

impl<'g> Tensor<'g> {
    /// This tensor as the left operand of a product.
    fn as_matrix(self) -> Self {
        if self.raw.is_transposed() { self.copy() } else { self.with_contiguous_rows() }
    }

    /// The dot product of each row of this `[k, m]` with each row of `x`, `[k, n]`, as `[m, n]`.
    /// This tensor is repeated along the outer two dimensions.
    pub fn matmul(self, x: Self) -> Self {
        let aligned = self.dim(0) == x.dim(0) && divides(self.dim(2), x.dim(2)) && divides(self.dim(3), x.dim(3));
        self.require(aligned && self.holds_reals() && x.is_float(), "matmul", &[x]);
        self.graph.check_size(Type::F32, [self.dim(1), x.dim(1), x.dim(2), x.dim(3)]);
        let (matrix, x) = (self.as_matrix(), x.cast(Type::F32).with_contiguous_rows());
        node!(self, ggml_mul_mat(matrix.raw, x.raw))
    }

    /// For each token, the products with the experts that `ids` choose.
    ///
    /// This tensor is `[k, m, experts]`, `x` is `[k, 1 or used, tokens]` and `ids` is `[used, tokens]`.
    /// The result is `[m, used, tokens]`.
    pub fn matmul_experts(self, x: Self, ids: Self) -> Self {
        let aligned = [self.dim(0), self.dim(3), x.dim(3)] == [x.dim(0), 1, 1]
            && ids.shape()[1..] == [x.dim(2), 1, 1]
            && divides(x.dim(1), ids.dim(0));
        let typed = self.holds_reals() && x.ty() == Type::F32 && ids.ty() == Type::I32;
        self.require(aligned && typed, "matmul_experts", &[x, ids]);
        let (experts, x) = (self.as_matrix(), x.with_contiguous_rows());
        node!(self, ggml_mul_mat_id(experts.raw, x.raw, ids.raw))
    }

    /// The sum of the outer products of the rows of this `[m, k]` with those of `x`, `[n, k]`, as `[m, n]`.
    pub fn outer_product(self, x: Self) -> Self {
        let aligned = self.dim(1) == x.dim(1) && divides(self.dim(2), x.dim(2)) && divides(self.dim(3), x.dim(3));
        self.require(aligned && !self.raw.is_transposed() && x.ty() == Type::F32, "outer_product", &[x]);
        node!(self, ggml_out_prod(self.raw, x.raw))
    }

    /// Multiplies each run of `n` elements by the `[n, n]` Hadamard matrix, which back ends may do as a fast transform.
    pub fn hadamard(self, matrix: Self) -> Self {
        let n = matrix.dim(0);
        self.require(divides(n, self.dim(0)) && matrix.shape() == [n, n, 1, 1], "hadamard", &[matrix]);
        let product = matrix.matmul(self.reshape([n, self.n_elements() / n]));
        // SAFETY: the node is a live MUL_MAT.
        unsafe { sys::ggml_mul_mat_set_hint(product.raw, ggml_op_hint::SRC0_IS_HADAMARD) };
        product.reshape(self.shape())
    }

    /// Sets the coarsest type that a product or attention node may sum in. Other nodes ignore it.
    pub fn accumulate_in(self, precision: ggml_prec) -> Self {
        // SAFETY: the node is live.
        unsafe { sys::ggml_prec_set_acc(self.raw, precision) };
        self
    }

    /// Lets a product round its second operand to this precision, and to none below it.
    pub fn round_input_to(self, precision: ggml_prec) -> Self {
        // SAFETY: the node is live.
        unsafe { sys::ggml_prec_set_src(self.raw, precision, 1) };
        self
    }
}
