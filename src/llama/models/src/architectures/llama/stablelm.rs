//! StableLM.

use crate::architectures::prelude::*;

/// The 12B model has norms on its heads, and its branches side by side.
pub fn build(model: &Scope<'_>) -> Assembled {
    let norm = NormKind::layer(model)?;
    Transformer::decoder(model, norm, |layer| {
        let head_norm = layer.has("attn_q_norm.weight").then_some((norm, QkNorm::EachHead));
        let attention = AttentionSpec { norm: head_norm, ..AttentionSpec::rotary(layer, Neox)? }.load(layer)?;
        Ok(if layer.offers("ffn_norm.weight") {
            Layer::pre_norm(layer, norm, attention, FeedForward::swiglu(layer)?)?.boxed()
        } else {
            Parallel::load(layer, norm, attention, FeedForward::swiglu(layer)?)?.boxed()
        })
    })?
    .boxed()
}
