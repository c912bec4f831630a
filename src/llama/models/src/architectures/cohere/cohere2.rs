//! Command R7B and its successors, which add SWA.

use super::command_r::with_logit_scale;
use crate::architectures::prelude::*;

pub fn build(model: &Scope<'_>) -> Assembled {
    let norm = NormKind::layer(model)?;
    let swa_pattern = SwaPattern::sliding(model, 4)?;
    let decoder = Transformer::decoder(model, norm, |layer| {
        let attention = AttentionSpec::rotary(layer, Normal)?.with_swa(layer, swa_pattern.at(layer), SwaRope::Same)?;
        Parallel::load(layer, norm, attention.rope_if_swa().load(layer)?, FeedForward::swiglu(layer)?)
    })?;
    with_logit_scale(model, decoder)
}

pub fn build_moe(model: &Scope<'_>) -> Assembled {
    let norm =
        NormKind::rms(model).ok().filter(|norm| norm.epsilon() != 0.0).map_or_else(|| NormKind::layer(model), Ok)?;
    let swa_pattern = SwaPattern::new(model, SwaPattern::size(model, 0)?.map(Swa::Sliding), 4, true)?;
    let decoder = Transformer::decoder(model, norm, |layer| {
        let swa = swa_pattern.at(layer);
        let routed = MoeSpec::present(layer)?;
        let attention = AttentionSpec::rotary(layer, Normal)?.with_swa(layer, swa, SwaRope::Same)?;
        let experts = MoeSpec::from_file(layer, Gating::Sigmoid)?;
        let average = times(if routed && experts.shared.is_some() { 0.5 } else { 1.0 });
        let attention = attention.rope_if(swa.is_some() || !routed || model.is_mtp()).load(layer)?;
        Parallel::load(layer, norm, attention, (experts.load_or_dense(layer)?, average))
    })?;
    with_logit_scale(model, decoder)
}
