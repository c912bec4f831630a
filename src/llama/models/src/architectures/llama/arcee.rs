//! Arcee's AFM: an FFN with squared ReLU.

use crate::architectures::prelude::*;

pub fn build(model: &Scope<'_>) -> Assembled {
    let norm = NormKind::rms(model)?;
    Transformer::decoder(model, norm, |layer| {
        let feed_forward =
            FeedForwardSpec { bias: Bias::Unusual, ..FeedForwardSpec::ungated(layer, Activation::ReluSquared) };
        Layer::pre_norm(layer, norm, AttentionSpec::rotary(layer, Normal)?.load(layer)?, feed_forward.load(layer)?)
    })?
    .boxed()
}
