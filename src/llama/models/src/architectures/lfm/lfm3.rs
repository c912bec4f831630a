//! LFM3: short convolutions, and gated attention with SWA.

use super::lfm2::short_convolution;
use crate::architectures::prelude::*;

pub fn build(model: &Scope<'_>) -> Assembled {
    let norm = NormKind::rms(model)?;
    let swa_pattern = SwaPattern::sliding(model, 0)?;
    // A decision model reads a batch at once, and its SWA layers stay causal.
    if !model.hparams.causal {
        model.disable_memory();
        model.set_non_causal_layers(NonCausalLayers::Full);
    }
    Transformer::decoder(model, norm, |layer| {
        let mixer = if is_attention_layer(layer) {
            let spec = AttentionSpec::rotary(layer, Neox)?.normed(norm).gated(GateSpan::Head);
            spec.with_swa(layer, swa_pattern.at(layer), SwaRope::Local)?.load(layer)?.boxed()
        } else {
            short_convolution(layer, false)?
        };
        let mut block = Layer::pre_norm(layer, norm, mixer, FeedForward::swiglu(layer)?)?;
        block.mixing[0].after = norm.if_present(layer, "post_attention_norm")?;
        block.pointwise[0].after = norm.if_present(layer, "post_ffw_norm")?;
        Ok(block)
    })?
    .boxed()
}
