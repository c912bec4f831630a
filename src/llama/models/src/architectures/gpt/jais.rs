//! Jais 1 and 2.

use super::gpt2::biased;
use crate::architectures::prelude::*;

pub fn build(model: &Scope<'_>) -> Assembled {
    let norm = NormKind::layer(model)?;
    let max_bias = model.keys.or("attention.max_alibi_bias", 0.0)?;
    let scale = Some((model.hparams.head_dim_k as f32).recip());
    Transformer::decoder(model, norm, |layer| {
        let attention = AttentionSpec { max_bias, scale, ..biased(AttentionSpec::of(layer)) };
        let feed_forward = FeedForwardSpec { bias: Bias::Required, ..FeedForwardSpec::of(layer) };
        Layer::pre_norm(layer, norm, attention.load(layer)?, feed_forward.load(layer)?)
    })?
    .boxed()
}

pub fn build_v2(model: &Scope<'_>) -> Assembled {
    layer_norm_decoder(model, Neox, Activation::ReluSquared, Embedding::load(model)?)?.boxed()
}
