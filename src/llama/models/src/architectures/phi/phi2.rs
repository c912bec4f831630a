//! Microsoft's Phi-2.

use crate::architectures::prelude::*;

pub fn build(model: &Scope<'_>) -> Assembled {
    let norm = NormKind::layer(model)?;
    Transformer::decoder(model, norm, |layer| {
        let attention = AttentionSpec { output_bias: Bias::Required, ..AttentionSpec::rotary(layer, Neox)? };
        Parallel::load(
            layer,
            norm,
            attention.load(layer)?,
            FeedForwardSpec::ungated(layer, Activation::Gelu).load(layer)?,
        )
    })?
    .boxed()
}
