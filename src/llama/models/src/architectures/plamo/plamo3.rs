//! PLaMo 3.

use crate::architectures::prelude::*;

pub fn build(model: &Scope<'_>) -> Assembled {
    let norm = NormKind::rms(model)?;
    let swa_pattern = SwaPattern::sliding(model, 8)?;
    Transformer::decoder(model, norm, |layer| {
        let spec = AttentionSpec {
            fused: true,
            bias: Bias::Unusual,
            ..qk_norm_attention(layer, &swa_pattern, SwaRope::Local)?
        };
        Layer::sandwich(layer, norm, spec.load(layer)?, FeedForward::fused_swiglu(layer)?)
    })?
    .boxed()
}
