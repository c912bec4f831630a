//! Mixture of experts (MoE): the weighted sum of the few FFNs that a router chooses for each token.

use anyhow::Result;
use ggml_client::{Tensor, Unary};

use super::{
    Activation, Bias, Block, FeedForward, FeedForwardSpec, Gate, Gating, Linear, Route, Router, RouterSpec, Steps, step,
};
use crate::{GraphBuilder, Scope};

#[derive(Clone, Copy)]
pub struct MoeSpec {
    pub router: RouterSpec,
    /// One expert.
    pub expert: FeedForwardSpec,
    /// The shared expert, which every token goes through. One that a file has is used in any case.
    pub shared: Option<FeedForwardSpec>,
    /// Whether that one is weighted by a sigmoid of its own.
    pub shared_gate: bool,
    /// Whether the weights apply to the experts' inputs, and not to their results.
    pub weigh_inputs: bool,
}

impl MoeSpec {
    /// Architectures differ in which key gives an expert's size, so a file's own tensors decide.
    pub fn of(layer: &Scope<'_>) -> Result<Self> {
        let dense = FeedForwardSpec::of(layer);
        let stated = layer.setting("expert_feed_forward_length")?.filter(|&n_ff| n_ff > 0).unwrap_or(dense.n_ff);
        let n_ff = layer.shape("ffn_down_exps.weight").map_or(stated, |shape| shape[0]);
        let gate = if layer.offers("ffn_gate_exps.weight") { Gate::Separate } else { Gate::None };
        let expert = FeedForwardSpec { n_ff, gate, suffix: "_exps", ..dense };
        let spec =
            Self { router: RouterSpec::of(layer), expert, shared: None, shared_gate: false, weigh_inputs: false };
        if layer.has("ffn_down_shexp.weight") { spec.with_shared(layer) } else { Ok(spec) }
    }

    /// DeepSeek's: routed as the file says, with a shared expert if it counts any.
    pub fn from_file(layer: &Scope<'_>, gating: Gating) -> Result<Self> {
        let spec = Self { router: RouterSpec::from_file(layer, gating)?, ..Self::of(layer)? };
        let stated =
            ["expert_shared_count", "expert_shared_feed_forward_length"].map(|key| layer.keys.or::<usize>(key, 0));
        let wanted = stated.into_iter().any(|value| value.is_ok_and(|value| value > 0));
        if wanted && layer.is_synthetic() { spec.with_shared(layer) } else { Ok(spec) }
    }

    pub fn with_shared(self, layer: &Scope<'_>) -> Result<Self> {
        let usual = self.expert.n_ff * layer.keys.or::<usize>("expert_shared_count", 1)?.max(1);
        let stated =
            layer.keys.optional("expert_shared_feed_forward_length")?.filter(|&n_ff| n_ff > 0).unwrap_or(usual);
        let n_ff = layer.shape("ffn_down_shexp.weight").map_or(stated, |shape| shape[0]);
        let gate = match layer.shape("ffn_up_shexp.weight") {
            _ if layer.has("ffn_gate_shexp.weight") => Gate::Separate,
            Some([_, rows, ..]) if rows == 2 * n_ff => Gate::Fused,
            _ => self.expert.gate,
        };
        let shared = FeedForwardSpec { n_embd: layer.hparams.n_embd, n_ff, gate, suffix: "_shexp", ..self.expert };
        Ok(Self { shared: Some(shared), ..self })
    }

    /// For the routed experts and the shared one alike.
    pub fn activated(self, activation: Activation) -> Self {
        let change = |spec| FeedForwardSpec { activation, ..spec };
        Self { expert: change(self.expert), shared: self.shared.map(change), ..self }
    }

    pub fn load(self, layer: &Scope<'_>) -> Result<Moe> {
        let n_embd = layer.hparams.n_embd;
        let n_embd_exp = self.expert.n_embd;
        let mut experts = self.load_bare(layer)?;
        if n_embd_exp != n_embd || layer.has("ffn_latent_down.weight") {
            experts.before.push(Linear::plain(layer, "ffn_latent_down", [n_embd, n_embd_exp])?);
            experts.after.push(Linear::plain(layer, "ffn_latent_up", [n_embd_exp, n_embd])?);
        }
        Ok(experts)
    }

    /// Without the matrices that lead into and out of the experts' own width.
    pub fn load_bare(self, layer: &Scope<'_>) -> Result<Moe> {
        let n_embd = layer.hparams.n_embd;
        let [before, each, after] = <[Steps; 3]>::default();
        let mut shared = self.shared.map(|spec| spec.load(layer).map(Block::boxed)).transpose()?;
        if self.shared_gate {
            let gate = Linear::plain(layer, "ffn_gate_inp_shexp", [n_embd, 1])?;
            let ungated = shared;
            shared = Some(
                step(move |builder, x| ungated.forward(builder, x) * gate.forward(builder, x).unary(Unary::SIGMOID))
                    .boxed(),
            );
        }
        let router = self.router.load(layer)?;
        let experts = self.expert.load_stacked(layer, self.router.n_expert)?;
        Ok(Moe { router, before, experts, each, after, shared, weigh_inputs: self.weigh_inputs })
    }

