//! Choosing a few experts for each entry, and weighing them.

use anyhow::{Result, bail, ensure};
use ggml_client::{Tensor, Unary};

use super::{Bias, Block, Linear};
use crate::{GraphBuilder, Scope, Weight};

/// The least normal F16, below which a sum of weights is not divided by.
const LEAST_SUM: f32 = 1.0 / 16384.0;

/// How the router's logits become scores.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Gating {
    Softmax,
    Sigmoid,
    /// A soft-max over the chosen experts alone.
    SoftmaxOfChosen,
    RootOfSoftplus,
}

#[derive(Clone, Copy)]
pub struct RouterSpec {
    pub count: usize,
    pub used: usize,
    pub gating: Gating,
    /// Whether the chosen weights are made to sum to 1, before `scale` applies.
    pub normalize: bool,
    pub scale: f32,
    /// Whether experts are chosen by their logits, and not by their scores.
    pub by_logits: bool,
    pub bias: Bias,
    /// Whether each expert has a bias that counts for choosing, and not for weighing.
    pub preference: Bias,
}

impl RouterSpec {
    /// Mixtral's: a soft-max, with weights that sum to 1.
    pub fn of(layer: &Scope<'_>) -> Self {
        let (count, used) = (layer.hparams.n_expert, layer.of(&layer.hparams.n_expert_used));
        let (bias, preference) = (Bias::Unusual, Bias::Unusual);
        Self { count, used, gating: Gating::Softmax, normalize: true, scale: 1.0, by_logits: false, bias, preference }
    }

    /// With the gating that the file names, if it does.
    pub fn gated_by_file(self, layer: &Scope<'_>) -> Result<Self> {
        let gating = match layer.keys.or::<usize>("expert_gating_func", 0)? {
            0 => self.gating,
            1 => Gating::Softmax,
            2 => Gating::Sigmoid,
            3 => Gating::SoftmaxOfChosen,
            4 => Gating::RootOfSoftplus,
            other => bail!("the gating function {other} is unknown"),
        };
        Ok(Self { gating, ..self })
    }

    /// DeepSeek's: all as the file says.
    pub fn from_file(layer: &Scope<'_>, gating: Gating) -> Result<Self> {
        let (normalize, scale) =
            (layer.keys.or("expert_weights_norm", false)?, layer.keys.factor("expert_weights_scale")?);
        Self { gating, normalize, scale, preference: Bias::Optional, ..Self::of(layer) }.gated_by_file(layer)
    }

    pub fn load(self, layer: &Scope<'_>) -> Result<Router> {
        let matrix = Linear::load(layer, "ffn_gate_inp", [layer.hparams.n_embd, self.count], self.bias)?;
        let bare = layer.if_present("exp_probs_b", [self.count])?;
        let preference =
            if bare.is_some() { bare } else { self.preference.load(layer, "exp_probs_b", [self.count])? };
        let groups = [layer.keys.or("expert_group_count", 0)?, layer.keys.or("expert_group_used_count", 0)?];
        Router::new(self, matrix.boxed(), preference, groups)
    }
}

pub struct Router {
    pub spec: RouterSpec,
    /// From the input to a logit for each expert.
    pub logits: Box<dyn Block>,
    pub preference: Option<Weight>,
    /// The groups that the experts form, and how many of those an entry may draw on. There is no limit below 2.
    groups: [usize; 2],
}

/// The chosen experts, `[used, entries]`, and their weights, `[1, used, entries]`.
#[derive(Clone, Copy)]
pub struct Route<'g> {
    pub ids: Tensor<'g>,
    pub weights: Tensor<'g>,
}

impl Router {
    pub fn new(
        spec: RouterSpec,
        logits: Box<dyn Block>,
        preference: Option<Weight>,
        groups: [usize; 2],
    ) -> Result<Self> {
        let RouterSpec { count, used, .. } = spec;
        ensure!((1..=count).contains(&used), "the model uses {used} of {count} experts");
        Ok(Self { spec, logits, preference, groups })
    }

