//! BitNet b1.58.

use crate::architectures::prelude::*;

/// Ternary weights, with one more norm before the last matrix of each branch.
pub fn build(model: &Scope<'_>) -> Assembled {
    let norm = NormKind::rms(model)?;
    model.ignore(&["output.weight"]);
    Transformer::decoder(model, norm, |layer| {
        let spec = AttentionSpec { bias: Bias::Unusual, ..AttentionSpec::rotary(layer, Neox)? };
        let mut attention = spec.load(layer)?;
        let mut feed_forward = FeedForward::swiglu(layer)?;
        attention.attn_out_steps.push(norm.named(layer, "attn_sub_norm")?);
        feed_forward.inner.push(norm.load(layer, "ffn_sub_norm", layer.of(&model.hparams.n_ff))?);
        Layer::pre_norm(layer, norm, attention, feed_forward)
    })?
    .boxed()
}
