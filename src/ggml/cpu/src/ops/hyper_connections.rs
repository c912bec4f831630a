//! DeepSeek 4's hyper-connections: several residual streams, which each layer reads as a mixture and writes back to.

use ggml_abi::Tensor;
use ggml_ops::{Dsv4HcComb, Dsv4HcPost, Dsv4HcPre};

use super::math;
use super::node::{Cost, Node};

/// The matrix that mixes a token's four residual streams: a softmax for each source, and then Sinkhorn's iteration
/// towards rows and columns that add up to one.
pub fn dsv4_hc_comb(node: &Node, op: &Dsv4HcComb<Tensor>) {
    const N_HC: usize = 4;
    /// The logits of the weights for reading and writing come first.
    const LOGITS: std::ops::Range<usize> = 2 * N_HC..(2 + N_HC) * N_HC;
    let [logits, scales, biases] = node.sources([op.mixes, op.scale, op.base]);
    let Dsv4HcComb { eps, n_iter, .. } = *op;
    let matrices = node.with_result(|result| result.reshaped([N_HC * N_HC, result.ne[2], 1, 1]));
    matrices.fill_rows(Cost::SCALAR.times(n_iter), [LOGITS.len()], |at, matrix, [spare]| {
        biases.row([0; 3]).slice(LOGITS).read(matrix);
        math::add_scaled(matrix, scales.row([0; 3]).float(2), logits.row(at).slice(LOGITS).floats(spare));
        for row in matrix.chunks_exact_mut(N_HC) {
            math::soft_max(row, f32::NEG_INFINITY);
        }
        for weight in matrix.iter_mut() {
            *weight += eps;
        }
        let columns_then_rows = [[1, N_HC], [N_HC, 1]].into_iter().cycle();
        for [between, within] in columns_then_rows.take(2 * n_iter - 1) {
            for indices in (0..N_HC).map(|first| (0..N_HC).map(move |step| first * between + step * within)) {
                let factor = 1.0 / indices.clone().fold(eps, |total, index| total + matrix[index]);
                for index in indices {
                    matrix[index] *= factor;
                }
            }
        }
    });
}

/// A layer's input: the residual streams, with a weight for each or a gate for each value.
pub fn dsv4_hc_pre(node: &Node, op: &Dsv4HcPre<Tensor>) {
    let [residual, weights] = node.sources([op.residual, op.weights]);
    let scale = op.scale;
    let is_gated = op.gated;
    let [n_embd, n_hc, ..] = residual.ne;
    node.fill_rows(Cost::HEAVY.times(n_hc), [n_embd; 2], |[token, ..], out, [spare, spare_gates]| {
        out.fill(0.0);
        for stream in 0..n_hc {
            let values = residual.row([stream, token, 0]).floats(spare);
            if is_gated {
                let gates = weights.row([stream, token, 0]).floats(spare_gates);
                vectorized! {
                    for (out, (&value, &gate)) in out.iter_mut().zip(values.iter().zip(gates)) {
                        *out += math::gated(value, gate);
                    }
                }
            } else {
                let weight = weights.row([token, 0, 0]).float(stream);
                vectorized! { math::add_scaled(out, weight, values) }
            }
        }
        math::scale(out, scale);
    });
}

/// The new residual streams: the layer's weighted output, plus the old ones, mixed by `comb` if there is one.
pub fn dsv4_hc_post(node: &Node, op: &Dsv4HcPost<Tensor>) {
    let [output, residual, weights] = node.sources([op.output, op.residual, op.weights]);
    let comb = node.optional_source(op.comb);
    let [n_embd, n_hc, ..] = residual.ne;
    node.fill_rows(Cost::LIGHT.times(n_hc), [n_embd], |[target, token, _], out, [spare]| {
        output.row([token, 0, 0]).read(out);
        math::scale(out, weights.row([token, 0, 0]).float(target));
        for source in (0..n_hc).filter(|&source| comb.is_some() || source == target) {
            let weight = comb.map_or(1.0, |comb| comb.row([source, token, 0]).float(target));
            let values = residual.row([source, token, 0]).floats(spare);
            vectorized! { math::add_scaled(out, weight, values) }
        }
    });
}