    /// Whether a layer has experts. The first few of a model often have one dense FFN instead.
    pub fn present(layer: &Scope<'_>) -> Result<bool> {
        let stated = layer.hparams.n_expert > 0 && layer.index() >= layer.keys.or("leading_dense_block_count", 0)?;
        Ok(if layer.is_synthetic() { stated } else { layer.has("ffn_gate_inp.weight") })
    }

    /// These experts, or SwiGLU in a layer that has none.
    pub fn load_or_dense(self, layer: &Scope<'_>) -> Result<Box<dyn Block>> {
        Ok(if Self::present(layer)? { self.load(layer)?.boxed() } else { FeedForward::swiglu(layer)?.boxed() })
    }

    /// In a narrower space, if the file gives one.
    pub fn in_latent_space(self, layer: &Scope<'_>) -> Result<Self> {
        let n_embd = layer.keys.optional("moe_latent_size")?.filter(|&n_embd| n_embd > 0).unwrap_or(self.expert.n_embd);
        Ok(Self { expert: FeedForwardSpec { n_embd, ..self.expert }, ..self })
    }
}

pub struct Moe {
    pub router: Router,
    /// Applied to the routed experts' input.
    pub before: Steps,
    pub experts: FeedForward,
    /// Applied to each one's result, and then to their sum.
    pub each: Steps,
    pub after: Steps,
    pub shared: Option<Box<dyn Block>>,
    weigh_inputs: bool,
}

impl Moe {
    /// Runs `x` through the experts of a route, which may have been computed from another tensor.
    pub fn apply_route<'g>(
        &self,
        builder: &GraphBuilder<'g>,
        x: Tensor<'g>,
        Route { ids, weights }: Route<'g>,
    ) -> Tensor<'g> {
        let input = self.before.forward(builder, x);
        let n_embd = input.dim(0);
        let n_expert_used = ids.dim(0);
        let n_tokens = input.dim(1);
        let run = |input| self.each.forward(builder, self.experts.apply_experts(builder, input, ids));
        let weighted = match input.reshape([n_embd, 1, n_tokens]) {
            input if self.weigh_inputs && n_tokens > 0 => {
                run(input.repeat([n_embd, n_expert_used, n_tokens]) * weights)
            }
            input => run(input) * weights,
        };
        let moe_out = builder.name(Route::sum(builder.name(weighted, "ffn_moe_weighted")), "ffn_moe_out");
        let moe_out = self.after.forward(builder, moe_out);
        let Some(shared) = &self.shared else { return moe_out };
        builder.name(moe_out.emit() + builder.name(shared.forward(builder, x), "ffn_shexp"), "ffn_out")
    }
}

impl Block for Moe {
    fn forward<'g>(&self, builder: &GraphBuilder<'g>, x: Tensor<'g>) -> Tensor<'g> {
        self.apply_route(builder, x, self.router.route(builder, x))
    }
}

/// A SwiGLU FFN that may have biases, or MoE if the model has experts.
pub fn dense_or_moe(layer: &Scope<'_>) -> Result<Box<dyn Block>> {
    Ok(match layer.hparams.n_expert {
        0 => FeedForwardSpec { bias: Bias::Optional, ..FeedForwardSpec::of(layer) }.load(layer)?.boxed(),
        _ => MoeSpec::of(layer)?.load(layer)?.boxed(),
    })
}

/// As [`MoeSpec::load_or_dense`], where an MoE layer may still have an unused dense FFN.
pub fn moe_or_dense_ignoring_unused(layer: &Scope<'_>, experts: MoeSpec) -> Result<Box<dyn Block>> {
    if MoeSpec::present(layer)? {
        layer.ignore(&["ffn_gate.", "ffn_up.", "ffn_down."]);
    }
    experts.load_or_dense(layer)
}

/// MoE or a dense FFN, with the SwiGLU clamps that the file gives. `dense_key` has those of all but the routed experts.
pub fn clamped_feed_forward(
    layer: &Scope<'_>,
    clamped: fn(f32) -> Activation,
    dense_key: &str,
) -> Result<Box<dyn Block>> {
    let activation = Activation::silu_within(layer, dense_key, clamped)?;
    if !MoeSpec::present(layer)? {
        return Ok(FeedForwardSpec { activation, ..FeedForwardSpec::of(layer) }.load(layer)?.boxed());
    }
    let mut experts = MoeSpec::from_file(layer, Gating::Sigmoid)?.activated(activation);
    experts.expert.activation = Activation::silu_within(layer, "swiglu_clamp_exp", clamped)?;
    moe_or_dense_ignoring_unused(layer, experts)
}

/// The key that clamps the shared expert. Files that lack it clamp that like the others.
pub fn shared_clamp_key(layer: &Scope<'_>) -> Result<&'static str> {
    Ok(layer.setting::<f32>("swiglu_clamp_shexp")?.map_or("swiglu_clamp_exp", |_| "swiglu_clamp_shexp"))
}
