//! SmolLM3: every fourth layer has no RoPE.

use crate::architectures::prelude::*;

pub fn build(model: &Scope<'_>) -> Assembled {
    dense_decoder(model, |layer, _| Ok(AttentionSpec::rotary(layer, Normal)?.rope_if(!layer.ends_period(4))))?.boxed()
}
