//! Zhipu's ChatGLM.

use crate::architectures::prelude::*;

pub fn build(model: &Scope<'_>) -> Assembled {
    let norm = NormKind::rms(model)?;
    Transformer::decoder(model, norm, |layer| {
        Layer::pre_norm(
            layer,
            norm,
            AttentionSpec::rotary(layer, Normal)?.load(layer)?,
            FeedForward::fused_swiglu(layer)?,
        )
    })?
    .boxed()
}
