//! Operators that carry a recurrent state from token to token: Mamba, RWKV, gated linear attention and the delta net.
//!
//! All have one result: each head's outputs, token by token and sequence by sequence, and then the states. With several
//! snapshots the newest comes first, and room for a snapshot that no token gives is left as it was.

use ggml_abi::Tensor;
use ggml_ops::{GatedDeltaNet, GatedLinearAttn, RwkvWkv6, RwkvWkv7, SsmScan};

use super::math;
use super::node::{Cost, Node};
use crate::view::{RowIndex, View};

struct Scan {
    /// The length of a head's output for one token.
    head_dim: usize,
    n_head: usize,
    /// In each sequence.
    n_tokens: usize,
    n_seqs: usize,
    /// A head's state is `head_dim` rows of this length.
    d_state: usize,
    n_snapshots: usize,
}

impl Scan {
    /// For heads with a square state, of values that are `[head_dim, n_head, tokens of all sequences]`.
    fn square(values: &View, n_seqs: usize) -> Self {
        let [head_dim, n_head, n_tokens, _] = values.ne;
        Self { head_dim, n_head, n_tokens: n_tokens / n_seqs, n_seqs, d_state: head_dim, n_snapshots: 1 }
    }

    /// `initial_state(head, seq)` gives the state to start from. `step([head, token, seq], state, output, spare)`
    /// advances it, with `d_state` values to work in.
    fn run<'a>(
        &self,
        node: &Node,
        initial_state: impl Fn(usize, usize) -> &'a [f32] + Sync,
        step: impl Fn(RowIndex, &mut [f32], &mut [f32], &mut [f32]) + Sync,
    ) {
        let &Self { head_dim, n_head, n_tokens, n_seqs, d_state, n_snapshots } = self;
        let result = node.result.flat();
        let state_len = head_dim * d_state;
        let n_items = n_head * n_seqs;
        let snapshot = |age: usize, item: usize| {
            let start = head_dim * n_tokens * n_items + (age * n_items + item) * state_len;
            result.slice(start..start + state_len)
        };
        node.workers.for_each(n_items, Cost::LIGHT.nanos(state_len * (1 + n_tokens)), |items, scratch| {
            let [spare] = scratch.slices([d_state]);
            for item in items {
                let head = item % n_head;
                let seq = item / n_head;
                // SAFETY: an item's states and outputs are its own, and the result is never computed in place.
                unsafe {
                    let state = snapshot(0, item).elements_mut();
                    state.copy_from_slice(initial_state(head, seq));
                    for token in 0..n_tokens {
                        let start = ((seq * n_tokens + token) * n_head + head) * head_dim;
                        step([head, token, seq], state, result.slice(start..start + head_dim).elements_mut(), spare);
                        let age = n_tokens - 1 - token;
                        if (1..n_snapshots).contains(&age) {
                            snapshot(age, item).write(state);
                        }
                    }
                }
            }
        });
    }

    /// The states of a contiguous operand, by head and sequence.
    fn states_in<'a>(&self, states: &View<'a>) -> impl Fn(usize, usize) -> &'a [f32] + use<'a> {
        let all = states.flat().as_f32();
        let state_len = self.head_dim * self.d_state;
        let n_head = self.n_head;
        move |head, seq| &all[(seq * n_head + head) * state_len..][..state_len]
    }

    /// A head's values in each of some operands that list all sequences' tokens together.
    fn head_rows<'a, const N: usize>(&self, operands: &[View<'a>; N], [head, token, seq]: RowIndex) -> [&'a [f32]; N] {
        operands.each_ref().map(|operand| operand.row([head, seq * self.n_tokens + token, 0]).as_f32())
    }
}

/// Mamba's selective scan. `A` has one value for each head (Mamba 2), or one for each of `d_state` (Mamba 1).
pub fn ssm_scan(node: &Node, op: &SsmScan<Tensor>) {
    let [states, x, dt, a, b, c, ids] = node.sources([op.states, op.x, op.dt, op.a, op.b, op.c, op.ids]);
    let [head_dim, n_head, n_tokens, n_seqs] = x.ne;
    let d_state = states.ne[0];
    let scan = Scan { head_dim, n_head, n_tokens, n_seqs, d_state, n_snapshots: op.n_snapshots };
    let heads_per_group = n_head / b.ne[1];
    let state_in_slot = scan.states_in(&states);
    let initial_state = |head, seq| state_in_slot(head, ids.row([0; 3]).index(seq, states.ne[3]));
    scan.run(node, initial_state, |at @ [head, token, seq], state, output, decays| {
        let [b, c] = [&b, &c].map(|all| all.row([head / heads_per_group, token, seq]).as_f32());
        let dt = math::softplus(dt.row([token, seq, 0]).float(head));
        let x = x.row(at).as_f32();
        let a = a.row([head, 0, 0]).as_f32();
        vectorized! {
            if let [a] = a {
                decays.fill(math::exp(dt * a));
            } else {
                for (decay, a) in decays.iter_mut().zip(a) {
                    *decay = math::exp(dt * a);
                }
            }
            for (row, (output, x)) in state.chunks_exact_mut(d_state).zip(output.iter_mut().zip(x)) {
                let x_dt = x * dt;
                for (s, (decay, b)) in row.iter_mut().zip(decays.iter().zip(b)) {
                    *s = *s * decay + b * x_dt;
                }
                *output = math::dot(row, c);
            }
        }
    });
}

