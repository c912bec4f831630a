//! Gemma 2: SWA in every other layer, soft caps, and a norm on both sides of each branch.

use super::gemma::{embedding_scale, score_scale};
use crate::architectures::prelude::*;

pub fn build(model: &Scope<'_>) -> Assembled {
    let norm = NormKind::rms(model)?;
    let scale = score_scale(model.hparams, 46);
    let swa_pattern = SwaPattern::new(model, SwaPattern::size(model, 4096)?.map(Swa::Sliding), 2, false)?;
    let soft_cap = model.keys.or("attn_logit_softcapping", 50.0)?;
    model.ignore(&["output.weight"]);
    let mut decoder = Transformer::decoder(model, norm, |layer| {
        let attention = AttentionSpec { scale, soft_cap, ..AttentionSpec::rotary(layer, Neox)? };
        let attention = attention.with_swa(layer, swa_pattern.at(layer), SwaRope::Trained)?;
        Layer::sandwich(layer, norm, attention.load(layer)?, FeedForward::geglu(layer)?)
    })?;
    decoder.embedding.scale = embedding_scale(model);
    decoder.capped(model, 30.0)?.boxed()
}
