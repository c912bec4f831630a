//! Ai2's OLMo, OLMo 2 and OLMoE.

use crate::architectures::prelude::*;

/// Its norms have no weights.
pub fn build(model: &Scope<'_>) -> Assembled {
    let norm = NormKind::layer(model)?.bare();
    let clamp = model.keys.or("attention.clamp_kqv", 0.0)?;
    let body = Transformer::bare(model, |layer| {
        let attention = AttentionSpec { clamp, ..AttentionSpec::rotary(layer, Normal)? }.load(layer)?;
        Ok(Layer::new(Residual::pre_norm(norm, attention), Residual::pre_norm(norm, FeedForward::swiglu(layer)?)))
    })?;
    Transformer { norm: Some(norm), ..body }.with_head(model)?.boxed()
}

fn attention(layer: &Scope<'_>, norm: NormKind) -> Result<AttentionSpec> {
    Ok(AttentionSpec { norm: Some((norm, QkNorm::Row)), ..AttentionSpec::rotary(layer, Neox)? })
}

/// OLMo 2, and with SWA OLMo 3.
pub fn build_v2(model: &Scope<'_>) -> Assembled {
    let norm = NormKind::rms(model)?;
    let swa_pattern = SwaPattern::sliding(model, 4)?;
    Transformer::decoder(model, norm, |layer| {
        let spec = attention(layer, norm)?.with_swa(layer, swa_pattern.at(layer), SwaRope::Plain)?;
        let spec = AttentionSpec { rope: spec.rope.map(|rope| Rope { base: None, ..rope }), ..spec };
        Layer::norm_after(layer, norm, spec.load(layer)?, FeedForward::swiglu(layer)?)
    })?
    .boxed()
}

pub fn build_moe(model: &Scope<'_>) -> Assembled {
    let norm = NormKind::rms(model)?;
    Transformer::decoder(model, norm, |layer| {
        let experts =
            MoeSpec { router: RouterSpec { normalize: false, ..RouterSpec::of(layer) }, ..MoeSpec::of(layer)? };
        Layer::pre_norm(layer, norm, attention(layer, norm)?.load(layer)?, experts.load(layer)?)
    })?
    .boxed()
}
