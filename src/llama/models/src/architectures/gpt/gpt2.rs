//! GPT-2.

use crate::architectures::prelude::*;

/// One matrix for queries, keys and values, and biases throughout.
pub fn biased(spec: AttentionSpec) -> AttentionSpec {
    AttentionSpec { fused: true, output_bias: Bias::Optional, ..spec }
}

pub fn gelu(layer: &Scope<'_>) -> Result<FeedForward> {
    FeedForwardSpec::ungated(layer, Activation::Gelu).load(layer)
}

pub fn gpt2_decoder(model: &Scope<'_>, max_bias: f32) -> Result<Transformer> {
    let norm = NormKind::layer(model)?;
    Transformer::decoder(model, norm, |layer| {
        Layer::pre_norm(
            layer,
            norm,
            AttentionSpec { max_bias, ..biased(AttentionSpec::of(layer)) }.load(layer)?,
            gelu(layer)?,
        )
    })
}

pub fn build(model: &Scope<'_>) -> Assembled {
    let decoder = gpt2_decoder(model, 0.0)?;
    Transformer { embedding: decoder.embedding.with_positions(model)?, ..decoder }.boxed()
}
