//! Xiaomi's MiMo V2.

use crate::architectures::prelude::*;

pub fn build(model: &Scope<'_>) -> Assembled {
    let norm = NormKind::rms(model)?;
    let swa_pattern = SwaPattern::sliding(model, 6)?;
    let value_scale = model.keys.factor("attention.value_scale")?;
    let decoder = Transformer::decoder(model, norm, |layer| {
        layer.ignore(&["attn_q.bias", "attn_k.bias", "attn_v.bias"]);
        let attention = AttentionSpec::rotary(layer, Neox)?.with_swa(layer, swa_pattern.at(layer), SwaRope::Local)?;
        let router = RouterSpec { gating: Gating::Sigmoid, selection_bias: Bias::Optional, ..RouterSpec::of(layer) };
        let experts = if model.is_mtp() {
            FeedForward::swiglu(layer)?.boxed()
        } else {
            moe_or_dense_ignoring_unused(layer, MoeSpec { router, ..MoeSpec::of(layer)? })?
        };
        Layer::pre_norm(
            layer,
            norm,
            (AttentionSpec { sinks: true, ..attention }.load(layer)?, times(value_scale)),
            experts,
        )
    })?;
    Transformer { hands_over_early: true, ..decoder }.boxed()
}
