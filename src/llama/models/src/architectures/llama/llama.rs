//! Meta's Llama: RMS norm, GQA with RoPE, and SwiGLU. The other files of this family differ in a few settings.

use crate::architectures::prelude::*;

fn llama_layer(layer: &Scope<'_>, norm: NormKind, cached: bool) -> Result<Layer> {
    let attention = AttentionSpec { cached, output_bias: Bias::Optional, ..AttentionSpec::rotary(layer, Normal)? };
    Layer::pre_norm(layer, norm, attention.load(layer)?, dense_or_moe(layer)?)
}

/// Llama 1 to 3, Mistral, Mixtral, SmolLM and many more.
pub fn build(model: &Scope<'_>) -> Assembled {
    let norm = NormKind::rms(model)?;
    Transformer::decoder(model, norm, |layer| llama_layer(layer, norm, true))?.boxed()
}

pub fn build_embed(model: &Scope<'_>) -> Assembled {
    let norm = NormKind::rms(model)?;
    model.ignore(&["output."]);
    Transformer::encoder(model, norm, |layer| llama_layer(layer, norm, false))?.boxed()
}
