//! Normalisation.

use anyhow::Result;
use ggml_client::Tensor;

use super::{Bias, Block};
use crate::{GraphBuilder, Scope, Weight};

/// A way to normalise rows, with its epsilon. As a block, it has no weights.
#[derive(Clone, Copy, Debug)]
pub enum NormKind {
    Rms(f32),
    /// RMS norm of each group of so many elements.
    GroupRms(f32, usize),
    Layer(f32),
}

impl NormKind {
    pub fn rms(model: &Scope<'_>) -> Result<Self> {
        model.keys.get("attention.layer_norm_rms_epsilon").map(Self::Rms)
    }

    pub fn layer(model: &Scope<'_>) -> Result<Self> {
        model.keys.get("attention.layer_norm_epsilon").map(Self::Layer)
    }

    pub fn epsilon(self) -> f32 {
        let (Self::Rms(epsilon) | Self::GroupRms(epsilon, _) | Self::Layer(epsilon)) = self;
        epsilon
    }

    /// A norm with no weights.
    pub fn bare(self) -> Norm {
        Norm { kind: self, name: "norm", weight: None, bias: None }
    }

    pub fn load(self, scope: &Scope<'_>, name: &'static str, width: usize) -> Result<Norm> {
        self.load_shaped(scope, name, [width])
    }

    /// A norm of the residual stream.
    pub fn named(self, scope: &Scope<'_>, name: &'static str) -> Result<Norm> {
        self.load(scope, name, scope.hparams.n_embd)
    }

    /// A norm of the residual stream that only some files have.
    pub fn if_present(self, scope: &Scope<'_>, name: &'static str) -> Result<Option<Norm>> {
        scope.has(&format!("{name}.weight")).then(|| self.named(scope, name)).transpose()
    }

    pub fn load_shaped<const N: usize>(self, scope: &Scope<'_>, name: &'static str, shape: [usize; N]) -> Result<Norm> {
        let bias = if matches!(self, Self::Layer(_)) { Bias::Optional } else { Bias::Unusual };
        // A few converters leave the suffix out.
        let weight = scope.weight(&if scope.has(name) { name.into() } else { format!("{name}.weight") }, shape)?;
        Ok(Norm { kind: self, name, weight: Some(weight), bias: bias.load(scope, name, shape)? })
    }
}

impl Block for NormKind {
    fn forward<'g>(&self, builder: &GraphBuilder<'g>, x: Tensor<'g>) -> Tensor<'g> {
        let normalised = match *self {
            Self::Rms(epsilon) => x.rms_norm(epsilon),
            Self::GroupRms(epsilon, group_size) => {
                x.reshape([group_size, x.n_elements() / group_size.max(1)]).rms_norm(epsilon).reshape(x.shape())
            }
            Self::Layer(epsilon) => x.norm(epsilon),
        };
        // With no weight to place it, this node would run on the device of the layer before.
        let home = builder.layer().and_then(|layer| builder.host.layer_device(layer));
        builder.name(home.map_or(normalised, |device| normalised.pin(device)), "norm")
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
    fn forward<'g>(&self, builder: &GraphBuilder<'g>, x: Tensor<'g>) -> Tensor<'g> {
        let x = self.kind.forward(builder, x);
        let x = self.weight.map_or(x, |weight| x * builder.weight(weight));
        builder.name(self.bias.map_or(x, |bias| x + builder.weight(bias)), self.name)
    }
}
