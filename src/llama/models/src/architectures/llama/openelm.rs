//! Apple's OpenELM.

use crate::architectures::prelude::*;

pub fn build(model: &Scope<'_>) -> Assembled {
    dense_decoder(model, |layer, norm| {
        Ok(AttentionSpec { fused: true, ..AttentionSpec::rotary(layer, Neox)?.normed(norm) })
    })?
    .boxed()
}