/// RWKV 6. The output is read before the state takes the token in, and `time_first` weights the token itself.
pub fn rwkv_wkv6(node: &Node, op: &RwkvWkv6<Tensor>) {
    let inputs = node.sources([op.k, op.v, op.r, op.time_decay]);
    let states = node.source(op.state);
    let time_first = node.source(op.time_first).flat().as_f32();
    let scan = Scan::square(&node.source(op.v), states.ne[1]);
    scan.run(node, scan.states_in(&states), |at @ [head, ..], state, output, _| {
        let [k, v, r, time_decay] = scan.head_rows(&inputs, at);
        output.fill(0.0);
        vectorized! {
            for (i, row) in state.chunks_exact_mut(scan.d_state).enumerate() {
                let k = k[i];
                let r = r[i];
                let decay = time_decay[i];
                let first = time_first[head * scan.head_dim + i];
                for (s, (output, v)) in row.iter_mut().zip(output.iter_mut().zip(v)) {
                    *output += (k * v * first + *s) * r;
                    *s = *s * decay + k * v;
                }
            }
        }
    });
}

pub fn gated_linear_attn(node: &Node, op: &GatedLinearAttn<Tensor>) {
    let inputs = node.sources([op.k, op.v, op.q, op.gate]);
    let states = node.source(op.state);
    let scale = op.scale;
    let scan = Scan::square(&node.source(op.v), states.ne[1]);
    scan.run(node, scan.states_in(&states), |at, state, output, _| {
        let [k, v, q, gate] = scan.head_rows(&inputs, at);
        output.fill(0.0);
        vectorized! {
            for (i, row) in state.chunks_exact_mut(scan.d_state).enumerate() {
                let k = k[i];
                let q = q[i] * scale;
                let gate = gate[i];
                for (s, (output, v)) in row.iter_mut().zip(output.iter_mut().zip(v)) {
                    *s = *s * gate + k * v;
                    *output += *s * q;
                }
            }
        }
    });
}

/// RWKV 7. The state decays by `w`, and gains the outer products of `v` with `k` and of `state a` with `b`.
pub fn rwkv_wkv7(node: &Node, op: &RwkvWkv7<Tensor>) {
    let inputs = node.sources([op.r, op.w, op.k, op.v, op.a, op.b]);
    let states = node.source(op.state);
    let scan = Scan::square(&node.source(op.v), states.ne[1]);
    scan.run(node, scan.states_in(&states), |at, state, output, _| {
        let [r, w, k, v, a, b] = scan.head_rows(&inputs, at);
        vectorized! {
            for (row, (output, v)) in state.chunks_exact_mut(scan.d_state).zip(output.iter_mut().zip(v)) {
                let sa = math::dot(row, a);
                for (s, (w, (k, b))) in row.iter_mut().zip(w.iter().zip(k.iter().zip(b))) {
                    *s = *s * w + v * k + sa * b;
                }
                *output = math::dot(row, r);
            }
        }
    });
}

/// The gated delta rule. The state decays, by one gate for each head or for each channel, and then moves by `beta`
/// towards giving `v` for `k`.
pub fn gated_delta_net(node: &Node, op: &GatedDeltaNet<Tensor>) {
    let [q, k, v, gate, beta, states] = node.sources([op.q, op.k, op.v, op.gate, op.beta, op.state]);
    let [head_dim, n_head, n_tokens, n_seqs] = v.ne;
    let scan = Scan { head_dim, n_head, n_tokens, n_seqs, d_state: head_dim, n_snapshots: op.n_snapshots };
    let scale = 1.0 / (head_dim as f32).sqrt();
    scan.run(node, scan.states_in(&states), |at @ [head, token, seq], state, output, decays| {
        let [q, k] = [&q, &k].map(|all| all.row([head % all.ne[1], token, seq / (n_seqs / all.ne[3])]).as_f32());
        let v = v.row(at).as_f32();
        let gates = gate.row(at).as_f32();
        let beta = beta.row(at).float(0);
        vectorized! {
            if let [gate] = gates {
                decays.fill(math::exp(*gate));
            } else {
                for (decay, &gate) in decays.iter_mut().zip(gates) {
                    *decay = math::exp(gate);
                }
            }
            for (row, (output, v)) in state.chunks_exact_mut(head_dim).zip(output.iter_mut().zip(v)) {
                for (s, decay) in row.iter_mut().zip(&*decays) {
                    *s *= decay;
                }
                math::add_scaled(row, (v - math::dot(row, k)) * beta, k);
                *output = math::dot(row, q) * scale;
            }
        }
    });
}
