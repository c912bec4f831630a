//! Domyn Edge.

use crate::architectures::prelude::*;

/// The norm of its queries has no weights.
pub fn build(model: &Scope<'_>) -> Assembled {
    let norm = NormKind::rms(model)?;
    let swa_pattern = SwaPattern::sliding(model, 4)?;
    Transformer::decoder(model, norm, |layer| {
        let has_rope = layer.setting("attention.rope_pattern")?.unwrap_or(true);
        let spec =
            AttentionSpec { norm: None, ..qk_norm_attention(layer, &swa_pattern, SwaRope::Same)?.rope_if(has_rope) };
        let mut attention = spec.load(layer)?;
        attention.head_steps[0].prepend(norm);
        attention.head_steps[1].prepend(norm.load(layer, "attn_k_norm", spec.head_dim_k)?);
        Layer::sandwich(layer, norm, attention, FeedForward::swiglu(layer)?)
    })?
    .boxed()
}
