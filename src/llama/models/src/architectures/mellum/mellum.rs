//! JetBrains' Mellum.

use crate::architectures::prelude::*;

pub fn build(model: &Scope<'_>) -> Assembled {
    let swa_pattern = SwaPattern::sliding(model, 4)?;
    let normalize = model.keys.or("expert_weights_norm", true)?;
    qk_norm_moe_decoder(model, |layer, attention| {
        let router = RouterSpec { normalize, ..RouterSpec::of(layer) }.gated_by_file(layer)?;
        Ok((
            attention.with_swa(layer, swa_pattern.at(layer), SwaRope::Plain)?,
            MoeSpec { router, ..MoeSpec::of(layer)? },
        ))
    })
}
