//! Alibaba's Qwen 1.

use crate::architectures::prelude::*;

pub fn build(model: &Scope<'_>) -> Assembled {
    let norm = NormKind::rms(model)?;
    Transformer::decoder(model, norm, |layer| {
        let attention = AttentionSpec { fused: true, ..AttentionSpec::rotary(layer, Neox)? };
        // The file counts the gate's units and the others together.
        let feed_forward = FeedForwardSpec { n_ff: layer.of(&model.hparams.n_ff) / 2, ..FeedForwardSpec::of(layer) };
        Layer::pre_norm(layer, norm, attention.load(layer)?, feed_forward.load(layer)?)
    })?
    .boxed()
}
