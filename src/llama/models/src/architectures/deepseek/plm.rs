//! PLM: MLA, and an FFN with squared ReLU.

use crate::architectures::prelude::*;

pub fn build(model: &Scope<'_>) -> Assembled {
    let norm = NormKind::rms(model)?;
    Transformer::decoder(model, norm, |layer| {
        let attention = MlaSpec { q_lora_rank: 0, ..MlaSpec::of(layer, norm, Some(Rope::load(layer, Normal)?))? };
        let feed_forward =
            FeedForwardSpec { bias: Bias::Unusual, ..FeedForwardSpec::ungated(layer, Activation::ReluSquared) };
        Layer::pre_norm(layer, norm, attention.load(layer)?, feed_forward.load(layer)?)
    })?
    .boxed()
}
