//! The feed-forward network (FFN, or MLP), dense or as the stacked experts of an MoE.

use anyhow::Result;
use ggml_client::{Glu, Tensor, Unary};

use super::{Bias, Block, ExpertIds, Linear, Steps};
use crate::{GraphBuilder, Scope, ShardAxis};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Activation {
    Silu,
    /// The approximation by `tanh`.
    Gelu,
    GeluErf,
    Relu,
    ReluSquared,
    /// SwiGLU with the gate clamped from above, and the up projection on both sides.
    ClampedSilu(f32),
    /// The same, but the gate is clamped after its SiLU.
    SiluThenClamped(f32),
    /// gpt-oss's `swiglu_oai`: alpha 1.702, a limit of 7, and 1 added to the up projection.
    SwigluOai,
    /// `beta * tanh(x / beta) * sigmoid(x)`, with a soft cap on the up projection unless that is 0.
    Situ {
        beta: f32,
        limit: f32,
    },
    Xielu([f32; 4]),
}

impl Activation {
    /// SiLU, or in a layer for which the file gives a limit under `key`, its clamped form.
    pub fn silu_within(layer: &Scope<'_>, key: &str, clamped: fn(f32) -> Self) -> Result<Self> {
        Ok(layer.setting(key)?.filter(|&limit| limit > 1e-6).map_or(Self::Silu, clamped))
    }

