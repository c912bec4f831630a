//! GLM 5 Next: KDA layers between sparse MLA layers, with hyper-connections.

use crate::architectures::prelude::*;

pub fn build(model: &Scope<'_>) -> Assembled {
    let norm = NormKind::rms(model)?;
    model.ignore_scales("output");
    let decoder = Transformer::decoder(model, norm, |layer| {
        layer.ignore_scales("attn_output");
        let mixer = if is_attention_layer(layer) {
            let spec = MlaSpec::of(layer, norm, None)?;
            let mut attention = spec.load(layer)?;
            make_sparse(layer, &mut attention, || PooledIndexer::gated(layer, spec.q_lora_rank))?;
            attention.boxed()
        } else {
            kda(layer, norm, KdaGates::BoundedLowRank)?.boxed()
        };
        let feed_forward = clamped_feed_forward(layer, Activation::ClampedSilu, shared_clamp_key(layer)?)?;
        hyper_connected_layer(layer, norm, HcMixing::Stochastic, mixer, feed_forward)
    })?;
    with_averaged_streams(model, decoder)
}
