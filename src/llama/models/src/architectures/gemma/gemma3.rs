//! Gemma 3: SWA in five layers of six, and QK-norm.

use super::gemma::{embedding_scale, score_scale};
use crate::architectures::prelude::*;

pub fn gemma3_body(model: &Scope<'_>, swa_pattern: &SwaPattern, cached: bool) -> Result<Transformer> {
    let norm = NormKind::rms(model)?;
    let scale = score_scale(model.hparams, 62);
    let mut body = Transformer::encoder(model, norm, |layer| {
        let attention = AttentionSpec { scale, cached, ..AttentionSpec::rotary(layer, Neox)?.normed(norm) };
        let attention = attention.with_swa(layer, swa_pattern.at(layer), SwaRope::Local)?;
        Layer::sandwich(layer, norm, attention.load(layer)?, FeedForward::geglu(layer)?)
    })?;
    body.embedding.token_scale = embedding_scale(model);
    body.pooler = Pooler::load(model, None)?;
    Ok(body)
}

pub fn build(model: &Scope<'_>) -> Assembled {
    gemma3_body(model, &SwaPattern::sliding(model, 6)?, true)?.with_head(model)?.capped(model, 0.0)?.boxed()
}
