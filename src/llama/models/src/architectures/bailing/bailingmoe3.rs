//! Ling 3: KDA layers between gated MLA layers.

use crate::architectures::prelude::*;

pub fn build(model: &Scope<'_>) -> Assembled {
    let norm = NormKind::rms(model)?;
    let mode = Normal.or_mrope(model)?;
    model.ignore_scales("output");
    Transformer::decoder(model, norm, |layer| {
        layer.ignore_scales("attn_q attn_gate attn_output");
        let mixer = if is_attention_layer(layer) || model.is_mtp() {
            let spec = MlaSpec::of(layer, norm, Some(Rope::load(layer, mode)?))?;
            let mut attention = spec.load(layer)?;
            attention.gate = Some(sigmoid_gate(layer, spec.n_head)?);
            attention.boxed()
        } else {
            kda(layer, norm, KdaGates::FullRank)?.boxed()
        };
        Layer::pre_norm(
            layer,
            norm,
            mixer,
            clamped_feed_forward(layer, Activation::SiluThenClamped, "swiglu_clamp_shexp")?,
        )
    })?
    .boxed()
}
