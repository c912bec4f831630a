//! The MoE router, which chooses a few experts for each token and weights them.

use anyhow::{Result, bail, ensure};
use ggml_client::{Tensor, Unary};

use super::{Bias, Block, Linear};
use crate::{GraphBuilder, Scope, Weight};

/// The smallest normal f16. A sum of weights is clamped to it before dividing.
const MIN_WEIGHT_SUM: f32 = 1.0 / 16384.0;

/// How the router's logits become scores.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Gating {
    Softmax,
    Sigmoid,
    /// A softmax over the chosen experts alone.
    SoftmaxTopK,
    SqrtSoftplus,
}

#[derive(Clone, Copy)]
pub struct RouterSpec {
    pub n_expert: usize,
    pub n_expert_used: usize,
    pub gating: Gating,
    /// Whether the chosen weights are made to sum to 1, before `scale` applies.
    pub normalize: bool,
    pub scale: f32,
    /// Whether experts are chosen by their logits, and not by their scores.
    pub by_logits: bool,
    pub bias: Bias,
    /// Whether each expert has a bias that counts for choosing, and not for weighting.
    pub selection_bias: Bias,
}

impl RouterSpec {
    /// Mixtral's: a softmax, with weights that sum to 1.
    pub fn of(layer: &Scope<'_>) -> Self {
        let n_expert = layer.hparams.n_expert;
        let n_expert_used = layer.of(&layer.hparams.n_expert_used);

        Self {
            n_expert,
            n_expert_used,
            gating: Gating::Softmax,
            normalize: true,
            scale: 1.0,
            by_logits: false,
            bias: Bias::Unusual,
            selection_bias: Bias::Unusual,
        }
    }

    /// With the gating that the file names, if it does.
    pub fn gated_by_file(self, layer: &Scope<'_>) -> Result<Self> {
        let gating = match layer.keys.or::<usize>("expert_gating_func", 0)? {
            0 => self.gating,
            1 => Gating::Softmax,
            2 => Gating::Sigmoid,
            3 => Gating::SoftmaxTopK,
            4 => Gating::SqrtSoftplus,
            other => bail!("the gating function {other} is unknown"),
        };
        Ok(Self { gating, ..self })
    }

    /// DeepSeek's: all as the file says.
    pub fn from_file(layer: &Scope<'_>, gating: Gating) -> Result<Self> {
        let normalize = layer.keys.or("expert_weights_norm", false)?;
        let scale = layer.keys.factor("expert_weights_scale")?;
        Self { gating, normalize, scale, selection_bias: Bias::Optional, ..Self::of(layer) }.gated_by_file(layer)
    }

    pub fn load(self, layer: &Scope<'_>) -> Result<Router> {
        let matrix = Linear::load(layer, "ffn_gate_inp", [layer.hparams.n_embd, self.n_expert], self.bias)?;
        let bare = layer.if_present("exp_probs_b", [self.n_expert])?;
        let selection_bias =
            if bare.is_some() { bare } else { self.selection_bias.load(layer, "exp_probs_b", [self.n_expert])? };
        let groups = ExpertGroups {
            n_groups: layer.keys.or("expert_group_count", 0)?,
            n_used: layer.keys.or("expert_group_used_count", 0)?,
        };
        Router::new(self, matrix.boxed(), selection_bias, groups)
    }
}

pub struct Router {
    pub spec: RouterSpec,
    /// From the input to a logit for each expert.
    pub logits: Box<dyn Block>,
    pub selection_bias: Option<Weight>,
    groups: ExpertGroups,
}

/// Group-limited routing: a token draws on `n_used` of the `n_groups` groups of experts. There is no limit below 2.
#[derive(Clone, Copy, Default)]
pub struct ExpertGroups {
    n_groups: usize,
    n_used: usize,
}

/// The chosen experts, `[n_expert_used, n_tokens]`, and their weights, `[1, n_expert_used, n_tokens]`.
#[derive(Clone, Copy)]
pub struct Route<'g> {
    pub ids: Tensor<'g>,
    pub weights: Tensor<'g>,
}

impl Router {
    pub fn new(
        spec: RouterSpec,
        logits: Box<dyn Block>,
        selection_bias: Option<Weight>,
        groups: ExpertGroups,
    ) -> Result<Self> {
        let RouterSpec { n_expert, n_expert_used, .. } = spec;
        ensure!((1..=n_expert).contains(&n_expert_used), "the model uses {n_expert_used} of {n_expert} experts");
        Ok(Self { spec, logits, selection_bias, groups })
    }

