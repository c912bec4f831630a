//! Moonshot's Kimi Linear: KDA layers between MLA layers without RoPE.

use crate::architectures::prelude::*;

pub fn build(model: &Scope<'_>) -> Assembled {
    let norm = NormKind::rms(model)?;
    model.ignore_scales("output");
    Transformer::decoder(model, norm, |layer| {
        layer.ignore_scales("attn_q");
        let mixer = if is_attention_layer(layer) {
            MlaSpec::of(layer, norm, None)?.load(layer)?.boxed()
        } else {
            kda(layer, norm, KdaGates::LowRank)?.boxed()
        };
        let spec = MoeSpec::from_file(layer, Gating::Sigmoid)?;
        let experts = MoeSpec { router: RouterSpec { normalize: true, ..spec.router }, ..spec };
        Layer::pre_norm(layer, norm, mixer, experts.load_or_dense(layer)?)
    })?
    .boxed()
}
