//! Operators that carry a recurrent state from token to token: Mamba, RWKV, gated linear attention and the delta net.
//!
//! All have one result: each head's outputs, token by token and sequence by sequence, and then the states. With several
//! snapshots the newest comes first, and room for a snapshot that no token gives is left as it was.

mod in_place;
mod scan;
#[cfg(test)]
mod tests;

use ggml_abi::Tensor;
use ggml_ops::{GatedDeltaNet, GatedLinearAttn, Op, RwkvWkv6, RwkvWkv7, SsmScan};
use ggml_simd::{Decay, DeltaNetTokens, SCAN_ROWS, SsmTokens, Strided};
pub use in_place::InPlaceScan;
use scan::{Run, Scan, Shape};

use super::math;
use super::node::Node;
use crate::isa::kernels;
use crate::view::{RowIndex, View};

pub fn compute(node: &Node, op: &Op<Tensor>) {
    advance(Scan::new(node, op), op);
}

fn advance(scan: Scan, op: &Op<Tensor>) {
    match op {
        Op::SsmScan(op) => ssm_scan(scan, op),
        Op::RwkvWkv6(op) => rwkv_wkv6(&scan, op),
        Op::RwkvWkv7(op) => rwkv_wkv7(&scan, op),
        Op::GatedLinearAttn(op) => gated_linear_attn(&scan, op),
        Op::GatedDeltaNet(op) => gated_delta_net(&scan, op),
        _ => unreachable!("a scan exists only for these"),
    }
}

/// The rows of an operand of `[_, n_head, n_tokens, n_seqs]` for one head, from a token on.
fn tokens_from<'a>(operand: &View<'a>, at: RowIndex) -> Strided<'a> {
    Strided { bytes: operand.bytes_from(at), stride: operand.nb[2] }
}

fn rows_of(values: &[f32], len: usize) -> Strided<'_> {
    Strided { bytes: bytemuck::cast_slice(values), stride: 4 * len }
}

/// Mamba's selective scan. `A` has one value for each head (Mamba 2), or one for each of `d_state` (Mamba 1).
fn ssm_scan(mut scan: Scan, op: &SsmScan<Tensor>) {
    let [x, dt, a, b, c] = scan.node.sources([op.x, op.dt, op.a, op.b, op.c]);
    let Shape { head_dim, n_head, d_state, .. } = scan.shape;
    let heads_per_group = n_head / b.ne[1];
    let has_shared_decay = a.ne[0] == 1;
    // A head of Mamba 1 is a single row.
    let merged = if has_shared_decay { 1 } else { SCAN_ROWS };
    let fits_kernel = if has_shared_decay { head_dim.is_multiple_of(SCAN_ROWS) } else { head_dim == 1 };
    if !(fits_kernel && heads_per_group.is_multiple_of(merged) && d_state > 0 && d_state.is_multiple_of(SCAN_ROWS)) {
        return plain_ssm_scan(&scan, op);
    }
    scan.merge_heads(merged);
    let n_rows = scan.shape.head_dim;
    scan.run(n_rows + 1, |&Run { head, seq, ref tokens }, state, outputs, spare| {
        let head = head * merged;
        let a = &a.flat().as_f32()[head * a.ne[0]..];
        let (step_sizes, decays) = spare.split_at_mut(tokens.len() * n_rows);
        let dt = tokens.clone().map(|token| &dt.row([token, seq, 0]).as_f32()[head..]);
        vectorized! {
            if has_shared_decay {
                for (decay, dt) in decays.iter_mut().zip(dt) {
                    *decay = dt[0];
                }
                softplus(decays);
                for (step_sizes, &step_size) in step_sizes.chunks_exact_mut(n_rows).zip(&*decays) {
                    step_sizes.fill(step_size);
                }
                for decay in decays.iter_mut() {
                    *decay = math::exp(*decay * a[0]);
                }
            } else {
                for (step_sizes, dt) in step_sizes.chunks_exact_mut(SCAN_ROWS).zip(dt) {
                    step_sizes.copy_from_slice(&dt[..SCAN_ROWS]);
                }
                softplus(step_sizes);
            }
        }
        let [b, c] = [&b, &c].map(|all| tokens_from(all, [head / heads_per_group, tokens.start, seq]));
        let tokens = SsmTokens {
            d_state,
            dt: rows_of(step_sizes, n_rows),
            x: tokens_from(&x, [head, tokens.start, seq]),
            b,
            c,
            decay: if has_shared_decay { Decay::Shared(decays) } else { Decay::PerValue(a) },
        };
        (kernels().ssm_scan)(state, &tokens, outputs);
    });
}

#[inline(always)]
fn softplus(values: &mut [f32]) {
    for value in values {
        *value = math::softplus(*value);
    }
}

