//! A mixture of experts: a router chooses a few feed-forward blocks for each entry, and weighs their results.

use anyhow::{Result, ensure};
use ggml_client::{Tensor, Unary};

use super::{Bias, Block, FeedForward, FeedForwardSpec, Gate, Linear};
use crate::{Pass, Scope, Weight};

/// The least normal F16, below which a sum of weights is not divided by.
const LEAST_SUM: f32 = 1.0 / 16384.0;

/// How the router's scores become weights.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Gating {
    Softmax,
    Sigmoid,
    /// A soft-max over the chosen experts alone.
    SoftmaxOfChosen,
}

#[derive(Clone, Copy)]
pub struct ExpertsSpec {
    pub count: usize,
    pub used: usize,
    /// One expert.
    pub expert: FeedForwardSpec,
    pub gating: Gating,
    /// Whether the chosen weights are made to sum to 1, before `scale` applies.
    pub normalize: bool,
    pub scale: f32,
    /// The hidden units of an expert that every entry goes through, or 0.
    pub shared_hidden: usize,
}

impl ExpertsSpec {
    pub fn of(layer: &Scope<'_>) -> Self {
        let (count, used) = (layer.dims.experts, layer.of(&layer.dims.experts_used));
        let gated = layer.offers("ffn_gate_exps.weight");
        let gate = if gated { Gate::Separate } else { Gate::None };
        let expert = FeedForwardSpec { gate, suffix: "_exps", ..FeedForwardSpec::of(layer) };
        Self { count, used, expert, gating: Gating::Softmax, normalize: true, scale: 1.0, shared_hidden: 0 }
    }

    pub fn load(self, layer: &Scope<'_>) -> Result<Experts> {
        let Self { count, used, expert, shared_hidden, .. } = self;
        ensure!((1..=count).contains(&used), "the model uses {used} of {count} experts");
        let gate = if layer.offers("ffn_gate_shexp.weight") { Gate::Separate } else { expert.gate };
        let shared = FeedForwardSpec { hidden: shared_hidden, gate, suffix: "_shexp", ..expert };
        Ok(Experts {
            spec: self,
            router: Linear::load(layer, "ffn_gate_inp", [expert.width, count], Bias::Unusual)?,
            preference: Bias::Unusual.load(layer, "exp_probs_b", [count])?,
            experts: expert.load_stacked(layer, count)?,
            shared: (shared_hidden > 0).then(|| shared.load(layer)).transpose()?,
        })
    }
}

pub struct Experts {
    pub spec: ExpertsSpec,
    pub router: Linear,
    /// Added to the scores for choosing, and not for weighing.
    pub preference: Option<Weight>,
    pub experts: FeedForward,
    pub shared: Option<FeedForward>,
}

impl Experts {
    /// The chosen experts, `[used, entries]`, and their weights, `[1, used, entries]`.
    /// GPU back ends recognise this sequence of nodes, and run it as one kernel.
    pub fn route<'g>(&self, pass: &Pass<'g>, x: Tensor<'g>) -> (Tensor<'g>, Tensor<'g>) {
        let (ExpertsSpec { count, used, gating, normalize, scale, .. }, n) = (self.spec, x.dim(1));
        let logits = pass.name(self.router.forward(pass, x), "ffn_moe_logits");
        let scores = match gating {
            Gating::Softmax => pass.name(logits.softmax(), "ffn_moe_probs"),
            Gating::Sigmoid => pass.name(logits.unary(Unary::SIGMOID), "ffn_moe_probs"),
            Gating::SoftmaxOfChosen => logits,
        };
        let preferred = self.preference.map_or(scores, |preference| scores + pass.weight(preference));
        let ids = pass.name(preferred.sorted_top_k(used), "ffn_moe_topk");
        let mut weights = pass.name(scores.reshape([1, count, n]).rows(ids), "ffn_moe_weights").reshape([used, n]);
        if gating == Gating::SoftmaxOfChosen {
            weights = weights.softmax();
        }
        if normalize {
            weights = pass.name(weights / weights.sum_rows().clamp(LEAST_SUM, f32::INFINITY), "ffn_moe_weights_norm");
        }
        (ids, (weights.reshape([1, used, n]) * scale).emit())
    }

    /// The weighted sum of what the experts in `ids` make of `x`.
    pub fn mix<'g>(&self, pass: &Pass<'g>, x: Tensor<'g>, ids: Tensor<'g>, weights: Tensor<'g>) -> Tensor<'g> {
        let results = self.experts.apply(pass, x.reshape([x.dim(0), 1, x.dim(1)]), Some(ids));
        let weighted = pass.name(results * weights, "ffn_moe_weighted");
        let ([width, used, n, _], [_, expert, entry, all]) = (weighted.shape(), weighted.strides());
        // All the views come first, which leaves the additions adjacent.
        let parts: Vec<_> =
            (0..used).map(|at| weighted.view([width, n, 1, 1], [entry, all, all], at * expert).emit()).collect();
        pass.name(parts[1..].iter().fold(parts[0], |sum, &part| sum + part).contiguous(), "ffn_moe_out")
    }
}

impl Block for Experts {
    fn forward<'g>(&self, pass: &Pass<'g>, x: Tensor<'g>) -> Tensor<'g> {
        let (ids, weights) = self.route(pass, x);
        let mixed = self.mix(pass, x, ids, weights);
        let Some(shared) = &self.shared else { return mixed };
        pass.name(mixed.emit() + pass.name(shared.forward(pass, x), "ffn_shexp"), "ffn_out")
    }
}
