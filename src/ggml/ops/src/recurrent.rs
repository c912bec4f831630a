//! Operators that carry a state from token to token. A result holds the outputs, followed by the final states.

use ggml_abi::Layout;
use ggml_abi::ggml_type::*;

use crate::{Operand, Operator, Result, fits_i32, require, result};

fn check_snapshots(n_snapshots: usize) -> Result<()> {
    require(n_snapshots > 0 && fits_i32(n_snapshots), "at least one snapshot, and fewer than 2^31")
}

operator! {
    /// A causal convolution of each channel. The result is `[n_channels, n_tokens, n_seqs]`.
    pub struct SsmConv<T> {
        sources {
            /// `[d_conv - 1 + n_tokens, n_channels, n_seqs]`. A row starts with what the last batch left of it.
            input: T,
            /// `[d_conv, n_channels]`.
            kernel: T,
        }
    }
}

impl<T: Operand> Operator for SsmConv<T> {
    fn infer(&self) -> Result<Layout> {
        let [input, kernel] = [self.input, self.kernel].map(T::layout);
        let [len, n_channels, n_seqs, _] = input.ne;
        let d_conv = kernel.ne[0];
        require(input.is_3d() && kernel.ne == [d_conv, n_channels, 1, 1], "a row of the kernel for each channel")?;
        require(len + 1 >= d_conv, "an input that covers the kernel")?;
        result(F32, [n_channels, len + 1 - d_conv, n_seqs, 1])
    }
}

operator! {
    /// Mamba's selective scan.
    pub struct SsmScan<T> {
        sources {
            /// `[d_state, head_dim, n_head, n_rows]`.
            states: T,
            /// `[head_dim, n_head, n_tokens, n_seqs]`.
            x: T,
            dt: T,
            /// `[1 or d_state, n_head]`.
            a: T,
            /// `[d_state, n_group, n_tokens, n_seqs]`, and so is `c`.
            b: T,
            c: T,
            /// The row of `states` that each sequence starts from.
            ids: T,
        }
        params {
            /// The states are kept after each of so many last tokens.
            n_snapshots: usize = 0,
        }
    }
}

impl<T: Operand> Operator for SsmScan<T> {
    fn infer(&self) -> Result<Layout> {
        let [states, x, dt, a, b, c, ids] =
            [self.states, self.x, self.dt, self.a, self.b, self.c, self.ids].map(T::layout);
        let [head_dim, n_head, n_tokens, n_seqs] = x.ne;
        let d_state = states.ne[0];
        let has_packed_heads = |it: Layout| it.nb[0] == it.ty.block_bytes() && it.nb[1] == it.ne[0] * it.nb[0];
        check_snapshots(self.n_snapshots)?;
        require([states, dt, a].iter().all(|it| it.is_contiguous()), "contiguous states, dt and A")?;
        require([x, b, c].into_iter().all(has_packed_heads), "x, B and C with contiguous heads")?;
        require(states.ne[1..3] == [head_dim, n_head], "a state for each head")?;
        require(dt.ne == [n_head, n_tokens, n_seqs, 1], "a dt for each head and token")?;
        let has_full_a = a.ne == [d_state, n_head, 1, 1] && self.n_snapshots == 1;
        require(a.ne == [1, n_head, 1, 1] || has_full_a, "one A for each head, or without snapshots a row")?;
        require(b.ne == [d_state, b.ne[1], n_tokens, n_seqs] && b.ne == c.ne, "B and C for each token")?;
        require(ids.ty == I32 && ids.ne == [n_seqs, 1, 1, 1], "an I32 id for each sequence")?;
        result(F32, [x.n_elements() + self.n_snapshots * d_state * head_dim * n_head * n_seqs, 1, 1, 1])
    }

    fn check_bounds(&self) -> Result<()> {
        require(self.x.layout().ne[1].is_multiple_of(self.b.layout().ne[1]), "equal groups of heads")
    }
}

/// The result of linear attention. Each input is `[head_dim, n_head, n_tokens]`, with the sequences one after
/// another, and `state` has a row for each sequence.
fn infer_linear_attention<T: Operand>(inputs: &[T], state: T) -> Result<Layout> {
    let [head_dim, n_head, n_tokens, _] = inputs[0].layout().ne;
    let state = state.layout();
    let n_seqs = state.ne[1];
    for input in inputs.iter().map(|input| input.layout()) {
        require(input.is_contiguous() && input.ne[..3] == [head_dim, n_head, n_tokens], "contiguous, equal inputs")?;
    }
    let is_square = state.n_elements() == head_dim * head_dim * n_head * n_seqs;
    require(state.is_contiguous() && is_square, "a contiguous square state for each head")?;
    result(F32, [head_dim * n_head, n_tokens + head_dim * n_seqs, 1, 1])
}

