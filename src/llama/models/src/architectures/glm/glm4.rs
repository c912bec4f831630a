//! GLM 4, and as `glm4moe` GLM 4.5 and 4.6.

use crate::architectures::prelude::*;

pub fn build(model: &Scope<'_>) -> Assembled {
    let norm = NormKind::rms(model)?;
    let mode = Normal.or_mrope(model)?;

    Transformer::decoder(model, norm, |layer| {
        Layer::sandwich(
            layer,
            norm,
            AttentionSpec::rotary(layer, mode)?.load(layer)?,
            FeedForward::fused_swiglu(layer)?,
        )
    })?
    .boxed()
}

pub fn build_moe(model: &Scope<'_>) -> Assembled {
    let norm = NormKind::rms(model)?;
    let mode = Neox.or_mrope(model)?;

    Transformer::decoder(model, norm, |layer| {
        layer.ignore(&["ffn_norm.weight"]);
        let head_norm = layer.offers("attn_q_norm.weight").then_some((norm, QkNorm::Head));
        let attention = AttentionSpec { norm: head_norm, ..AttentionSpec::rotary(layer, mode)? }.load(layer)?;
        Layer::pre_norm(layer, norm, attention, MoeSpec::from_file(layer, Gating::Sigmoid)?.load_or_dense(layer)?)
    })?
    .boxed()
}
