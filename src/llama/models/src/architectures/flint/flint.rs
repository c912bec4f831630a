//! Flint: SWA with attention sinks, and MoE.

use crate::architectures::prelude::*;

pub fn build(model: &Scope<'_>) -> Assembled {
    let swa_pattern = SwaPattern::sliding(model, 2)?;
    qk_norm_moe_decoder(model, |layer, attention| {
        let attention =
            AttentionSpec { sinks: true, ..attention }.with_swa(layer, swa_pattern.at(layer), SwaRope::Same)?;
        let has_rope = layer.setting("attention.rope_pattern")?.unwrap_or(true);
        Ok((attention.rope_if(has_rope), MoeSpec::from_file(layer, Gating::Sigmoid)?))
    })
}
