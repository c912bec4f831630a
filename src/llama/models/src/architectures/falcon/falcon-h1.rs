//! Falcon-H1.

use crate::architectures::prelude::*;

/// Every layer has both mixers, side by side.
pub fn build(model: &Scope<'_>) -> Assembled {
    let norm = NormKind::rms(model)?;
    model.ignore(&["rope_freqs.weight"]);
    Transformer::decoder(model, norm, |layer| {
        layer.ignore(&["attn_output.bias"]);
        let attention = AttentionSpec::rotary(layer, Neox)?.load(layer)?;
        let mamba = Mamba2::load(layer, norm)?;
        let both = step(move |builder, x| attention.forward(builder, x) + mamba.forward(builder, x));
        let feed_forward = FeedForwardSpec { bias: Bias::Optional, ..FeedForwardSpec::of(layer) }.load(layer)?;
        Ok(Layer::new(
            Residual::pre_norm(norm.named(layer, "attn_norm")?, both),
            Residual::pre_norm(norm.named(layer, "ffn_norm")?, feed_forward),
        ))
    })?
    .boxed()
}
