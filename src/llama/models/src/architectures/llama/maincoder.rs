//! Maincoder: QK-norm after RoPE.

use crate::architectures::prelude::*;

pub fn build(model: &Scope<'_>) -> Assembled {
    let attention = |layer: &Scope<'_>, norm| {
        Ok(AttentionSpec { norm: Some((norm, QkNorm::HeadAfterRope)), ..AttentionSpec::rotary(layer, Normal)? })
    };
    dense_decoder(model, attention)?.boxed()
}
