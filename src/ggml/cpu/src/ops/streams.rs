//! Hyper-connections: a residual of several streams, which each layer reads as a mixture and writes back to.

use super::math;
use super::node::{Cost, Node};

/// The matrix that mixes a token's four streams: a softmax for each source, and then Sinkhorn's iteration towards
/// lines and columns that add up to one.
pub fn mixing_matrix(node: &Node) {
    const STREAMS: usize = 4;
    /// The logits of the weights for reading and writing come first.
    const LOGITS: std::ops::Range<usize> = 2 * STREAMS..(2 + STREAMS) * STREAMS;
    let ([logits, scales, biases], epsilon, rounds) = (node.operands(), node.param::<f32>(0), node.param::<usize>(1));
    let matrices = node.with_result(|result| result.reshaped([STREAMS * STREAMS, result.ne[2], 1, 1]));
    matrices.fill_rows(Cost::SCALAR.times(rounds), [LOGITS.len()], |at, matrix, [spare]| {
        biases.row([0; 3]).slice(LOGITS).read(matrix);
        math::add_scaled(matrix, scales.row([0; 3]).float(2), logits.row(at).slice(LOGITS).floats(spare));
        matrix.chunks_exact_mut(STREAMS).for_each(|line| math::soft_max(line, f32::NEG_INFINITY));
        matrix.iter_mut().for_each(|weight| *weight += epsilon);
        let by_columns_then_lines = [[1, STREAMS], [STREAMS, 1]].into_iter().cycle();
        for [between, within] in by_columns_then_lines.take(2 * rounds - 1) {
            for places in (0..STREAMS).map(|first| (0..STREAMS).map(move |step| first * between + step * within)) {
                let factor = 1.0 / places.clone().fold(epsilon, |total, place| total + matrix[place]);
                places.for_each(|place| matrix[place] *= factor);
            }
        }
    });
}

/// A layer's input: the streams, with a weight for each or a gate for each value.
pub fn read(node: &Node) {
    let ([streams, weights], scale, is_gated) = (node.operands(), node.param::<f32>(0), node.param::<bool>(1));
    let [width, count, ..] = streams.ne;
    node.fill_rows(Cost::HEAVY.times(count), [width; 2], |[token, ..], out, [spare, spare_gates]| {
        out.fill(0.0);
        for stream in 0..count {
            let values = streams.row([stream, token, 0]).floats(spare);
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

/// The new streams: a share of the layer's output, and the old streams, mixed if there is a matrix.
pub fn write(node: &Node) {
    let ([output, streams, shares], matrix) = (node.operands(), node.optional(3));
    let [width, count, ..] = streams.ne;
    node.fill_rows(Cost::LIGHT.times(count), [width], |[target, token, _], out, [spare]| {
        output.row([token, 0, 0]).read(out);
        math::scale(out, shares.row([token, 0, 0]).float(target));
        for source in (0..count).filter(|&source| matrix.is_some() || source == target) {
            let weight = matrix.map_or(1.0, |matrix| matrix.row([source, token, 0]).float(target));
            let values = streams.row([source, token, 0]).floats(spare);
            vectorized! { math::add_scaled(out, weight, values) }
        }
    });
}
