//! Cohere's Command R: attention and the FFN read one norm, in parallel.

use crate::architectures::prelude::*;

pub fn with_logit_scale(model: &Scope<'_>, decoder: Transformer) -> Assembled {
    Transformer { logit_scale: model.keys.factor("logit_scale")?, ..decoder }.boxed()
}

pub fn build(model: &Scope<'_>) -> Assembled {
    let norm = NormKind::layer(model)?;
    let decoder = Transformer::decoder(model, norm, |layer| {
        let head_norm = layer.has("attn_q_norm.weight").then_some((norm, QkNorm::EachHead));
        let attention = AttentionSpec { norm: head_norm, ..AttentionSpec::rotary(layer, Normal)? };
        Parallel::load(layer, norm, attention.load(layer)?, FeedForward::swiglu(layer)?)
    })?;
    with_logit_scale(model, decoder)
}
