//! EuroBERT.

use super::bert::uncached;
use crate::architectures::prelude::*;

pub fn build(model: &Scope<'_>) -> Assembled {
    let norm = NormKind::rms(model)?;
    Transformer::encoder(model, norm, |layer| {
        Layer::pre_norm(
            layer,
            norm,
            uncached(AttentionSpec::rotary(layer, Neox)?).load(layer)?,
            FeedForward::swiglu(layer)?,
        )
    })?
    .boxed()
}