fn check_equal_sequences(input: impl Operand, state: impl Operand) -> Result<()> {
    let n_seqs = state.layout().ne[1];
    require(n_seqs > 0 && input.layout().ne[2].is_multiple_of(n_seqs), "sequences of equal length")
}

operator! {
    pub struct RwkvWkv6<T> {
        sources {
            k: T,
            v: T,
            r: T,
            /// The weight of the current token, `[head_dim, n_head]`.
            time_first: T,
            time_decay: T,
            state: T,
        }
    }
}

impl<T: Operand> Operator for RwkvWkv6<T> {
    fn infer(&self) -> Result<Layout> {
        require(self.time_first.layout().is_contiguous(), "a contiguous time_first")?;
        infer_linear_attention(&[self.k, self.v, self.r, self.time_decay], self.state)
    }

    fn check_bounds(&self) -> Result<()> {
        let [head_dim, n_head, ..] = self.k.layout().ne;
        require(self.time_first.layout().n_elements() == head_dim * n_head, "a time_first for each channel")?;
        check_equal_sequences(self.k, self.state)
    }
}

operator! {
    /// `w` is the decay, and `a` and `b` are the factors of a rank-one update to the state.
    pub struct RwkvWkv7<T> {
        sources { r: T, w: T, k: T, v: T, a: T, b: T, state: T }
    }
}

impl<T: Operand> Operator for RwkvWkv7<T> {
    fn infer(&self) -> Result<Layout> {
        infer_linear_attention(&[self.k, self.r, self.w, self.v, self.a, self.b], self.state)
    }

    fn check_bounds(&self) -> Result<()> {
        check_equal_sequences(self.k, self.state)
    }
}

operator! {
    pub struct GatedLinearAttn<T> {
        sources { k: T, v: T, q: T, gate: T, state: T }
        params { scale: f32 = 0 }
    }
}

impl<T: Operand> Operator for GatedLinearAttn<T> {
    fn infer(&self) -> Result<Layout> {
        infer_linear_attention(&[self.k, self.v, self.q, self.gate], self.state)
    }

    fn check_bounds(&self) -> Result<()> {
        check_equal_sequences(self.k, self.state)
    }
}

operator! {
    /// The gated delta rule.
    pub struct GatedDeltaNet<T> {
        sources {
            /// Queries and keys may have fewer heads than the values, and are then tiled.
            q: T,
            k: T,
            /// `[head_dim, n_head, n_tokens, n_seqs]`.
            v: T,
            /// The logarithm of the decay, for each head or for each channel.
            gate: T,
            beta: T,
            state: T,
        }
        params {
            /// As in [`SsmScan`].
            n_snapshots: usize = 0,
        }
    }
}

impl<T: Operand> Operator for GatedDeltaNet<T> {
    fn infer(&self) -> Result<Layout> {
        let operands = [self.q, self.k, self.v, self.gate, self.beta, self.state].map(T::layout);
        let [_, _, v, gate, beta, state] = operands;
        let [head_dim, n_head, n_tokens, n_seqs] = v.ne;
        check_snapshots(self.n_snapshots)?;
        require(operands.iter().all(|it| it.ty == F32 && it.is_contiguous_rows()), "F32 operands, contiguous rows")?;
        require([gate, beta, state].iter().all(|it| it.is_contiguous()), "a contiguous gate, beta and state")?;
        require([1, head_dim].contains(&gate.ne[0]) && beta.ne[0] == 1, "a gate and a beta for each head")?;
        require(state.ne == [head_dim, head_dim, n_head, n_seqs], "a square state for each head")?;
        result(F32, [head_dim * n_head, (n_tokens + self.n_snapshots * head_dim) * n_seqs, 1, 1])
    }

    fn check_bounds(&self) -> Result<()> {
        let [q, k, v, gate, beta] = [self.q, self.k, self.v, self.gate, self.beta].map(T::layout);
        let tiles_values = |it: Layout| it.can_repeat(v) && it.ne[0] == v.ne[0] && it.ne[2] == v.ne[2];
        require(tiles_values(q) && tiles_values(k), "queries and keys that tile the values' heads")?;
        require(gate.ne[1..] == v.ne[1..] && beta.ne[1..] == v.ne[1..], "a gate and a beta for each token")
    }
}
