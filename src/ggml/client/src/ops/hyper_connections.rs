//! DeepSeek 4's hyper-connections, on residual streams of `[n_embd, n_hc, n_tokens]`.

use ggml_ops::{Dsv4HcComb, Dsv4HcPost, Dsv4HcPre, Op};

use crate::Tensor;

impl Tensor<'_> {
    /// For each row of 24, a doubly stochastic `[4, 4]` made from its last 16 by `n_iter` Sinkhorn iterations.
    pub fn dsv4_hc_comb(self, scale: Self, base: Self, eps: f32, n_iter: i32) -> Self {
        let [mixes, scale, base] = [self, scale, base].map(|it| self.operand(it.f32_rows("dsv4_hc_comb")));
        self.node(Op::Dsv4HcComb(Dsv4HcComb { mixes, scale, base, eps, n_iter: n_iter.max(0) as usize }))
    }

    /// The sum of the streams, with `weights` of `[n_hc, n_tokens]`.
    pub fn dsv4_hc_pre(self, weights: Self) -> Self {
        let [residual, weights] = [self, weights].map(|it| self.operand(it.f32_rows("dsv4_hc_pre")));
        self.node(Op::Dsv4HcPre(Dsv4HcPre { residual, weights, scale: 1.0, gated: false }))
    }

    /// The mean of the streams, with each element weighed by the sigmoid of its gate.
    pub fn dsv4_hc_pre_gated(self, gates: Self) -> Self {
        let [residual, weights] = [self, gates].map(|it| self.operand(it.f32_rows("dsv4_hc_pre")));
        self.node(Op::Dsv4HcPre(Dsv4HcPre { residual, weights, scale: (self.dim(1) as f32).recip(), gated: true }))
    }

    /// Adds a layer's `output`, times its weight, to each stream. `comb` mixes the streams first.
    pub fn dsv4_hc_post(self, output: Self, weights: Self, comb: Option<Self>) -> Self {
        let operand = |it: Self| self.operand(it.f32_rows("dsv4_hc_post"));
        let [residual, output, weights] = [self, output, weights].map(operand);
        self.node(Op::Dsv4HcPost(Dsv4HcPost { output, residual, weights, comb: comb.map(operand) }))
    }
}
