//! DeepSeek 4's hyper-connections.

use ggml_abi::Tensor;
use ggml_ops::{Dsv4HcComb, Dsv4HcPost, Dsv4HcPre, Op};

use crate::Context;

impl Context {
    pub fn dsv4_hc_comb(self, mixes: Tensor, scale: Tensor, base: Tensor, eps: f32, n_iter: usize) -> Tensor {
        self.node(Op::Dsv4HcComb(Dsv4HcComb { mixes, scale, base, eps, n_iter }))
    }

    /// With a `gate_scale`, each element has a gate in place of a weight.
    pub fn dsv4_hc_pre(self, residual: Tensor, weights: Tensor, gate_scale: Option<f32>) -> Tensor {
        let scale = gate_scale.unwrap_or(1.0);
        self.node(Op::Dsv4HcPre(Dsv4HcPre { residual, weights, scale, gated: gate_scale.is_some() }))
    }

    pub fn dsv4_hc_post(self, output: Tensor, residual: Tensor, weights: Tensor, comb: Option<Tensor>) -> Tensor {
        self.node(Op::Dsv4HcPost(Dsv4HcPost { output, residual, weights, comb }))
    }
}
