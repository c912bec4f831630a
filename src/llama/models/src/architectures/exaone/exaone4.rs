//! EXAONE 4 and `exaone-moe`. With sliding-window attention, only the SWA layers apply RoPE.

use crate::architectures::prelude::*;

/// Only the 32B model, which has 64 layers, has SWA.
pub fn build(model: &Scope<'_>) -> Assembled {
    let norm = NormKind::rms(model)?;
    let size = SwaPattern::size(model, 4096)?;
    let swa = if model.hparams.n_layer == 64 { size } else { None };
    let swa_pattern = SwaPattern::new(model, swa.map(Swa::Sliding), 4, false)?;
    Transformer::decoder(model, norm, |layer| {
        let spec =
            AttentionSpec::rotary(layer, Neox)?.normed(norm).with_swa(layer, swa_pattern.at(layer), SwaRope::Same)?;
        let spec = if swa.is_some() { spec.rope_if_swa() } else { spec };
        Layer::norm_after(layer, norm, spec.load(layer)?, FeedForward::swiglu(layer)?)
    })?
    .boxed()
}

pub fn build_moe(model: &Scope<'_>) -> Assembled {
    let norm = NormKind::rms(model)?;
    let swa_pattern = SwaPattern::sliding(model, 4)?;
    Transformer::decoder(model, norm, |layer| {
        let spec =
            AttentionSpec::rotary(layer, Neox)?.normed(norm).with_swa(layer, swa_pattern.at(layer), SwaRope::Same)?;
        let experts = MoeSpec::from_file(layer, Gating::Sigmoid)?.load_or_dense(layer)?;
        Layer::pre_norm(layer, norm, spec.rope_if_swa().load(layer)?, experts)
    })?
    .boxed()
}
