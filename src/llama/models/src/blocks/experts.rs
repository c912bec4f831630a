//! A mixture of experts: the weighted sum of the few feed-forward blocks that a router chooses for each entry.

use anyhow::Result;
use ggml_client::{Tensor, Unary};

use super::{
    Activation, Block, FeedForward, FeedForwardSpec, Gate, Gating, Linear, Route, Router, RouterSpec, Steps, step,
};
use crate::{GraphBuilder, Scope};

#[derive(Clone, Copy)]
pub struct ExpertsSpec {
    pub router: RouterSpec,
    /// One expert.
    pub expert: FeedForwardSpec,
    /// An expert that every entry goes through. One that a file has is used in any case.
    pub shared: Option<FeedForwardSpec>,
    /// Whether that one is weighed by a sigmoid of its own.
    pub shared_gate: bool,
    /// Whether the weights apply to the experts' inputs, and not to their results.
    pub weigh_inputs: bool,
}

impl ExpertsSpec {
    /// Architectures differ in which key gives an expert's size, so a file's own tensors decide.
    pub fn of(layer: &Scope<'_>) -> Result<Self> {
        let dense = FeedForwardSpec::of(layer);
        let stated = layer.setting("expert_feed_forward_length")?.filter(|&hidden| hidden > 0).unwrap_or(dense.hidden);
        let hidden = layer.shape("ffn_down_exps.weight").map_or(stated, |shape| shape[0]);
        let gate = if layer.offers("ffn_gate_exps.weight") { Gate::Separate } else { Gate::None };
        let expert = FeedForwardSpec { hidden, gate, suffix: "_exps", ..dense };
        let spec =
            Self { router: RouterSpec::of(layer), expert, shared: None, shared_gate: false, weigh_inputs: false };
        if layer.has("ffn_down_shexp.weight") { spec.with_shared(layer) } else { Ok(spec) }
    }

    /// DeepSeek's: routed as the file says, with a shared expert if it counts any.
    pub fn from_file(layer: &Scope<'_>, gating: Gating) -> Result<Self> {
        let spec = Self { router: RouterSpec::from_file(layer, gating)?, ..Self::of(layer)? };
        let stated =
            ["expert_shared_count", "expert_shared_feed_forward_length"].map(|key| layer.keys.or::<usize>(key, 0));
        let wanted = stated.into_iter().any(|count| count.is_ok_and(|count| count > 0));
        if wanted && layer.is_synthetic() { spec.with_shared(layer) } else { Ok(spec) }
    }

    pub fn with_shared(self, layer: &Scope<'_>) -> Result<Self> {
        let usual = self.expert.hidden * layer.keys.or::<usize>("expert_shared_count", 1)?.max(1);
        let stated =
            layer.keys.optional("expert_shared_feed_forward_length")?.filter(|&hidden| hidden > 0).unwrap_or(usual);
        let hidden = layer.shape("ffn_down_shexp.weight").map_or(stated, |shape| shape[0]);
        let gate = match layer.shape("ffn_up_shexp.weight") {
            _ if layer.has("ffn_gate_shexp.weight") => Gate::Separate,
            Some([_, rows, ..]) if rows == 2 * hidden => Gate::Fused,
            _ => self.expert.gate,
        };
        let shared = FeedForwardSpec { width: layer.hparams.n_embd, hidden, gate, suffix: "_shexp", ..self.expert };
        Ok(Self { shared: Some(shared), ..self })
    }

    /// For the routed experts and the shared one alike.
    pub fn activated(self, activation: Activation) -> Self {
        let change = |spec| FeedForwardSpec { activation, ..spec };
        Self { expert: change(self.expert), shared: self.shared.map(change), ..self }
    }

    pub fn load(self, layer: &Scope<'_>) -> Result<Experts> {
        let (width, inner) = (layer.hparams.n_embd, self.expert.width);
        let mut experts = self.load_bare(layer)?;
        if inner != width || layer.has("ffn_latent_down.weight") {
            experts.before.push(Linear::plain(layer, "ffn_latent_down", [width, inner])?);
            experts.after.push(Linear::plain(layer, "ffn_latent_up", [inner, width])?);
        }
        Ok(experts)
    }

    /// Without the matrices that lead into and out of the experts' own width.
    pub fn load_bare(self, layer: &Scope<'_>) -> Result<Experts> {
        let (width, [before, each, after]) = (layer.hparams.n_embd, <[Steps; 3]>::default());
        let mut shared = self.shared.map(|spec| spec.load(layer).map(Block::boxed)).transpose()?;
        if self.shared_gate {
            let (gate, ungated) = (Linear::plain(layer, "ffn_gate_inp_shexp", [width, 1])?, shared);
            shared = Some(
                step(move |pass, x| ungated.forward(pass, x) * gate.forward(pass, x).unary(Unary::SIGMOID)).boxed(),
            );
        }
        let (router, experts) = (self.router.load(layer)?, self.expert.load_stacked(layer, self.router.count)?);
        Ok(Experts { router, before, experts, each, after, shared, weigh_inputs: self.weigh_inputs })
    }

    /// Whether a layer has experts. The first few of a model often have one dense block instead.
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
        let width = layer.keys.optional("moe_latent_size")?.filter(|&width| width > 0).unwrap_or(self.expert.width);
        Ok(Self { expert: FeedForwardSpec { width, ..self.expert }, ..self })
    }
}

pub struct Experts {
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

impl Experts {
    /// What the block makes of `x`, along a route that may have been found from something else.
    pub fn follow<'g>(&self, pass: &GraphBuilder<'g>, x: Tensor<'g>, Route { ids, weights }: Route<'g>) -> Tensor<'g> {
        let input = self.before.forward(pass, x);
        let (width, used, n) = (input.dim(0), ids.dim(0), input.dim(1));
        let run = |input| self.each.forward(pass, self.experts.through(pass, input, ids));
        let weighted = match input.reshape([width, 1, n]) {
            input if self.weigh_inputs && n > 0 => run(input.repeat([width, used, n]) * weights),
            input => run(input) * weights,
        };
        let mixed = pass.name(Route::sum(pass.name(weighted, "ffn_moe_weighted")), "ffn_moe_out");
        let mixed = self.after.forward(pass, mixed);
        let Some(shared) = &self.shared else { return mixed };
        pass.name(mixed.emit() + pass.name(shared.forward(pass, x), "ffn_shexp"), "ffn_out")
    }
}

impl Block for Experts {
    fn forward<'g>(&self, pass: &GraphBuilder<'g>, x: Tensor<'g>) -> Tensor<'g> {
        self.follow(pass, x, self.router.route(pass, x))
    }
}