    pub fn apply(self, x: Tensor<'_>) -> Tensor<'_> {
        match self {
            Self::Silu | Self::ClampedSilu(_) | Self::SiluThenClamped(_) | Self::SwigluOai => x.unary(Unary::SILU),
            Self::Situ { beta, .. } => x.soft_cap(beta) * x.unary(Unary::SIGMOID),
            Self::Xielu(settings) => x.xielu(settings),
            Self::Gelu => x.unary(Unary::GELU),
            Self::GeluErf => x.unary(Unary::GELU_ERF),
            Self::Relu => x.unary(Unary::RELU),
            Self::ReluSquared => x.unary(Unary::RELU).sqr(),
        }
    }

    /// `self.apply(gate) * up`, as one node where ggml has one.
    pub fn gate<'g>(self, gate: Tensor<'g>, up: Tensor<'g>) -> Tensor<'g> {
        match self {
            Self::Silu => gate.glu(up, Glu::SWIGLU),
            Self::Gelu => gate.glu(up, Glu::GEGLU),
            Self::GeluErf => gate.glu(up, Glu::GEGLU_ERF),
            Self::Relu => gate.glu(up, Glu::REGLU),
            Self::ClampedSilu(limit) => gate.swiglu_clamp(up, limit),
            Self::SiluThenClamped(limit) => self.apply(gate).clamp(f32::NEG_INFINITY, limit) * up.clamp(-limit, limit),
            Self::SwigluOai => gate.swiglu_oai(up, 1.702, 7.0),
            Self::Situ { limit, .. } => self.apply(gate) * up.soft_cap(limit),
            Self::ReluSquared | Self::Xielu(_) => self.apply(gate) * up,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Gate {
    None,
    /// A matrix of its own.
    Separate,
    /// The first half of the rows of the up matrix.
    Fused,
}

#[derive(Clone, Copy)]
pub struct FeedForwardSpec {
    pub n_embd: usize,
    pub n_ff: usize,
    pub activation: Activation,
    pub gate: Gate,
    pub bias: Bias,
    /// What follows `ffn_up` and the like in the tensors' names.
    pub suffix: &'static str,
}

impl FeedForwardSpec {
    pub fn of(layer: &Scope<'_>) -> Self {
        let n_embd = layer.hparams.n_embd;
        let n_ff = layer.of(&layer.hparams.n_ff);
        Self { n_embd, n_ff, activation: Activation::Silu, gate: Gate::Separate, bias: Bias::Unusual, suffix: "" }
    }

    /// GPT-2's FFN: two matrices with biases, and no gate.
    pub fn ungated(layer: &Scope<'_>, activation: Activation) -> Self {
        Self { activation, gate: Gate::None, bias: Bias::Optional, ..Self::of(layer) }
    }

    pub fn load(self, layer: &Scope<'_>) -> Result<FeedForward> {
        self.load_stacked(layer, 1)
    }

    /// Loads matrices that each hold `n_expert` experts.
    pub fn load_stacked(self, layer: &Scope<'_>, n_expert: usize) -> Result<FeedForward> {
        let Self { n_embd, n_ff, activation, gate, bias, suffix } = self;
        let load = |part: &str, [inputs, outputs]: [usize; 2]| match n_expert {
            1 => Linear::load(layer, &format!("ffn_{part}{suffix}"), [inputs, outputs], bias),
            _ => Linear::load(layer, &format!("ffn_{part}{suffix}"), [inputs, outputs, n_expert], bias),
        };
        let joined = layer.has(&format!("ffn_gate_up{suffix}.weight"));
        let gate = if joined { Gate::Fused } else { gate };
        let fused = gate == Gate::Fused;
        let shards = layer.ffn_shards(suffix);
        let gate =
            if gate == Gate::Separate { Some(load("gate", [n_embd, n_ff])?.shard_rows(layer, shards)) } else { None };
        let up = if fused {
            load(if joined { "gate_up" } else { "up" }, [n_embd, 2 * n_ff])?.shard_segments(layer, shards, &[n_ff; 2])
        } else {
            load("up", [n_embd, n_ff])?.shard_rows(layer, shards)
        };
        let down = load("down", [n_ff, n_embd])?.shard_columns(layer, shards, n_ff);
        // The biases of routed experts are added before the sum over the devices.
        if let Some(bias) = down.bias
            && suffix == "_exps"
        {
            layer.shard(bias, shards, ShardAxis::Addend);
        }
        Ok(FeedForward { gate, up, down, fused, inner: Steps::default(), activation })
    }
}

pub struct FeedForward {
    pub gate: Option<Linear>,
    pub up: Linear,
    pub down: Linear,
    pub fused: bool,
    pub activation: Activation,
    /// Applied to the hidden units.
    pub inner: Steps,
}

impl FeedForward {
    /// Llama's FFN, with this layer's `n_ff`.
    pub fn swiglu(layer: &Scope<'_>) -> Result<Self> {
        FeedForwardSpec::of(layer).load(layer)
    }

    /// Gemma's FFN.
    pub fn geglu(layer: &Scope<'_>) -> Result<Self> {
        FeedForwardSpec { activation: Activation::Gelu, ..FeedForwardSpec::of(layer) }.load(layer)
    }

    /// SwiGLU with the gate and up projections in one matrix.
    pub fn fused_swiglu(layer: &Scope<'_>) -> Result<Self> {
        FeedForwardSpec { gate: Gate::Fused, ..FeedForwardSpec::of(layer) }.load(layer)
    }

    /// With `ids`, through the experts that they name; see [`Linear::apply_all`].
    pub fn apply<'g>(&self, builder: &GraphBuilder<'g>, x: Tensor<'g>, ids: Option<Tensor<'g>>) -> Tensor<'g> {
        let chosen = ids.map(ExpertIds::from);
        let name = if ids.is_some() { "ffn_moe_down" } else { "ffn_out" };
        builder.name(Linear::apply_all([&self.down], builder, self.hidden(builder, x, chosen), chosen)[0], name)
    }

    /// What the down matrix is applied to.
    pub(super) fn hidden<'g>(
        &self,
        builder: &GraphBuilder<'g>,
        x: Tensor<'g>,
        ids: Option<ExpertIds<'g>>,
    ) -> Tensor<'g> {
        let [gate_name, up_name, hidden_name] = match ids {
            None => ["ffn_gate", "ffn_up", "ffn_act"],
            Some(_) => ["ffn_moe_gate", "ffn_moe_up", "ffn_moe_act"],
        };
        let hidden = if let Some(gate) = &self.gate {
            let [gate, up] = Linear::apply_all([gate, &self.up], builder, x, ids);
            self.activation.gate(builder.name(gate, gate_name), builder.name(up, up_name))
        } else {
            let up = builder.name(Linear::apply_all([&self.up], builder, x, ids)[0], up_name);
            let half = |which: usize| up.narrow(0, which * (up.dim(0) / 2), up.dim(0) / 2);
            if self.fused { self.activation.gate(half(0), half(1)) } else { self.activation.apply(up) }
        };
        self.inner.forward(builder, builder.name(hidden, hidden_name))
    }
}

impl Block for FeedForward {
    fn forward<'g>(&self, builder: &GraphBuilder<'g>, x: Tensor<'g>) -> Tensor<'g> {
        self.apply(builder, x, None)
    }
}
