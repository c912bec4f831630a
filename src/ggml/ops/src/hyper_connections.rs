//! DeepSeek 4's hyper-connections: `n_hc` residual streams that each layer reads and writes with learned weights.

use ggml_abi::Layout;
use ggml_abi::ggml_type::F32;

use crate::{Operand, Operator, Result, fits_i32, require, result, result_like};

fn is_f32(operand: impl Operand, ne: [usize; 4]) -> bool {
    operand.layout().ty == F32 && operand.layout().ne == ne
}

/// `[n_embd, n_hc, n_tokens]`.
fn residual_shape(residual: impl Operand) -> Result<[usize; 3]> {
    let [n_embd, n_hc, n_tokens, _] = residual.layout().ne;
    require(n_hc > 0 && is_f32(residual, [n_embd, n_hc, n_tokens, 1]), "F32 residual streams for each token")?;
    Ok([n_embd, n_hc, n_tokens])
}

operator! {
    /// Each token's matrix for mixing four residual streams, made doubly stochastic by Sinkhorn's iteration.
    pub struct Dsv4HcComb<T> {
        sources {
            /// For each token, 4 weights for reading, 4 for writing, and the matrix. Only the matrix is used.
            mixes: T,
            /// A factor for each of those three parts.
            scale: T,
            /// A bias for each of the 24 numbers.
            base: T,
        }
        params { eps: f32 = 0, n_iter: usize = 1 }
    }
}

impl<T: Operand> Operator for Dsv4HcComb<T> {
    fn infer(&self) -> Result<Layout> {
        const N_HC: usize = 4;
        const LEN: usize = 2 * N_HC + N_HC * N_HC;
        let n_tokens = self.mixes.layout().ne[1];
        let scale = self.scale.layout();
        require(is_f32(self.mixes, [LEN, n_tokens, 1, 1]) && is_f32(self.base, [LEN, 1, 1, 1]), "F32 rows of 24")?;
        require(scale.ty == F32 && scale.is_vector() && scale.ne[0] >= 3, "three F32 scales")?;
        require(self.n_iter > 0 && fits_i32(self.n_iter), "at least one iteration")?;
        result(F32, [N_HC, N_HC, n_tokens, 1])
    }
}

operator! {
    /// The weighted sum of the residual streams, which a layer reads.
    pub struct Dsv4HcPre<T> {
        sources { residual: T, weights: T }
        params {
            /// A factor for the gated sum.
            scale: f32 = 0,
            /// Whether `weights` has a gate, before its sigmoid, for each element in place of each stream.
            gated: bool = 1,
        }
    }
}

impl<T: Operand> Operator for Dsv4HcPre<T> {
    fn infer(&self) -> Result<Layout> {
        let [n_embd, n_hc, n_tokens] = residual_shape(self.residual)?;
        let weights_shape = if self.gated { [n_embd, n_hc, n_tokens, 1] } else { [n_hc, n_tokens, 1, 1] };
        require(is_f32(self.weights, weights_shape), "F32 weights for the streams")?;
        result(F32, [n_embd, n_tokens, 1, 1])
    }
}

operator! {
    /// The residual streams, mixed by `comb` if there is one, plus a layer's output times each stream's weight.
    pub struct Dsv4HcPost<T> {
        sources {
            output: T,
            residual: T,
            weights: T,
            /// `[to, from, n_tokens]`.
            comb: Option<T>,
        }
    }
}

impl<T: Operand> Operator for Dsv4HcPost<T> {
    fn infer(&self) -> Result<Layout> {
        let [n_embd, n_hc, n_tokens] = residual_shape(self.residual)?;
        require(is_f32(self.output, [n_embd, n_tokens, 1, 1]), "an F32 output for each token")?;
        require(is_f32(self.weights, [n_hc, n_tokens, 1, 1]), "F32 weights for the streams")?;
        require(self.comb.is_none_or(|comb| is_f32(comb, [n_hc, n_hc, n_tokens, 1])), "an F32 matrix for each token")?;
        result_like(self.residual)
    }
}
