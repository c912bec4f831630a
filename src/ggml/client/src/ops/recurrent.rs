//! Operators that carry a state from token to token.
//!
//! Each returns its outputs for the tokens, and then the states after the last one, with a row for each sequence.
//! Those that take `n_snapshots` give so many sets of states, each from one token earlier than the one before.

use ggml_abi::Tensor as Raw;
use ggml_ops::{GatedDeltaNet, GatedLinearAttn, Op, RwkvWkv6, RwkvWkv7, SsmConv, SsmScan};

use crate::{Tensor, Type};

impl Tensor<'_> {
    /// Cuts a node's result into its outputs, `[head_dim, n_head, n_tokens, n_seqs]`, and its states.
    fn outputs_and_states(self, shape: [usize; 4], n_snapshots: usize) -> [Self; 2] {
        let [_, _, n_tokens, n_seqs] = shape;
        if shape.contains(&0) || n_snapshots > n_tokens {
            self.graph.fail(format!("outputs of {shape:?} have no {n_snapshots} last states"));
        }
        let all = self.reshape([self.n_elements()]);
        let len = shape.iter().product();
        let outputs = all.narrow(0, 0, len).reshape(shape);
        let n_states = n_seqs * n_snapshots;
        let rest = all.dim(0) - len;
        [outputs, all.narrow(0, len, rest).reshape([rest / n_states, n_states])]
    }

    fn require_f32(operands: &[Self], operator: &str) {
        for operand in operands {
            operand.require_type(operand.ty() == Type::F32, operator);
        }
    }

    /// A causal convolution of each channel. See [`SsmConv`].
    pub fn ssm_conv(self, kernel: Self) -> Self {
        Self::require_f32(&[self], "ssm_conv");
        let input = self.contiguous().raw;
        self.node(Op::SsmConv(SsmConv { input, kernel: self.operand(kernel.f32_contiguous("ssm_conv")) }))
    }

    /// Mamba's selective scan of these inputs. Each sequence starts from the row of `states` that `ids` names.
    /// See [`SsmScan`].
    pub fn ssm_scan(
        self,
        [states, ids]: [Self; 2],
        dt: Self,
        a: Self,
        [b, c]: [Self; 2],
        n_snapshots: usize,
    ) -> [Self; 2] {
        Self::require_f32(&[self, states, dt, b, c], "ssm_scan");
        let with_contiguous_heads = |it: Self| if it.strides()[..2] == [4, 4 * it.dim(0)] { it } else { it.cont() };
        let [x, b, c] = [self, b, c].map(with_contiguous_heads);
        let states = states.reshape([b.dim(0), x.dim(0), x.dim(1), states.dim(1)]);
        let operands = [states, x, dt.contiguous(), a.f32_contiguous("ssm_scan"), b, c, ids];
        let [states, x, dt, a, b, c, ids] = operands.map(|it| self.operand(it));
        self.node(Op::SsmScan(SsmScan { states, x, dt, a, b, c, ids, n_snapshots }))
            .outputs_and_states(self.shape(), n_snapshots)
    }

    /// The gated delta rule, from these states. See [`GatedDeltaNet`].
    pub fn gated_delta_net(self, [q, k, v]: [Self; 3], gate: Self, beta: Self, n_snapshots: usize) -> [Self; 2] {
        let shape @ [head_dim, n_head, _, n_seqs] = v.shape();
        let [q, k, gate, beta] = [q, k, gate, beta].map(|it| self.operand(it.contiguous()));
        let v = self.operand(v.with_contiguous_rows());
        let state = self.reshape([head_dim, head_dim, n_head, n_seqs]).raw;
        self.node(Op::GatedDeltaNet(GatedDeltaNet { q, k, v, gate, beta, state, n_snapshots }))
            .outputs_and_states(shape, n_snapshots)
    }

    /// Runs a kind of linear attention from these states, on inputs of `[head_dim, n_head, n_tokens, n_seqs]`.
    fn linear<const N: usize>(self, inputs: [Self; N], op: impl FnOnce([Raw; N], Raw) -> Op<Raw>) -> [Self; 2] {
        let shape @ [head_dim, n_head, n_tokens, n_seqs] = inputs[0].shape();
        Self::require_f32(&inputs, "linear attention");
        Self::require_f32(&[self], "linear attention");
        let inputs = inputs.map(|input| self.operand(input.reshape([head_dim, n_head, n_tokens * n_seqs])));
        let state = self.reshape([head_dim * head_dim * n_head, n_seqs]).raw;
        self.node(op(inputs, state)).outputs_and_states(shape, 1)
    }

    /// Gated linear attention over queries, keys, values and decays. The outputs are multiplied by `scale`.
    pub fn gated_linear_attn(self, inputs: [Self; 4], scale: f32) -> [Self; 2] {
        self.linear(inputs, |[q, k, v, gate], state| {
            Op::GatedLinearAttn(GatedLinearAttn { k, v, q, gate, state, scale })
        })
    }

    /// RWKV 6 over receptances, keys, values and decays. `time_first` weighs the current token.
    pub fn rwkv_wkv6(self, inputs: [Self; 4], time_first: Self) -> [Self; 2] {
        let time_first = self.operand(time_first.f32_contiguous("rwkv_wkv6"));
        self.linear(inputs, |[r, k, v, time_decay], state| {
            Op::RwkvWkv6(RwkvWkv6 { k, v, r, time_first, time_decay, state })
        })
    }

    /// RWKV 7 over the same four, and the two factors of a rank-one update to the states.
    pub fn rwkv_wkv7(self, inputs: [Self; 6]) -> [Self; 2] {
        self.linear(inputs, |[r, k, v, w, a, b], state| Op::RwkvWkv7(RwkvWkv7 { r, w, k, v, a, b, state }))
    }
}
