//! NVIDIA's Nemotron 4.

use crate::architectures::prelude::*;

pub fn build(model: &Scope<'_>) -> Assembled {
    layer_norm_decoder(model, Neox, Activation::ReluSquared, Embedding::load(model)?)?.boxed()
}
