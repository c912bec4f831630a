//! Ai2's OLMo.

use super::prelude::*;

pub const ALL: Family = &[("olmo", olmo), ("olmo2", olmo2), ("olmoe", olmoe)];

/// Its norms have no weights.
fn olmo(model: &Scope<'_>) -> Assembled {
    let (norm, clamp) = (NormKind::layer(model)?.bare(), model.keys.or("attention.clamp_kqv", 0.0)?);
    let body = Transformer::bare(model, |layer| {
        let attention = AttentionSpec { clamp, ..AttentionSpec::rotary(layer, Normal)? }.load(layer)?;
        Ok(Layer::new(Residual::pre_norm(norm, attention), Residual::pre_norm(norm, FeedForward::swiglu(layer)?)))
    })?;
    Transformer { norm: Some(norm), ..body }.with_head(model)?.boxed()
}

fn attention(layer: &Scope<'_>, norm: NormKind) -> Result<AttentionSpec> {
    Ok(AttentionSpec { norm: Some((norm, NormSpan::Row)), ..AttentionSpec::rotary(layer, Neox)? })
}

/// OLMo 2, and with windows OLMo 3.
fn olmo2(model: &Scope<'_>) -> Assembled {
    let (norm, windows) = (NormKind::rms(model)?, Windows::sliding(model, 4)?);
    Transformer::decoder(model, norm, |layer| {
        let spec = attention(layer, norm)?.within(layer, windows.at(layer), WindowRope::Plain)?;
        let spec = AttentionSpec { rope: spec.rope.map(|rope| Rope { base: None, ..rope }), ..spec };
        Layer::norm_after(layer, norm, spec.load(layer)?, FeedForward::swiglu(layer)?)
    })?
    .boxed()
}

fn olmoe(model: &Scope<'_>) -> Assembled {
    let norm = NormKind::rms(model)?;
    Transformer::decoder(model, norm, |layer| {
        let experts =
            ExpertsSpec { router: RouterSpec { normalize: false, ..RouterSpec::of(layer) }, ..ExpertsSpec::of(layer)? };
        Layer::pre_norm(layer, norm, attention(layer, norm)?.load(layer)?, experts.load(layer)?)
    })?
    .boxed()
}