/// For the shapes that the kernel does not take.
fn plain_ssm_scan(scan: &Scan, op: &SsmScan<Tensor>) {
    let [x, dt, a, b, c] = scan.node.sources([op.x, op.dt, op.a, op.b, op.c]);
    let Shape { n_head, d_state, .. } = scan.shape;
    let heads_per_group = n_head / b.ne[1];
    scan.run_by_token(|at @ [head, token, seq], state, output, decays| {
        let [b, c] = [&b, &c].map(|all| all.row([head / heads_per_group, token, seq]).as_f32());
        let dt = math::softplus(dt.row([token, seq, 0]).float(head));
        let x = x.row(at).as_f32();
        vectorized! {
            fill_decays(decays, a.row([head, 0, 0]).as_f32(), dt);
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

/// `exp(factor * rate)`, with one rate for all decays or one for each.
#[inline(always)]
fn fill_decays(decays: &mut [f32], rates: &[f32], factor: f32) {
    if let [rate] = rates {
        decays.fill(math::exp(factor * rate));
    } else {
        for (decay, rate) in decays.iter_mut().zip(rates) {
            *decay = math::exp(factor * rate);
        }
    }
}

/// RWKV 6. The output is read before the state takes the token in, and `time_first` weights the token itself.
fn rwkv_wkv6(scan: &Scan, op: &RwkvWkv6<Tensor>) {
    let shape = scan.shape;
    let inputs = scan.node.sources([op.k, op.v, op.r, op.time_decay]);
    let time_first = scan.node.source(op.time_first).flat().as_f32();
    scan.run_by_token(|at @ [head, ..], state, output, _| {
        let [k, v, r, time_decay] = shape.head_rows(&inputs, at);
        output.fill(0.0);
        vectorized! {
            for (i, row) in state.chunks_exact_mut(shape.d_state).enumerate() {
                let k = k[i];
                let r = r[i];
                let decay = time_decay[i];
                let first = time_first[head * shape.head_dim + i];
                for (s, (output, v)) in row.iter_mut().zip(output.iter_mut().zip(v)) {
                    *output += (k * v * first + *s) * r;
                    *s = *s * decay + k * v;
                }
            }
        }
    });
}

fn gated_linear_attn(scan: &Scan, op: &GatedLinearAttn<Tensor>) {
    let shape = scan.shape;
    let inputs = scan.node.sources([op.k, op.v, op.q, op.gate]);
    let scale = op.scale;
    scan.run_by_token(|at, state, output, _| {
        let [k, v, q, gate] = shape.head_rows(&inputs, at);
        output.fill(0.0);
        vectorized! {
            for (i, row) in state.chunks_exact_mut(shape.d_state).enumerate() {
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
fn rwkv_wkv7(scan: &Scan, op: &RwkvWkv7<Tensor>) {
    let shape = scan.shape;
    let inputs = scan.node.sources([op.r, op.w, op.k, op.v, op.a, op.b]);
    scan.run_by_token(|at, state, output, _| {
        let [r, w, k, v, a, b] = shape.head_rows(&inputs, at);
        vectorized! {
            for (row, (output, v)) in state.chunks_exact_mut(shape.d_state).zip(output.iter_mut().zip(v)) {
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
fn gated_delta_net(scan: &Scan, op: &GatedDeltaNet<Tensor>) {
    let [q, k, v, gate, beta] = scan.node.sources([op.q, op.k, op.v, op.gate, op.beta]);
    let Shape { head_dim, n_seqs, .. } = scan.shape;
    let scale = 1.0 / (head_dim as f32).sqrt();
    let tiled = |all: &View, [head, token, seq]: RowIndex| [head % all.ne[1], token, seq / (n_seqs / all.ne[3])];
    if head_dim.is_multiple_of(SCAN_ROWS) {
        return scan.run(head_dim, |&Run { head, seq, ref tokens }, state, outputs, decays| {
            vectorized! {
                for (token, decays) in tokens.clone().zip(decays.chunks_exact_mut(head_dim)) {
                    fill_decays(decays, gate.row([head, token, seq]).as_f32(), 1.0);
                }
            }
            let at = [head, tokens.start, seq];
            let [q, k] = [&q, &k].map(|all| tokens_from(all, tiled(all, at)));
            let [v, beta] = [&v, &beta].map(|all| tokens_from(all, at));
            let tokens = DeltaNetTokens { d_state: head_dim, q, k, v, beta, decay: rows_of(decays, head_dim), scale };
            (kernels().gated_delta_net)(state, &tokens, outputs);
        });
    }
    scan.run_by_token(|at, state, output, decays| {
        let [q, k] = [&q, &k].map(|all| all.row(tiled(all, at)).as_f32());
        let v = v.row(at).as_f32();
        let beta = beta.row(at).float(0);
        vectorized! {
            fill_decays(decays, gate.row(at).as_f32(), 1.0);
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
