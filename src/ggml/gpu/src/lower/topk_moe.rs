//! MoE routing as one launch: from the router's logits to the top k experts and their weights.

use ggml_abi::{Tensor, ggml_sort_order, ggml_type, ggml_unary_op};
use ggml_ops::{Add, Clamp, Op, Scale, SoftMax};

use super::fusion::{is_reshape_of, origin};
use super::{Lowering, require};
use crate::Call;

pub struct TopkMoe {
    /// How many nodes it stands for. The last gives the weights.
    pub n_nodes: usize,
    /// The node that gives the experts' ids, in order.
    pub argsort: Tensor,
    logits: Tensor,
    /// What makes scores of the logits.
    gating: Gating,
    /// It counts for the selection, and not for the weights.
    selection_bias: Option<Tensor>,
    n_expert_used: usize,
    /// Whether the weights are a softmax of the selected scores.
    has_late_softmax: bool,
    /// Whether the weights are divided by their sum.
    is_normalized: bool,
    /// The limits of that sum.
    clamp: Option<Clamp<Tensor>>,
    scale: Option<Scale<Tensor>>,
}

#[derive(PartialEq)]
enum Gating {
    None,
    Softmax,
    Sigmoid,
}

/// Matches consecutive nodes against a pattern.
struct Cursor<'a> {
    nodes: &'a [Tensor],
    n_taken: usize,
}

impl Cursor<'_> {
    /// The next node, if its operator fits.
    fn take(&mut self, fits: impl FnOnce(Op<Tensor>) -> bool) -> Option<Tensor> {
        let node = *self.nodes.get(self.n_taken)?;
        require(fits(Op::decode(node).ok()?))?;
        self.n_taken += 1;
        Some(node)
    }
}

fn is_plain(op: SoftMax<Tensor>) -> bool {
    op.mask.is_none() && op.sinks.is_none() && op.scale == 1.0
}

impl TopkMoe {
    /// The routing that starts at the first node: scores, perhaps plus a bias, are sorted, and the top ones are
    /// gathered and perhaps normalized and scaled.
    pub fn find(nodes: &[Tensor]) -> Option<Self> {
        let (gating, logits) = match Op::decode(nodes[0]).ok()? {
            Op::SoftMax(op) if is_plain(op) => (Gating::Softmax, op.scores),
            Op::Unary(op) if op.function == ggml_unary_op::SIGMOID => (Gating::Sigmoid, op.a),
            Op::Add(op) => (Gating::None, op.a),
            Op::Argsort(op) => (Gating::None, op.a),
            _ => return None,
        };
        require(logits.is_matrix())?;
        let has_gating = gating != Gating::None;
        let mut cursor = Cursor { nodes, n_taken: has_gating.into() };
        let scores = if has_gating { nodes[0] } else { logits };
        let [n_expert, n_tokens, ..] = scores.ne();

        let is_bias = |tensor: Tensor| tensor.ne() == [n_expert, 1, 1, 1] && origin(tensor) != scores;
        let biased = cursor.take(|op| matches!(op, Op::Add(op) if op.a == scores && is_bias(op.b)));
        let sorted = biased.unwrap_or(scores);
        let argsort =
            cursor.take(|op| matches!(op, Op::Argsort(op) if op.a == sorted && op.order == ggml_sort_order::DESC))?;
        let are_scores = |table: Tensor| {
            table.ne() == [1, n_expert, n_tokens, 1] && scores.is_contiguous() && is_reshape_of(table, origin(scores))
        };
        let are_top_k = |ids: Tensor| {
            origin(ids) == argsort
                && ids.view_offs() == 0
                && ids.nb()[..2] == argsort.nb()[..2]
                && ids.ne()[0] <= n_expert
        };
        let gathered = cursor.take(|op| matches!(op, Op::GetRows(op) if are_scores(op.table) && are_top_k(op.ids)))?;

        let n_expert_used = gathered.ne()[1];
        let is_by_token = |rows: Tensor, weights| is_reshape_of(rows, weights) && rows.ne()[0] == n_expert_used;
        let late_softmax =
            cursor.take(|op| matches!(op, Op::SoftMax(op) if is_plain(op) && is_by_token(op.scores, gathered)));
        let mut weights = late_softmax.unwrap_or(gathered);
        let sums = cursor.take(|op| matches!(op, Op::SumRows(op) if is_by_token(op.a, weights)));
        let mut clamp = None;
        if let Some(sums) = sums {
            clamp = cursor.take(|op| matches!(op, Op::Clamp(op) if op.a == sums));
            let divisor = clamp.unwrap_or(sums);
            weights = cursor.take(|op| matches!(op, Op::Div(op) if is_by_token(op.a, weights) && op.b == divisor))?;
        }
        let scale = cursor.take(|op| matches!(op, Op::Scale(op) if is_reshape_of(op.a, weights)));
        Some(Self {
            n_nodes: cursor.n_taken,
            argsort,
            logits,
            gating,
            selection_bias: biased.map(Add::decode).transpose().ok()?.map(|op| op.b),
            n_expert_used,
            has_late_softmax: late_softmax.is_some(),
            is_normalized: sums.is_some(),
            clamp: clamp.map(Clamp::decode).transpose().ok()?,
            scale: scale.map(Scale::decode).transpose().ok()?,
        })
    }
}

impl Lowering<'_> {
    pub(super) fn topk_moe(&mut self, routing: &TopkMoe, weights: Tensor) -> Option<()> {
        let logits = self.view(routing.logits)?;
        let weights = self.view(weights)?;
        let [n_expert, n_tokens, ..] = logits.ne;
        let mut call = Call::new("topk_moe.c")
            .reads("LOGITS", logits)
            .may_read("SELECTION_BIAS", self.optional_view(routing.selection_bias)?, ggml_type::F32)
            .writes("IDS", self.view(routing.argsort)?)
            .writes("WEIGHTS", weights.reshaped([routing.n_expert_used, n_tokens, 1, 1]))
            .flag_if(routing.gating == Gating::Softmax, "BY_SOFTMAX")
            .flag_if(routing.gating == Gating::Sigmoid, "BY_SIGMOID")
            .flag_if(routing.has_late_softmax, "SOFTMAX_OF_CHOSEN")
            .float("scale", routing.scale.map_or(1.0, |op| op.scale))
            .float("bias", routing.scale.map_or(0.0, |op| op.bias));
        if routing.is_normalized {
            call = call
                .flag("NORMALIZES")
                .float("min_sum", routing.clamp.map_or(f32::MIN, |op| op.min))
                .float("max_sum", routing.clamp.map_or(f32::MAX, |op| op.max));
        }
        let threads = n_expert.next_power_of_two().max(self.limits.subgroup);
        self.push(call.groups(n_tokens, threads).only_if(threads <= self.limits.threads && weights.is_contiguous()))
    }
}
