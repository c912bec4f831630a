//! Attention residuals: a branch reads a softmax over earlier states of the residual stream, in place of their sum.

use ggml_client::Tensor;

use crate::{GraphBuilder, TensorKey};

/// The saved states of the residual stream, `[n_embd, n_states, n_tokens]`, which later branches attend over.
#[derive(Debug, PartialEq)]
pub struct AttnRes;

impl TensorKey for AttnRes {}

impl AttnRes {
    pub fn all<'g>(builder: &GraphBuilder<'g>) -> Tensor<'g> {
        builder.saved(Self)
    }

    pub fn set<'g>(builder: &GraphBuilder<'g>, all: Tensor<'g>) {
        builder.save(Self, all);
    }

    /// Adds a state, which may be the `first`.
    pub fn push<'g>(builder: &GraphBuilder<'g>, x: Tensor<'g>, first: bool) {
        Self::set(builder, if first { x.unflatten(1, 1) } else { Self::with(builder, x) });
    }

    /// The saved states, and then `x`.
    pub fn with<'g>(builder: &GraphBuilder<'g>, x: Tensor<'g>) -> Tensor<'g> {
        Self::all(builder).concat(x.unflatten(1, 1), 1)
    }

    /// The states' sum, weighted by a softmax of each normalised state's dot product with `query`.
    pub fn attend<'g>(states: Tensor<'g>, query: Tensor<'g>, epsilon: f32) -> Tensor<'g> {
        states.dsv4_hc_pre(
            (states.rms_norm(epsilon) * query).sum_rows().reshape([states.dim(1), states.dim(2)]).soft_max(),
        )
    }
}
