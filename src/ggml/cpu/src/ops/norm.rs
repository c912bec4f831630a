//! Normalizations, the softmax among them.

use ggml_abi::Tensor;

use super::math;
use super::node::{Cost, Node};
use super::view::View;

/// Multiplies each row by what `factor` makes of its sum of squares and its length, and then by a row of `weights`.
fn rescale(node: &Node, rows: View, weights: Option<View>, factor: impl Fn(f32, f32) -> f32 + Sync) {
    node.fill_rows(Cost::LIGHT.times(2), [rows.ne[0]; 2], |at, out, [spare, spare_weights]| {
        let values = rows.row(at).floats(spare);
        let weights = weights.map(|weights| weights.repeated_row(at).floats(spare_weights));
        vectorized! {
            let factor = factor(math::dot(values, values), values.len() as f32);
            match weights {
                None => out.iter_mut().zip(values).for_each(#[inline(always)] |(out, value)| *out = value * factor),
                Some(weights) => {
                    for (out, (value, weight)) in out.iter_mut().zip(values.iter().zip(weights)) {
                        *out = value * factor * weight;
                    }
                }
            }
        }
    });
}

fn by_root_mean_square(epsilon: f32) -> impl Fn(f32, f32) -> f32 {
    move |squares, len| 1.0 / (squares / len + epsilon).sqrt()
}

pub fn rms(node: &Node) {
    rescale(node, node.operand(0), None, by_root_mean_square(node.param(0)));
}

/// A `MUL` node together with `norm`, one of its operands, whose own result is not stored.
///
/// # Safety
/// What [`Node::new`] demands must hold for the operand of `norm` too.
pub unsafe fn weighted_rms(node: &Node, norm: Tensor) {
    // SAFETY: the caller's promise.
    let rows = unsafe { View::new(norm.src(0).expect("a norm has an operand")) };
    let weights = node.operand(usize::from(node.tensor.src(0) == Some(norm)));
    rescale(&node.also_reading(&rows), rows, Some(weights), by_root_mean_square(norm.param(0)));
}

pub fn l2(node: &Node) {
    let epsilon: f32 = node.param(0);
    rescale(node, node.operand(0), None, |squares, _| 1.0 / squares.sqrt().max(epsilon));
}

pub fn layer(node: &Node) {
    let (rows, epsilon) = (node.operand(0), node.param::<f32>(0));
    node.fill_rows(Cost::HEAVY, [rows.ne[0]], |at, out, [spare]| {
        let values = rows.row(at).floats(spare);
        vectorized! {
            let len = values.len() as f32;
            let mean = math::sum_of(values, |value| value) / len;
            let factor = 1.0 / (math::sum_of(values, |value| (value - mean) * (value - mean)) / len + epsilon).sqrt();
            for (out, value) in out.iter_mut().zip(values) {
                *out = (value - mean) * factor;
            }
        }
    });
}

/// Normalizes over whole planes, a group of neighbouring channels at a time.
pub fn group(node: &Node) {
    let (image, groups, epsilon) = (node.operand(0), node.param::<usize>(0), node.param::<f32>(1));
    let [width, height, channels, images] = image.ne;
    let per_group = channels.div_ceil(groups);
    let groups = channels.div_ceil(per_group);
    let mut moments = vec![(0.0, 0.0); groups * images];
    node.workers.for_each_chunk(
        &mut moments,
        1,
        Cost::HEAVY.nanos(width * height * per_group),
        |index, moments, scratch| {
            let first = index % groups * per_group;
            let group = image.part([0, 0, first, index / groups], [width, height, per_group.min(channels - first), 1]);
            let [spare] = scratch.slices([width]);
            let mut mean_of = |term: &dyn Fn(&[f32]) -> f32| {
                let terms = group.coordinates(0..group.rows()).map(|at| f64::from(term(group.row(at).floats(spare))));
                (terms.sum::<f64>() / group.len() as f64) as f32
            };
            let mean = mean_of(&|row| vectorized! { math::sum_of(row, |value| value) });
            let variance = mean_of(&|row| vectorized! { math::sum_of(row, |value| (value - mean) * (value - mean)) });
            moments[0] = (mean, 1.0 / (variance + epsilon).sqrt());
        },
    );
    node.fill_rows(Cost::LIGHT, [], |at @ [_, channel, index], out, []| {
        let (mean, factor) = moments[index * groups + channel / per_group];
        image.row(at).read(out);
        out.iter_mut().for_each(|value| *value = (*value - mean) * factor);
    });
}

/// What a head multiplies the mask by: 1 without ALiBi.
pub fn alibi_slope(max_bias: f32, head: usize, heads: usize) -> f32 {
    if max_bias <= 0.0 {
        return 1.0;
    }
    // Heads past a power of two take every other slope of the next power.
    let regular = 1 << heads.ilog2();
    let steps = if head < regular { head as f32 + 1.0 } else { (head - regular) as f32 + 0.5 };
    (-max_bias * steps / regular as f32).exp2()
}

pub fn soft_max(node: &Node) {
    let (scores, mask, sinks) = (node.operand(0), node.optional(1), node.optional(2));
    let [scale, max_bias] = node.params(0);
    node.fill_rows(Cost::HEAVY.times(2), [scores.ne[0]], |at @ [_, head, _], out, [spare]| {
        scores.row(at).read(out);
        let mask = mask.map(|mask| mask.repeated_row(at).slice(0..out.len()).floats(spare));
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
