//! Operators that carry a state from token to token.

use ggml_abi::Tensor;
use ggml_ops::{GatedDeltaNet, GatedLinearAttn, Op, RwkvWkv6, RwkvWkv7, SsmConv, SsmScan};

use crate::Context;

impl Context {
    pub fn ssm_conv(self, input: Tensor, kernel: Tensor) -> Tensor {
        self.node(Op::SsmConv(SsmConv { input, kernel }))
    }

    pub fn ssm_scan(self, [states, x, dt, a, b, c, ids]: [Tensor; 7], n_snapshots: usize) -> Tensor {
        self.node(Op::SsmScan(SsmScan { states, x, dt, a, b, c, ids, n_snapshots }))
    }

    pub fn rwkv_wkv6(self, [k, v, r, time_first, time_decay, state]: [Tensor; 6]) -> Tensor {
        self.node(Op::RwkvWkv6(RwkvWkv6 { k, v, r, time_first, time_decay, state }))
    }

    pub fn rwkv_wkv7(self, [r, w, k, v, a, b, state]: [Tensor; 7]) -> Tensor {
        self.node(Op::RwkvWkv7(RwkvWkv7 { r, w, k, v, a, b, state }))
    }

    pub fn gated_linear_attn(self, [k, v, q, gate, state]: [Tensor; 5], scale: f32) -> Tensor {
        self.node(Op::GatedLinearAttn(GatedLinearAttn { k, v, q, gate, state, scale }))
    }

    pub fn gated_delta_net(self, [q, k, v, gate, beta, state]: [Tensor; 6], n_snapshots: usize) -> Tensor {
        self.node(Op::GatedDeltaNet(GatedDeltaNet { q, k, v, gate, beta, state, n_snapshots }))
    }
}
