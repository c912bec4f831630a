//! Maple: SWA and MoE.

use crate::architectures::prelude::*;

pub fn build(model: &Scope<'_>) -> Assembled {
    let swa_pattern = SwaPattern::sliding(model, 4)?;
    qk_norm_moe_decoder(model, |layer, attention| {
        let activation = Activation::silu_within(layer, "swiglu_clamp_exp", Activation::ClampedSilu)?;
        let attention = attention.with_swa(layer, swa_pattern.at(layer), SwaRope::Trained)?.rope_if_swa();
        Ok((attention, MoeSpec::of(layer)?.activated(activation)))
    })
}
