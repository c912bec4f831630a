//! The dense feed-forward block.

use anyhow::Result;
use ggml_client::{Glu, Tensor, Unary};

use super::{Bias, Block, Linear};
use crate::{Pass, Scope};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Activation {
    Silu,
    /// The approximation by `tanh`.
    Gelu,
    GeluErf,
    Relu,
    ReluSquared,
}

impl Activation {
    pub fn apply(self, x: Tensor<'_>) -> Tensor<'_> {
        match self {
            Self::Silu => x.unary(Unary::SILU),
            Self::Gelu => x.unary(Unary::GELU),
            Self::GeluErf => x.unary(Unary::GELU_ERF),
            Self::Relu => x.unary(Unary::RELU),
            Self::ReluSquared => x.unary(Unary::RELU).square(),
        }
    }

    /// `self.apply(gate) * up`, as one node where ggml has one.
    pub fn gate<'g>(self, gate: Tensor<'g>, up: Tensor<'g>) -> Tensor<'g> {
        match self {
            Self::Silu => gate.glu(up, Glu::SWIGLU),
            Self::Gelu => gate.glu(up, Glu::GEGLU),
            Self::GeluErf => gate.glu(up, Glu::GEGLU_ERF),
            Self::Relu => gate.glu(up, Glu::REGLU),
            Self::ReluSquared => self.apply(gate) * up,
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
        let (width, hidden) = (layer.dims.width, layer.of(&layer.dims.hidden));
        Self { width, hidden, activation: Activation::Silu, gate: Gate::Separate, bias: Bias::Unusual, suffix: "" }
    }

    pub fn load(self, layer: &Scope<'_>) -> Result<FeedForward> {
        self.load_stacked(layer, 1)
    }

    /// Loads matrices that each hold so many experts.
    pub(super) fn load_stacked(self, layer: &Scope<'_>, experts: usize) -> Result<FeedForward> {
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
}

impl FeedForward {
    /// With `ids`, through the experts that they name; see [`Linear::apply_all`].
    pub fn apply<'g>(&self, pass: &Pass<'g>, x: Tensor<'g>, ids: Option<Tensor<'g>>) -> Tensor<'g> {
        let [gate_name, up_name, hidden_name, down_name] = match ids {
            None => ["ffn_gate", "ffn_up", "ffn_act", "ffn_out"],
            Some(_) => ["ffn_moe_gate", "ffn_moe_up", "ffn_moe_act", "ffn_moe_down"],
        };
        let hidden = if let Some(gate) = &self.gate {
            let [gate, up] = Linear::apply_all([gate, &self.up], pass, x, ids);
            self.activation.gate(pass.name(gate, gate_name), pass.name(up, up_name))
        } else {
            let up = pass.name(Linear::apply_all([&self.up], pass, x, ids)[0], up_name);
            let half = |which: usize| up.narrow(0, which * (up.dim(0) / 2), up.dim(0) / 2);
            if self.fused { self.activation.gate(half(0), half(1)) } else { self.activation.apply(up) }
        };
        pass.name(Linear::apply_all([&self.down], pass, pass.name(hidden, hidden_name), ids)[0], down_name)
    }
}

impl Block for FeedForward {
    fn forward<'g>(&self, pass: &Pass<'g>, x: Tensor<'g>) -> Tensor<'g> {
        self.apply(pass, x, None)
    }
}