    /// Rules out the experts of all but the groups whose two best have the highest sums.
    fn within_best_groups<'g>(&self, selection_scores: Tensor<'g>) -> Tensor<'g> {
        let ExpertGroups { n_groups, n_used } = self.groups;
        let [n_expert, n_tokens, ..] = selection_scores.shape();
        if n_groups < 2 || n_tokens == 0 {
            return selection_scores;
        }
        let grouped = selection_scores.reshape([n_expert / n_groups, n_groups, n_tokens]);
        let best_two = grouped.reshape([1, n_expert / n_groups, n_groups, n_tokens]).get_rows(grouped.argsort_top_k(2));
        let chosen =
            best_two.reshape([2, n_groups, n_tokens]).sum_rows().reshape([n_groups, n_tokens]).argsort_top_k(n_used);
        grouped.fill(f32::NEG_INFINITY).set_rows(grouped.get_rows(chosen), chosen).reshape([n_expert, n_tokens])
    }

    pub fn route<'g>(&self, builder: &GraphBuilder<'g>, x: Tensor<'g>) -> Route<'g> {
        self.route_logits(builder, self.logits.forward(builder, x), |ids| ids)
    }

    /// `relabel` may change which experts the chosen ones stand for.
    pub fn route_logits<'g>(
        &self,
        builder: &GraphBuilder<'g>,
        logits: Tensor<'g>,
        relabel: impl Fn(Tensor<'g>) -> Tensor<'g>,
    ) -> Route<'g> {
        self.route_with_bias(builder, logits, self.selection_bias, relabel)
    }

    /// GPU backends recognise this sequence of nodes, and run it as one kernel.
    pub fn route_with_bias<'g>(
        &self,
        builder: &GraphBuilder<'g>,
        logits: Tensor<'g>,
        selection_bias: Option<Weight>,
        relabel: impl Fn(Tensor<'g>) -> Tensor<'g>,
    ) -> Route<'g> {
        let RouterSpec { n_expert, n_expert_used, gating, normalize, scale, by_logits, .. } = self.spec;
        let n_tokens = logits.dim(1);
        let logits = builder.name(logits, "ffn_moe_logits");
        let scores = match gating {
            Gating::Softmax => builder.name(logits.soft_max(), "ffn_moe_probs"),
            Gating::Sigmoid => builder.name(logits.unary(Unary::SIGMOID), "ffn_moe_probs"),
            Gating::SqrtSoftplus => builder.name(logits.unary(Unary::SOFTPLUS).sqrt(), "ffn_moe_probs"),
            Gating::SoftmaxTopK => logits,
        };
        let selection_scores = if by_logits { logits } else { scores };
        let selection_scores = self.within_best_groups(
            selection_bias.map_or(selection_scores, |selection_bias| selection_scores + builder.weight(selection_bias)),
        );
        let ids = relabel(builder.name(selection_scores.argsort_top_k(n_expert_used), "ffn_moe_topk"));
        let mut weights = builder.name(scores.reshape([1, n_expert, n_tokens]).get_rows(ids), "ffn_moe_weights");
        if gating == Gating::SoftmaxTopK {
            weights = weights.reshape([n_expert_used, n_tokens]).soft_max();
        }
        if normalize {
            weights = weights.reshape([n_expert_used, n_tokens]);
            weights =
                builder.name(weights / weights.sum_rows().clamp(MIN_WEIGHT_SUM, f32::INFINITY), "ffn_moe_weights_norm");
        }
        Route { ids, weights: (weights.reshape([1, n_expert_used, n_tokens]) * scale).emit() }
    }
}

impl<'g> Route<'g> {
    /// From `[n_embd, n_expert_used, n_tokens]` to the sum over the experts.
    pub fn sum(results: Tensor<'g>) -> Tensor<'g> {
        let [width, n_expert_used, n_tokens, _] = results.shape();
        let [_, expert, token_stride, all] = results.strides();
        // All the views come first, which leaves the additions adjacent.
        let parts: Vec<_> = (0..n_expert_used)
            .map(|at| results.view([width, n_tokens, 1, 1], [token_stride, all, all], at * expert).emit())
            .collect();
        parts[1..].iter().fold(parts[0], |sum, &part| sum + part).contiguous()
    }
}
