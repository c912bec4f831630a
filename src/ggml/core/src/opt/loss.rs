//! The nodes that turn a model's outputs into a loss.

use ggml_abi::ggml_opt_loss_type::{self, *};
use ggml_abi::{Graph, Tensor, ggml_op};

use crate::build::Target::New;
use crate::{Context, graph, tensor};

#[derive(Clone, Copy)]
pub struct Loss {
    pub value: Tensor,
    pub labels: Option<Tensor>,
    /// For a classifier: each example's likeliest class.
    pub predictions: Option<Tensor>,
    /// For a classifier: how many of those are the label's.
    pub n_correct: Option<Tensor>,
}

impl Loss {
    /// The most tensors that `new` makes.
    pub(super) const MAX_TENSORS: usize = 6;

    /// Adds a loss to a graph. A mean is divided by the `period`, so that the batches of one step add up to theirs.
    pub(super) fn new(
        context: Context,
        graph: Graph,
        outputs: Tensor,
        kind: ggml_opt_loss_type,
        period: usize,
    ) -> Self {
        let labels = matches!(kind, CROSS_ENTROPY | MEAN_SQUARED_ERROR).then(|| context.tensor_like(outputs));
        labels.inspect(|&labels| {
            labels.set_name("labels");
            tensor::mark_input(labels);
        });
        let share = |sum, count: usize| context.scale(sum, 1.0 / (period * count) as f32, 0.0, New);
        let mean = |values| share(context.sum(values), outputs.n_elements());
        let result = |tensor: Tensor, name: &str| {
            tensor.set_name(name);
            tensor::mark_output(tensor);
            graph::expand(graph, tensor);
            tensor
        };
        let value = match (kind, labels) {
            (SUM, _) => context.sum(outputs),
            (CROSS_ENTROPY, Some(labels)) => share(context.cross_entropy_loss(outputs, labels), 1),
            (_, Some(labels)) => {
                mean(context.map(ggml_op::SQR, context.binary(ggml_op::SUB, outputs, labels, New), New))
            }
            (_, None) => mean(outputs),
        };
        tensor::mark_loss(result(value, "loss"));
        let classes = if kind == CROSS_ENTROPY { labels } else { None };
        let predictions = classes.map(|_| result(context.argmax(outputs), "pred"));
        let count =
            |(predictions, classes)| result(context.count_equal(predictions, context.argmax(classes)), "ncorrect");
        Self { value, labels, predictions, n_correct: predictions.zip(classes).map(count) }
    }
}
