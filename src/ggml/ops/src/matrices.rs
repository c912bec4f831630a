//! Matrix multiplication, and triangular matrices.

use ggml_abi::ggml_type::*;
use ggml_abi::{CEnum, Layout, ggml_op_hint, ggml_prec, ggml_tri_type};

use crate::{Operand, Operator, Result, broadcasts_from, is_float, require, result, result_like, with_row_len};

operator! {
    /// The dot product of each row of the weights with each row of the activations.
    pub struct MulMat<T> {
        sources {
            /// `[k, m]`, repeated along the outer two dimensions.
            weights: T,
            /// `[k, n]`. The result is `[m, n]`.
            activations: T,
        }
        params {
            /// The lowest precision of the sums.
            acc_prec: CEnum<ggml_prec> = 0,
            hint: CEnum<ggml_op_hint> = 1,
            /// The lowest precision that the activations may be rounded to.
            src_prec: CEnum<ggml_prec> = 3,
        }
    }
}

impl<T> MulMat<T> {
    pub fn new(weights: T, activations: T) -> Self {
        let any = ggml_prec::UNDEFINED.into();
        Self { weights, activations, acc_prec: any, hint: ggml_op_hint::NONE.into(), src_prec: any }
    }
}

impl<T: Operand> Operator for MulMat<T> {
    fn infer(&self) -> Result<Layout> {
        let [weights, activations] = [self.weights, self.activations].map(T::layout);
        require(weights.ne[0] == activations.ne[0], "rows of equal length")?;
        require(broadcasts_from(2, weights, activations), "weights that broadcast over the activations")?;
        require(!weights.is_transposed(), "weights that are not transposed")?;
        result(F32, with_row_len(activations.ne, weights.ne[1]))
    }
}

operator! {
    /// Multiplies each token's activations with the experts that its ids choose.
    pub struct MulMatId<T> {
        sources {
            /// `[k, m, n_expert]`.
            experts: T,
            /// `[k, 1 or n_expert_used, n_tokens]`. The result is `[m, n_expert_used, n_tokens]`.
            activations: T,
            /// `[n_expert_used, n_tokens]`.
            ids: T,
        }
        params {
            /// As in [`MulMat`].
            acc_prec: CEnum<ggml_prec> = 0,
            src_prec: CEnum<ggml_prec> = 3,
        }
    }
}

impl<T> MulMatId<T> {
    pub fn new(experts: T, activations: T, ids: T) -> Self {
        let any = ggml_prec::UNDEFINED.into();
        Self { experts, activations, ids, acc_prec: any, src_prec: any }
    }
}

impl<T: Operand> Operator for MulMatId<T> {
    fn infer(&self) -> Result<Layout> {
        let [experts, activations, ids] = [self.experts, self.activations, self.ids].map(T::layout);
        let [n_expert_used, n_tokens, ..] = ids.ne;
        require(experts.is_3d() && !experts.is_transposed(), "a stack of experts that are not transposed")?;
        require(ids.is_matrix() && ids.ty == I32, "a matrix of I32 ids")?;
        require(activations.ne[0] == experts.ne[0], "rows of equal length")?;
        let are_per_token = activations.ne[2..] == [n_tokens, 1] && n_expert_used.is_multiple_of(activations.ne[1]);
        require(are_per_token, "activations for each token's experts")?;
        result(F32, [experts.ne[1], n_expert_used, n_tokens, 1])
    }
}

operator! {
    /// The sum of the outer products of the rows of `a`, `[m, k]`, with those of `b`, `[n, k]`, as `[m, n]`.
    pub struct OutProd<T> {
        sources { a: T, b: T }
    }
}

impl<T: Operand> Operator for OutProd<T> {
    fn infer(&self) -> Result<Layout> {
        let [a, b] = [self.a, self.b].map(T::layout);
        require(a.ne[1] == b.ne[1], "equal numbers of rows")?;
        require(broadcasts_from(2, a, b), "a first operand that broadcasts over the second")?;
        require(!a.is_transposed(), "a first operand that is not transposed")?;
        result(F32, [a.ne[0], b.ne[0], b.ne[2], b.ne[3]])
    }
}

operator! {
    /// The square matrix with the row `a` on its diagonal.
    pub struct Diag<T> {
        sources { a: T }
    }
}

impl<T: Operand> Operator for Diag<T> {
    fn infer(&self) -> Result<Layout> {
        let Layout { ty, ne: [len, n_rows, ne2, ne3], .. } = self.a.layout();
        require(n_rows == 1, "one row for each matrix")?;
        result(ty, [len, len, ne2, ne3])
    }
}

operator! {
    /// Keeps one triangle of a square matrix, and zeroes the rest.
    pub struct Tri<T> {
        sources { a: T }
        params { kept: ggml_tri_type = 0 }
    }
}

impl<T: Operand> Operator for Tri<T> {
    fn infer(&self) -> Result<Layout> {
        let a = self.a.layout();
        require(is_float(a.ty) && a.is_contiguous() && a.ne[0] == a.ne[1], "contiguous square matrices of floats")?;
        result_like(a)
    }
}

operator! {
    /// Solves `a x = b` for a lower triangular `a`.
    pub struct SolveTri<T> {
        sources { a: T, b: T }
    }
}

impl<T: Operand> Operator for SolveTri<T> {
    fn infer(&self) -> Result<Layout> {
        let [a, b] = [self.a, self.b].map(T::layout);
        require([a, b].iter().all(|it| it.ty == F32 && it.is_contiguous()), "contiguous F32 operands")?;
        require(a.ne == with_row_len(b.ne, b.ne[1]), "a square matrix with a row for each of the right side's")?;
        result_like(b)
    }
}
