//! Orion: Llama with LayerNorm.

use crate::architectures::prelude::*;

pub fn build(model: &Scope<'_>) -> Assembled {
    let norm = NormKind::layer(model)?;
    Transformer::decoder(model, norm, |layer| {
        Layer::pre_norm(layer, norm, AttentionSpec::rotary(layer, Neox)?.load(layer)?, FeedForward::swiglu(layer)?)
    })?
    .boxed()
}
