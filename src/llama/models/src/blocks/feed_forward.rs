//! The dense feed-forward block.

use anyhow::Result;
use ggml_client::{Glu, Tensor, Unary};

use super::{Bias, Block, Chosen, Linear, Steps};
use crate::{GraphBuilder, Scope};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Activation {
    Silu,
    /// The approximation by `tanh`.
    Gelu,
    GeluErf,
    Relu,
    ReluSquared,
    /// SiLU of a gate that is held below a limit, within which the other factor is held too.
    ClampedSilu(f32),
    /// The same, but the gate is held there after its SiLU.
    SiluThenClamped(f32),
    /// OpenAI's: a steeper SiLU with a limit of 7, and 1 added to the other factor.
    SteepSilu,
    /// `beta * tanh(x / beta) * sigmoid(x)`, with a soft limit on the other factor unless that is 0.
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
            Self::Silu | Self::ClampedSilu(_) | Self::SiluThenClamped(_) | Self::SteepSilu => x.unary(Unary::SILU),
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
            Self::SteepSilu => gate.swiglu_oai(up, 1.702, 7.0),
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
    pub width: usize,
    pub hidden: usize,
    pub activation: Activation,
    pub gate: Gate,
    pub bias: Bias,
    /// What follows `ffn_up` and the like in the tensors' names.
    pub suffix: &'static str,
}

impl FeedForwardSpec {
    pub fn of(layer: &Scope<'_>) -> Self {
        let (width, hidden) = (layer.hparams.n_embd, layer.of(&layer.hparams.n_ff));
        Self { width, hidden, activation: Activation::Silu, gate: Gate::Separate, bias: Bias::Unusual, suffix: "" }
    }

    /// The block of GPT-2: two matrices with biases, and no gate.
    pub fn ungated(layer: &Scope<'_>, activation: Activation) -> Self {
        Self { activation, gate: Gate::None, bias: Bias::Optional, ..Self::of(layer) }
    }

    pub fn load(self, layer: &Scope<'_>) -> Result<FeedForward> {
        self.load_stacked(layer, 1)
    }

    /// Loads matrices that each hold so many experts.
    pub fn load_stacked(self, layer: &Scope<'_>, experts: usize) -> Result<FeedForward> {
        let Self { width, hidden, activation, gate, bias, suffix } = self;
        let load = |part: &str, [inputs, outputs]: [usize; 2]| match experts {
            1 => Linear::load(layer, &format!("ffn_{part}{suffix}"), [inputs, outputs], bias),
            _ => Linear::load(layer, &format!("ffn_{part}{suffix}"), [inputs, outputs, experts], bias),
        };
        let joined = layer.has(&format!("ffn_gate_up{suffix}.weight"));
        let gate = if joined { Gate::Fused } else { gate };
        Ok(FeedForward {
            gate: (gate == Gate::Separate).then(|| load("gate", [width, hidden])).transpose()?,
            up: load(
                if joined { "gate_up" } else { "up" },
                [width, if gate == Gate::Fused { 2 * hidden } else { hidden }],
            )?,
            down: load("down", [hidden, width])?,
            fused: gate == Gate::Fused,
            inner: Steps::default(),
            activation,
        })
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
    /// Llama's block, with this layer's size.
    pub fn swiglu(layer: &Scope<'_>) -> Result<Self> {
        FeedForwardSpec::of(layer).load(layer)
    }

    /// Gemma's block.
    pub fn geglu(layer: &Scope<'_>) -> Result<Self> {
        FeedForwardSpec { activation: Activation::Gelu, ..FeedForwardSpec::of(layer) }.load(layer)
    }

    /// Llama's block, with the gate and the other factor from one matrix.
    pub fn fused_swiglu(layer: &Scope<'_>) -> Result<Self> {
        FeedForwardSpec { gate: Gate::Fused, ..FeedForwardSpec::of(layer) }.load(layer)
    }

    /// With `ids`, through the experts that they name; see [`Linear::apply_all`].
    pub fn apply<'g>(&self, pass: &GraphBuilder<'g>, x: Tensor<'g>, ids: Option<Tensor<'g>>) -> Tensor<'g> {
        let (chosen, name) = (ids.map(Chosen::from), if ids.is_some() { "ffn_moe_down" } else { "ffn_out" });
        pass.name(Linear::apply_all([&self.down], pass, self.hidden(pass, x, chosen), chosen)[0], name)
    }

    /// What the down matrix is applied to.
    pub(super) fn hidden<'g>(&self, pass: &GraphBuilder<'g>, x: Tensor<'g>, ids: Option<Chosen<'g>>) -> Tensor<'g> {
        let [gate_name, up_name, hidden_name] = match ids {
            None => ["ffn_gate", "ffn_up", "ffn_act"],
            Some(_) => ["ffn_moe_gate", "ffn_moe_up", "ffn_moe_act"],
        };
        let hidden = if let Some(gate) = &self.gate {
            let [gate, up] = Linear::apply_all([gate, &self.up], pass, x, ids);
            self.activation.gate(pass.name(gate, gate_name), pass.name(up, up_name))
        } else {
            let up = pass.name(Linear::apply_all([&self.up], pass, x, ids)[0], up_name);
            let half = |which: usize| up.narrow(0, which * (up.dim(0) / 2), up.dim(0) / 2);
            if self.fused { self.activation.gate(half(0), half(1)) } else { self.activation.apply(up) }
        };
        self.inner.forward(pass, pass.name(hidden, hidden_name))
    }
}

impl Block for FeedForward {
    fn forward<'g>(&self, pass: &GraphBuilder<'g>, x: Tensor<'g>) -> Tensor<'g> {
        self.apply(pass, x, None)
    }
}
