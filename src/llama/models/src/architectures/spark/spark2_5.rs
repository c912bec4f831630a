//! Spark 2.5: gated attention with SWA.

use crate::architectures::prelude::*;

pub fn build(model: &Scope<'_>) -> Assembled {
    let norm = NormKind::rms(model)?;
    let swa_pattern = SwaPattern::sliding(model, 4)?;
    Transformer::decoder(model, norm, |layer| {
        let spec = AttentionSpec::rotary(layer, Neox)?.gated(GateSpan::Head).with_swa(
            layer,
            swa_pattern.at(layer),
            SwaRope::Trained,
        )?;
        Layer::pre_norm(layer, norm, spec.load(layer)?, FeedForward::geglu(layer)?)
    })?
    .boxed()
}
