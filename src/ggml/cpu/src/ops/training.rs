//! Losses, the gradients that have operators of their own, and the optimizers' steps.

use super::math;
use super::node::{Cost, Node};
use super::reduce::total_over_rows;

pub fn cross_entropy(node: &Node) {
    let [logits, labels] = node.operands();
    let total = total_over_rows(node, &logits, |at, [spare, spare_labels]| {
        let (logits, labels) = (logits.row(at).floats(spare), labels.row(at).floats(spare_labels));
        let highest = math::highest(logits);
        let normalizer =
            vectorized! { math::sum_of(logits, #[inline(always)] |logit| math::exp(logit - highest)) }.ln();
        logits.iter().zip(labels).map(|(logit, label)| f64::from(label * (normalizer - (logit - highest)))).sum()
    });
    node.fill_rows(Cost::LIGHT, [], |_, out, []| out[0] = (total / logits.rows() as f64) as f32);
}

pub fn cross_entropy_back(node: &Node) {
    let [gradient, logits, labels] = node.operands();
    let factor = gradient.row([0; 3]).float(0) / logits.rows() as f32;
    node.fill_rows(Cost::HEAVY.times(2), [labels.ne[0]], |at, out, [spare]| {
        logits.row(at).read(out);
        let labels = labels.row(at).floats(spare);
        vectorized! {
            math::soft_max(out, f32::NEG_INFINITY);
            math::add_scaled(out, -1.0, labels);
            math::scale(out, factor);
        }
    });
}

pub fn soft_max_back(node: &Node) {
    let ([gradients, weights], scale) = (node.operands(), node.param::<f32>(0));
    node.fill_rows(Cost::HEAVY, [weights.ne[0]], |at, out, [spare]| {
        gradients.row(at).read(out);
        let weights = weights.row(at).floats(spare);
        let mean = math::dot(out, weights);
        out.iter_mut().zip(weights).for_each(|(gradient, weight)| *gradient = scale * (*gradient - mean) * weight);
    });
}

pub fn rms_norm_back(node: &Node) {
    let ([gradients, inputs], epsilon) = (node.operands(), node.param::<f32>(0));
    node.fill_rows(Cost::HEAVY, [inputs.ne[0]], |at, out, [spare]| {
        gradients.row(at).read(out);
        let (input, len) = (inputs.row(at).floats(spare), out.len() as f32);
        let mean_square = math::dot(input, input) / len + epsilon;
        math::add_scaled(out, -math::dot(input, out) / (len * mean_square), input);
        math::scale(out, 1.0 / mean_square.sqrt());
    });
}

/// The sum of the tiles of the result's shape.
pub fn repeat_back(node: &Node) {
    let (tiles, ne) = (node.operand(0), node.result.ne);
    node.fill_rows(Cost::LIGHT.times(tiles.len() / node.result.len()), [tiles.ne[0]], |at, out, [spare]| {
        out.fill(0.0);
        let copies = |dim: usize| (at[dim - 1]..tiles.ne[dim]).step_by(ne[dim]);
        for at in copies(3).flat_map(|i3| copies(2).flat_map(move |i2| copies(1).map(move |i1| [i1, i2, i3]))) {
            tiles.row(at).floats(spare).chunks_exact(ne[0]).for_each(|tile| math::add_scaled(out, 1.0, tile));
        }
    });
}

/// Each row of the table gets the sum of the gradients of the rows that were taken from it.
pub fn get_rows_back(node: &Node) {
    let [gradients, ids] = node.operands();
    let (ids, [len, rows, ..]) = (ids.flat(), node.result.ne);
    let mut takers: Vec<_> = (0..ids.len).map(|taker| (ids.index(taker, rows), taker)).collect();
    takers.sort_unstable();
    node.fill_rows(Cost::LIGHT, [len], |[row, i2, i3], out, [spare]| {
        out.fill(0.0);
        let later = &takers[takers.partition_point(|&(taken, _)| taken < row)..];
        for &(_, taker) in later.iter().take_while(|&&(taken, _)| [taken, 0, 0] == [row, i2, i3]) {
            math::add_scaled(out, 1.0, gradients.row(gradients.coordinates_of(taker)).floats(spare));
        }
    });
}

/// Adam with decoupled weight decay. The moments are updated where they lie, and the result is the weights.
pub fn adamw_step(node: &Node) {
    let [weights, gradients, means, squares, settings] = node.operands();
    let [rate, mean_memory, square_memory, epsilon, decay, mean_correction, square_correction] =
        std::array::from_fn(|index| settings.row([0; 3]).float(index));
    node.fill_rows(Cost::HEAVY, [weights.ne[0]], |at, out, [spare]| {
        weights.row(at).read(out);
        // SAFETY: the moments have the shape of the weights, so this thread has these rows alone.
        let [means, squares] = [means, squares].map(|moment| unsafe { moment.row(at).elements_mut::<f32>() });
        let gradients = gradients.row(at).floats(spare);
        vectorized! {
            let moments = means.iter_mut().zip(squares);
            for ((weight, gradient), (mean, square)) in out.iter_mut().zip(gradients).zip(moments) {
                *mean = *mean * mean_memory + gradient * (1.0 - mean_memory);
                *square = *square * square_memory + gradient * gradient * (1.0 - square_memory);
                let direction = *mean * mean_correction / ((*square * square_correction).sqrt() + epsilon);
                *weight = *weight * (1.0 - rate * decay) - rate * direction;
            }
        }
    });
}

pub fn sgd_step(node: &Node) {
    let [rate, decay] = [0, 1].map(|index| node.operand(2).row([0; 3]).float(index));
    node.map(Cost::LIGHT, node.operands(), &|[weights, gradients], out| {
        out.copy_from_slice(weights);
        math::scale(out, 1.0 - rate * decay);
        math::add_scaled(out, -rate, gradients);
    });
}
