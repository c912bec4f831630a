//! Decoders for speech.

use super::prelude::*;

pub const ALL: Family = &[("moshi", moshi)];

/// Every layer has the window, and only the first tokens, which are text, can be predicted.
fn moshi(model: &Scope<'_>) -> Assembled {
    let (norm, window) = (NormKind::rms(model)?, Windows::size(model, 0)?.map(Swa::Sliding));
    model.set_swa_for_all_layers(window);
    let body = Transformer::encoder(model, norm, |layer| {
        let attention = AttentionSpec { window, ..AttentionSpec::rotary(layer, Normal)? };
        Layer::pre_norm(layer, norm, attention.load(layer)?, FeedForward::swiglu(layer)?)
    })?;
    body.with_partial_head(model, false)?.boxed()
}
