//! openPangu Embedded.

use crate::architectures::prelude::*;

pub fn build(model: &Scope<'_>) -> Assembled {
    model.ignore(&["rope_freqs.weight", "rope_factors_long.weight", "rope_factors_short.weight"]);
    dense_decoder(model, |layer, _| {
        Ok(AttentionSpec { output_bias: Bias::Required, ..AttentionSpec::rotary(layer, Neox)? })
    })?
    .boxed()
}
