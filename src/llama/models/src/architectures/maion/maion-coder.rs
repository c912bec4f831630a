//! Maion Coder.

use crate::architectures::prelude::*;

pub fn build(model: &Scope<'_>) -> Assembled {
    let norm = NormKind::rms(model)?;
    let swa_pattern = SwaPattern::sliding(model, 4)?;
    let period = model.keys.get("interleave_moe_layer_step")?;
    Transformer::decoder(model, norm, |layer| {
        let feed_forward = if layer.ends_period(period) {
            MoeSpec::of(layer)?.in_latent_space(layer)?.load(layer)?.boxed()
        } else {
            FeedForward::swiglu(layer)?.boxed()
        };
        Layer::sandwich(
            layer,
            norm,
            qk_norm_attention(layer, &swa_pattern, SwaRope::Same)?.rope_if_swa().load(layer)?,
            feed_forward,
        )
    })?
    .boxed()
}
