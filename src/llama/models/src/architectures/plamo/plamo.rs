//! Preferred Networks' PLaMo.

use crate::architectures::prelude::*;

pub fn build(model: &Scope<'_>) -> Assembled {
    let norm = NormKind::rms(model)?;
    Transformer::decoder(model, norm, |layer| {
        Parallel::load(layer, norm, AttentionSpec::rotary(layer, Neox)?.load(layer)?, FeedForward::swiglu(layer)?)
    })?
    .boxed()
}
