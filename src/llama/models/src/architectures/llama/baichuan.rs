//! Baichuan.

use crate::architectures::prelude::*;

/// The 7B model, of 32 layers, has RoPE. The 13B, of 40, has ALiBi.
pub fn build(model: &Scope<'_>) -> Assembled {
    let has_rope = model.hparams.n_layer == 32;
    let max_bias = if model.hparams.n_layer == 40 { 8.0 } else { 0.0 };
    dense_decoder(model, |layer, _| {
        Ok(AttentionSpec { max_bias, ..AttentionSpec::rotary(layer, Normal)?.rope_if(has_rope) })
    })?
    .boxed()
}
