//! Normalisation.

use anyhow::Result;
use ggml_client::Tensor;

use super::{Bias, Block};
use crate::{Pass, Scope, Weight};

/// A way to normalise rows, with its epsilon. As a block, it has no weights.
#[derive(Clone, Copy, Debug)]
pub enum NormKind {
    Rms(f32),
    Layer(f32),
}

impl NormKind {
    pub fn rms(model: &Scope<'_>) -> Result<Self> {
        model.keys.get("attention.layer_norm_rms_epsilon").map(Self::Rms)
    }

    pub fn layer(model: &Scope<'_>) -> Result<Self> {
        model.keys.get("attention.layer_norm_epsilon").map(Self::Layer)
    }

    pub fn load(self, scope: &Scope<'_>, name: &'static str, width: usize) -> Result<Norm> {
        let bias = if matches!(self, Self::Layer(_)) { Bias::Optional } else { Bias::Unusual };
        let weight = scope.weight(&format!("{name}.weight"), [width])?;
        Ok(Norm { kind: self, name, weight: Some(weight), bias: bias.load(scope, name, [width])? })
    }
}

impl Block for NormKind {
    fn forward<'g>(&self, pass: &Pass<'g>, x: Tensor<'g>) -> Tensor<'g> {
        let normalised = match *self {
            Self::Rms(epsilon) => x.rms_norm(epsilon),
            Self::Layer(epsilon) => x.layer_norm(epsilon),
        };
        // With no weight to draw it, this node would run on the device of the layer before.
        let home = pass.layer().and_then(|layer| pass.host.home(layer));
        pass.name(home.map_or(normalised, |device| normalised.pin(device)), "norm")
    }
}

#[derive(Clone, Copy)]
pub struct Norm {
    pub kind: NormKind,
    /// The name of its result.
    pub name: &'static str,
    pub weight: Option<Weight>,
    pub bias: Option<Weight>,
}

impl Block for Norm {
    fn forward<'g>(&self, pass: &Pass<'g>, x: Tensor<'g>) -> Tensor<'g> {
        let x = self.kind.forward(pass, x);
        let x = self.weight.map_or(x, |weight| x * pass.weight(weight));
        pass.name(self.bias.map_or(x, |bias| x + pass.weight(bias)), self.name)
    }
}
