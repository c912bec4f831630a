//! Kyutai's Moshi.

use crate::architectures::prelude::*;

/// Every layer has SWA, and only the first tokens of the vocabulary, which are text, can be predicted.
pub fn build(model: &Scope<'_>) -> Assembled {
    let norm = NormKind::rms(model)?;
    let swa = SwaPattern::size(model, 0)?.map(Swa::Sliding);
    model.set_swa_for_all_layers(swa);
    let body = Transformer::encoder(model, norm, |layer| {
        let attention = AttentionSpec { swa, ..AttentionSpec::rotary(layer, Normal)? };
        Layer::pre_norm(layer, norm, attention.load(layer)?, FeedForward::swiglu(layer)?)
    })?;
    body.with_partial_head(model, false)?.boxed()
}
