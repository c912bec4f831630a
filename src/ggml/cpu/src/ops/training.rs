//! Losses, the gradients that have operators of their own, and the optimizers' steps.

use ggml_abi::Tensor;
use ggml_ops::{
    CrossEntropyLoss, CrossEntropyLossBack, GetRowsBack, OptStepAdamw, OptStepSgd, RepeatBack, RmsNormBack, SoftMaxBack,
};

use super::math;
use super::node::{Cost, Node};
use super::reductions::total_over_rows;

pub fn cross_entropy_loss(node: &Node, op: &CrossEntropyLoss<Tensor>) {
    let [logits, labels] = node.sources([op.logits, op.labels]);
    let total = total_over_rows(node, &logits, |at, [spare, spare_labels]| {
        let logits = logits.row(at).floats(spare);
        let labels = labels.row(at).floats(spare_labels);
        let highest = math::max(logits);
        let normalizer =
            vectorized! { math::sum_of(logits, #[inline(always)] |logit| math::exp(logit - highest)) }.ln();
        logits.iter().zip(labels).map(|(logit, label)| f64::from(label * (normalizer - (logit - highest)))).sum()
    });
    node.fill_rows(Cost::LIGHT, [], |_, out, []| out[0] = (total / logits.n_rows() as f64) as f32);
}

pub fn cross_entropy_loss_back(node: &Node, op: &CrossEntropyLossBack<Tensor>) {
    let [gradient, logits, labels] = node.sources([op.gradient, op.logits, op.labels]);
    let factor = gradient.row([0; 3]).float(0) / logits.n_rows() as f32;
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

pub fn soft_max_back(node: &Node, op: &SoftMaxBack<Tensor>) {
    let [gradients, weights] = node.sources([op.gradient, op.output]);
    let scale = op.scale;
    node.fill_rows(Cost::HEAVY, [weights.ne[0]], |at, out, [spare]| {
        gradients.row(at).read(out);
        let weights = weights.row(at).floats(spare);
        let mean = math::dot(out, weights);
        for (gradient, weight) in out.iter_mut().zip(weights) {
            *gradient = scale * (*gradient - mean) * weight;
        }
    });
}

pub fn rms_norm_back(node: &Node, op: &RmsNormBack<Tensor>) {
    let [gradients, inputs] = node.sources([op.gradient, op.input]);
    let eps = op.eps;
    node.fill_rows(Cost::HEAVY, [inputs.ne[0]], |at, out, [spare]| {
        gradients.row(at).read(out);
        let input = inputs.row(at).floats(spare);
        let len = out.len() as f32;
        let mean_square = math::dot(input, input) / len + eps;
        math::add_scaled(out, -math::dot(input, out) / (len * mean_square), input);
        math::scale(out, 1.0 / mean_square.sqrt());
    });
}

/// The sum of the tiles of the result's shape.
pub fn repeat_back(node: &Node, op: &RepeatBack<Tensor>) {
    let tiles = node.source(op.gradient);
    let ne = node.result.ne;
    node.fill_rows(
        Cost::LIGHT.times(tiles.n_elements() / node.result.n_elements()),
        [tiles.ne[0]],
        |at, out, [spare]| {
            out.fill(0.0);
            let copies = |dim: usize| (at[dim - 1]..tiles.ne[dim]).step_by(ne[dim]);
            for at in copies(3).flat_map(|i3| copies(2).flat_map(move |i2| copies(1).map(move |i1| [i1, i2, i3]))) {
                for tile in tiles.row(at).floats(spare).chunks_exact(ne[0]) {
                    math::add_scaled(out, 1.0, tile);
                }
            }
        },
    );
}

/// Each row of the table gets the sum of the gradients of the rows that were taken from it.
pub fn get_rows_back(node: &Node, op: &GetRowsBack<Tensor>) {
    let [gradients, ids] = node.sources([op.gradient, op.ids]);
    let ids = ids.flat();
    let [len, rows, ..] = node.result.ne;
    let mut uses: Vec<_> = (0..ids.len).map(|source_row| (ids.index(source_row, rows), source_row)).collect();
    uses.sort_unstable();
    node.fill_rows(Cost::LIGHT, [len], |[row, i2, i3], out, [spare]| {
        out.fill(0.0);
        let later = &uses[uses.partition_point(|&(table_row, _)| table_row < row)..];
        for &(_, source_row) in later.iter().take_while(|&&(table_row, _)| [table_row, 0, 0] == [row, i2, i3]) {
            math::add_scaled(out, 1.0, gradients.row(gradients.row_index(source_row)).floats(spare));
        }
    });
}

/// AdamW. The moments are updated in place, and the result is the weights.
pub fn opt_step_adamw(node: &Node, op: &OptStepAdamw<Tensor>) {
    let [weights, gradients, means, squares, settings] =
        node.sources([op.weights, op.gradient, op.m, op.v, op.settings]);
    let [alpha, beta1, beta2, eps, weight_decay, beta1_correction, beta2_correction] =
        std::array::from_fn(|index| settings.row([0; 3]).float(index));
    node.fill_rows(Cost::HEAVY, [weights.ne[0]], |at, out, [spare]| {
        weights.row(at).read(out);
        // SAFETY: the moments have the shape of the weights, so this thread has these rows alone.
        let [means, squares] = [means, squares].map(|moment| unsafe { moment.row(at).elements_mut::<f32>() });
        let gradients = gradients.row(at).floats(spare);
        vectorized! {
            let moments = means.iter_mut().zip(squares);
            for ((weight, gradient), (mean, square)) in out.iter_mut().zip(gradients).zip(moments) {
                *mean = *mean * beta1 + gradient * (1.0 - beta1);
                *square = *square * beta2 + gradient * gradient * (1.0 - beta2);
                let direction = *mean * beta1_correction / ((*square * beta2_correction).sqrt() + eps);
                *weight = *weight * (1.0 - alpha * weight_decay) - alpha * direction;
            }
        }
    });
}

pub fn opt_step_sgd(node: &Node, op: &OptStepSgd<Tensor>) {
    let [alpha, weight_decay] = [0, 1].map(|index| node.source(op.settings).row([0; 3]).float(index));
    node.map(Cost::LIGHT, node.sources([op.weights, op.gradient]), &|[weights, gradients], out| {
        out.copy_from_slice(weights);
        math::scale(out, 1.0 - alpha * weight_decay);
        math::add_scaled(out, -alpha, gradients);
    });
}
