//! Layers that carry a state from token to token. The result holds the outputs, followed by the final states.

use ggml_abi::ggml_type::*;
use ggml_abi::*;

use crate::Context;

impl Context {
    /// A causal convolution of each channel. A row of `input` starts with what the last batch left of it.
    pub fn ssm_conv(self, input: Tensor, kernel: Tensor) -> Tensor {
        let ([len, n_channels, n_sequences, _], width) = (input.ne(), kernel.ne()[0]);
        check!(input, kernel => input.is_3d(), kernel.ne() == [width, n_channels, 1, 1], len + 1 >= width);
        node!(self.tensor(F32, [n_channels, len + 1 - width, n_sequences, 1]), SSM_CONV(input, kernel))
    }

    /// Mamba's selective scan, which keeps the states after the last `n_snapshots` tokens.
    pub fn ssm_scan(self, [states, x, dt, a, b, c, ids]: [Tensor; 7], n_snapshots: usize) -> Tensor {
        let ([head_len, n_heads, n_tokens, n_sequences], state_len) = (x.ne(), states.ne()[0]);
        let has_packed_heads = |t: Tensor| t.nb()[0] == t.ty().block_bytes() && t.nb()[1] == t.ne()[0] * t.nb()[0];
        check!(states, x, dt, a, b, c, ids, n_snapshots =>
            (1..=i32::MAX as usize).contains(&n_snapshots),
            states.is_contiguous() && dt.is_contiguous() && a.is_contiguous(),
            [x, b, c].into_iter().all(has_packed_heads),
            states.ne()[1..3] == [head_len, n_heads],
            dt.ne() == [n_heads, n_tokens, n_sequences, 1],
            a.ne() == [1, n_heads, 1, 1] || (a.ne() == [state_len, n_heads, 1, 1] && n_snapshots == 1),
            b.ne() == [state_len, b.ne()[1], n_tokens, n_sequences] && b.same_shape(c),
            ids.ty() == I32 && ids.ne() == [n_sequences, 1, 1, 1]);
        let len = x.n_elements() + n_snapshots * state_len * head_len * n_heads * n_sequences;
        node!(self.tensor(F32, [len, 1, 1, 1]), SSM_SCAN(states, x, dt, a, b, c, ids)[n_snapshots])
    }

    /// The result of linear attention with a square state for each head. The `inputs` have a row a head and token.
    fn linear_attention_result(self, inputs: &[Tensor], state: Tensor) -> Tensor {
        let ([len, n_heads, n_tokens, _], n_sequences) = (inputs[0].ne(), state.ne()[1]);
        check!(inputs, state =>
            inputs.iter().all(|&input| input.is_contiguous() && input.ne()[..3] == [len, n_heads, n_tokens]),
            state.is_contiguous() && state.n_elements() == len * len * n_heads * n_sequences);
        self.tensor(F32, [len * n_heads, n_tokens + len * n_sequences, 1, 1])
    }

    pub fn rwkv6(self, [k, v, r, first, decay, state]: [Tensor; 6]) -> Tensor {
        check!(first => first.is_contiguous());
        node!(self.linear_attention_result(&[k, v, r, decay], state), RWKV_WKV6(k, v, r, first, decay, state))
    }

    pub fn rwkv7(self, [r, w, k, v, a, b, state]: [Tensor; 7]) -> Tensor {
        node!(self.linear_attention_result(&[k, r, w, v, a, b], state), RWKV_WKV7(r, w, k, v, a, b, state))
    }

    pub fn gated_linear_attention(self, [k, v, q, gate, state]: [Tensor; 5], scale: f32) -> Tensor {
        node!(self.linear_attention_result(&[k, v, q, gate], state), GATED_LINEAR_ATTN(k, v, q, gate, state)[scale])
    }

    /// Keeps the states after the last `n_snapshots` tokens.
    pub fn gated_delta_net(self, operands: [Tensor; 6], n_snapshots: usize) -> Tensor {
        let [q, k, v, gate, beta, state] = operands;
        let [len, n_heads, n_tokens, n_sequences] = v.ne();
        check!(q, k, v, gate, beta, state, n_snapshots =>
            (1..=i32::MAX as usize).contains(&n_snapshots),
            operands.iter().all(|operand| operand.ty() == F32 && operand.is_contiguous_rows()),
            gate.is_contiguous() && beta.is_contiguous() && state.is_contiguous(),
            [1, len].contains(&gate.ne()[0]) && beta.ne()[0] == 1,
            state.ne() == [len, len, n_heads, n_sequences]);
        let result = self.tensor(F32, [len * n_heads, (n_tokens + n_snapshots * len) * n_sequences, 1, 1]);
        node!(result, GATED_DELTA_NET(q, k, v, gate, beta, state)[n_snapshots])
    }
}
