//! Kyutai's Pocket TTS.

use crate::architectures::prelude::*;

pub fn build(model: &Scope<'_>) -> Assembled {
    layer_norm_decoder(model, Normal, Activation::Gelu, Embedding::load(model)?)?.boxed()
}