    /// Rules out the experts of all but the groups whose two best have the highest sums.
    fn within_best_groups<'g>(&self, merits: Tensor<'g>) -> Tensor<'g> {
        let ([n_groups, kept], [count, n, ..]) = (self.groups, merits.shape());
        if n_groups < 2 || n == 0 {
            return merits;
        }
        let grouped = merits.reshape([count / n_groups, n_groups, n]);
        let best_two = grouped.reshape([1, count / n_groups, n_groups, n]).get_rows(grouped.argsort_top_k(2));
        let chosen = best_two.reshape([2, n_groups, n]).sum_rows().reshape([n_groups, n]).argsort_top_k(kept);
        grouped.fill(f32::NEG_INFINITY).set_rows(grouped.get_rows(chosen), chosen).reshape([count, n])
    }

    pub fn route<'g>(&self, pass: &GraphBuilder<'g>, x: Tensor<'g>) -> Route<'g> {
        self.route_logits(pass, self.logits.forward(pass, x), |ids| ids)
    }

    /// `relabel` may change which experts the chosen ones stand for.
    pub fn route_logits<'g>(
        &self,
        pass: &GraphBuilder<'g>,
        logits: Tensor<'g>,
        relabel: impl Fn(Tensor<'g>) -> Tensor<'g>,
    ) -> Route<'g> {
        self.route_preferring(pass, logits, self.preference, relabel)
    }

    /// GPU back ends recognise this sequence of nodes, and run it as one kernel.
    pub fn route_preferring<'g>(
        &self,
        pass: &GraphBuilder<'g>,
        logits: Tensor<'g>,
        preference: Option<Weight>,
        relabel: impl Fn(Tensor<'g>) -> Tensor<'g>,
    ) -> Route<'g> {
        let RouterSpec { count, used, gating, normalize, scale, by_logits, .. } = self.spec;
        let (logits, n) = (pass.name(logits, "ffn_moe_logits"), logits.dim(1));
        let scores = match gating {
            Gating::Softmax => pass.name(logits.soft_max(), "ffn_moe_probs"),
            Gating::Sigmoid => pass.name(logits.unary(Unary::SIGMOID), "ffn_moe_probs"),
            Gating::RootOfSoftplus => pass.name(logits.unary(Unary::SOFTPLUS).sqrt(), "ffn_moe_probs"),
            Gating::SoftmaxOfChosen => logits,
        };
        let merits = if by_logits { logits } else { scores };
        let merits = self.within_best_groups(preference.map_or(merits, |preference| merits + pass.weight(preference)));
        let ids = relabel(pass.name(merits.argsort_top_k(used), "ffn_moe_topk"));
        let mut weights = pass.name(scores.reshape([1, count, n]).get_rows(ids), "ffn_moe_weights");
        if gating == Gating::SoftmaxOfChosen {
            weights = weights.reshape([used, n]).soft_max();
        }
        if normalize {
            weights = weights.reshape([used, n]);
            weights = pass.name(weights / weights.sum_rows().clamp(LEAST_SUM, f32::INFINITY), "ffn_moe_weights_norm");
        }
        Route { ids, weights: (weights.reshape([1, used, n]) * scale).emit() }
    }
}

impl<'g> Route<'g> {
    /// From `[width, used, entries]` to the sum over the experts.
    pub fn sum(results: Tensor<'g>) -> Tensor<'g> {
        let ([width, used, n, _], [_, expert, entry, all]) = (results.shape(), results.strides());
        // All the views come first, which leaves the additions adjacent.
        let parts: Vec<_> =
            (0..used).map(|at| results.view([width, n, 1, 1], [entry, all, all], at * expert).emit()).collect();
        parts[1..].iter().fold(parts[0], |sum, &part| sum + part).contiguous()
    }
}
