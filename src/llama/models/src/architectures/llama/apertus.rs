//! Apertus: QK-norm, and an FFN with xIELU.

use crate::architectures::prelude::*;

pub fn build(model: &Scope<'_>) -> Assembled {
    let norm = NormKind::rms(model)?;
    Transformer::decoder(model, norm, |layer| {
        layer.ignore(&["attn_q_norm.bias", "attn_k_norm.bias"]);
        let setting = |key| layer.setting(key)?.ok_or_else(|| anyhow::anyhow!("the key '{key}' is missing"));
        let xielu =
            [setting("xielu.alpha_n")?, setting("xielu.alpha_p")?, setting("xielu.beta")?, setting("xielu.eps")?];
        let feed_forward =
            FeedForwardSpec { bias: Bias::Unusual, ..FeedForwardSpec::ungated(layer, Activation::Xielu(xielu)) };
        Layer::pre_norm(
            layer,
            norm,
            AttentionSpec::rotary(layer, Neox)?.normed(norm).load(layer)?,
            feed_forward.load(layer)?,
        )
    })?
    .boxed()
}
