//! Laguna: gated attention with SWA, and MoE.

use crate::architectures::prelude::*;

pub fn build(model: &Scope<'_>) -> Assembled {
    let swa_pattern = SwaPattern::new(model, SwaPattern::size(model, 0)?.map(Swa::Sliding), 4, true)?;
    let ramp = RopeRequest::ramp(model.keys)?;
    model.set_rope_defaults(ramp);
    qk_norm_moe_decoder(model, |layer, attention| {
        let attention = AttentionSpec { gate: Some((Unary::SOFTPLUS, GateSpan::Head)), ..attention };
        Ok((
            attention.with_swa(layer, swa_pattern.at(layer), SwaRope::Plain)?,
            MoeSpec::from_file(layer, Gating::Sigmoid)?,
        ))
    })
}
