//! TII's Falcon.

use crate::architectures::prelude::*;

/// The larger models have a second norm, which is attention's.
pub fn build(model: &Scope<'_>) -> Assembled {
    let norm = NormKind::layer(model)?;
    Transformer::decoder(model, norm, |layer| {
        let attention = AttentionSpec { fused: true, bias: Bias::Unusual, ..AttentionSpec::rotary(layer, Neox)? };
        let feed_forward = FeedForwardSpec { bias: Bias::Unusual, ..FeedForwardSpec::ungated(layer, Activation::Gelu) };
        let one = Parallel::load(layer, norm, attention.load(layer)?, feed_forward.load(layer)?)?;
        Ok(match norm.if_present(layer, "attn_norm_2")? {
            Some(own) => Parallel { norm: own, second_norm: Some(one.norm), ..one },
            None => one,
        })
    })?
    .boxed()
}
