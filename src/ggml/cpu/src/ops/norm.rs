//! Norms, and the softmax.

use ggml_abi::Tensor;
use ggml_ops::{Binary, GroupNorm, Norm, SoftMax};

use super::math;
use super::node::{Cost, Node};
use crate::view::View;

/// Multiplies each row by `factor(sum of squares, length)`, and then by a row of `weights`.
fn rescale(node: &Node, rows: View, weights: Option<View>, factor: impl Fn(f32, f32) -> f32 + Sync) {
    node.fill_rows(Cost::LIGHT.times(2), [rows.ne[0]; 2], |at, out, [spare, spare_weights]| {
        let values = rows.row(at).floats(spare);
        let weights = weights.map(|weights| weights.broadcast_row(at).floats(spare_weights));
        vectorized! {
            let factor = factor(math::dot(values, values), values.len() as f32);
            match weights {
                None => {
                    for (out, value) in out.iter_mut().zip(values) {
                        *out = value * factor;
                    }
                }
                Some(weights) => {
                    for (out, (value, weight)) in out.iter_mut().zip(values.iter().zip(weights)) {
                        *out = value * factor * weight;
                    }
                }
            }
        }
    });
}

fn rms_factor(eps: f32) -> impl Fn(f32, f32) -> f32 {
    move |squares, len| 1.0 / (squares / len + eps).sqrt()
}

pub fn rms_norm(node: &Node, op: &Norm<Tensor>) {
    rescale(node, node.source(op.a), None, rms_factor(op.eps));
}

/// A `MUL` node fused with `norm`, the `RMS_NORM` among its sources, whose own result is not stored.
///
/// # Safety
/// What [`Node::new`] demands must hold for the source of `norm` too.
pub unsafe fn rms_norm_mul(node: &Node, norm: Tensor) {
    let Norm { a: input, eps } = Norm::decode(norm).expect("a supported node decodes");
    let mul = Binary::decode(node.tensor).expect("a supported node decodes");
    // SAFETY: the caller has promised that the norm's source is in host memory, like the node's own.
    let rows = unsafe { View::new(input) };
    let weights = node.source(if mul.a == norm { mul.b } else { mul.a });
    rescale(&node.also_reading(&rows), rows, Some(weights), rms_factor(eps));
}

pub fn l2_norm(node: &Node, op: &Norm<Tensor>) {
    let eps = op.eps;
    rescale(node, node.source(op.a), None, |squares, _| 1.0 / squares.sqrt().max(eps));
}

pub fn norm(node: &Node, op: &Norm<Tensor>) {
    let rows = node.source(op.a);
    let eps = op.eps;
    node.fill_rows(Cost::HEAVY, [rows.ne[0]], |at, out, [spare]| {
        let values = rows.row(at).floats(spare);
        vectorized! {
            let len = values.len() as f32;
            let mean = math::sum_of(values, |value| value) / len;
            let factor = 1.0 / (math::sum_of(values, |value| (value - mean) * (value - mean)) / len + eps).sqrt();
            for (out, value) in out.iter_mut().zip(values) {
                *out = (value - mean) * factor;
            }
        }
    });
}

#[derive(Clone, Copy)]
struct Moments {
    mean: f32,
    inverse_deviation: f32,
}

/// Normalizes over whole planes, a group of neighbouring channels at a time.
pub fn group_norm(node: &Node, op: &GroupNorm<Tensor>) {
    let image = node.source(op.a);
    let eps = op.eps;
    let [width, height, n_channels, batch] = image.ne;
    let per_group = n_channels.div_ceil(op.n_groups);
    let n_groups = n_channels.div_ceil(per_group);
    let mut moments = vec![Moments { mean: 0.0, inverse_deviation: 0.0 }; n_groups * batch];
    node.workers.for_each_chunk(
        &mut moments,
        1,
        Cost::HEAVY.nanos(width * height * per_group),
        |index, moments, scratch| {
            let first = index % n_groups * per_group;
            let group =
                image.part([0, 0, first, index / n_groups], [width, height, per_group.min(n_channels - first), 1]);
            let [spare] = scratch.slices([width]);
            let mut mean_of = |term: &dyn Fn(&[f32]) -> f32| {
                let terms = group.row_indices(0..group.n_rows()).map(|at| f64::from(term(group.row(at).floats(spare))));
                (terms.sum::<f64>() / group.n_elements() as f64) as f32
            };
            let mean = mean_of(&|row| vectorized! { math::sum_of(row, |value| value) });
            let variance = mean_of(&|row| vectorized! { math::sum_of(row, |value| (value - mean) * (value - mean)) });
            moments[0] = Moments { mean, inverse_deviation: 1.0 / (variance + eps).sqrt() };
        },
    );
    node.fill_rows(Cost::LIGHT, [], |at @ [_, channel, index], out, []| {
        let Moments { mean, inverse_deviation } = moments[index * n_groups + channel / per_group];
        image.row(at).read(out);
        for value in out.iter_mut() {
            *value = (*value - mean) * inverse_deviation;
        }
    });
}

/// What a head multiplies the mask by: 1 without ALiBi.
pub fn alibi_slope(max_bias: f32, head: usize, n_head: usize) -> f32 {
    if max_bias <= 0.0 {
        return 1.0;
    }
    // Heads past a power of two take every other slope of the next power.
    let regular = 1 << n_head.ilog2();
    let steps = if head < regular { head as f32 + 1.0 } else { (head - regular) as f32 + 0.5 };
    (-max_bias * steps / regular as f32).exp2()
}

pub fn soft_max(node: &Node, op: &SoftMax<Tensor>) {
    let scores = node.source(op.scores);
    let mask = node.optional_source(op.mask);
    let sinks = node.optional_source(op.sinks);
    let SoftMax { scale, max_bias, .. } = *op;
    node.fill_rows(Cost::HEAVY.times(2), [scores.ne[0]], |at @ [_, head, _], out, [spare]| {
        scores.row(at).read(out);
        let mask = mask.map(|mask| mask.broadcast_row(at).slice(0..out.len()).floats(spare));
        let sink = sinks.map_or(f32::NEG_INFINITY, |sinks| sinks.row([0; 3]).float(head));
        let slope = alibi_slope(max_bias, head, scores.ne[2]);
        vectorized! {
            math::scale(out, scale);
            if let Some(mask) = mask {
                // A masked score may be NaN, which adding would keep.
                for (score, &bias) in out.iter_mut().zip(mask) {
                    *score = if bias == f32::NEG_INFINITY { bias } else { *score + slope * bias };
                }
            }
            math::soft_max(out, sink);
        }
    });
}
