//! AI21's Jamba: Mamba layers between attention layers, with MoE.

use crate::architectures::prelude::*;

pub fn build(model: &Scope<'_>) -> Assembled {
    let norm = NormKind::rms(model)?;
    Transformer::decoder(model, norm, |layer| {
        let mixer = if is_attention_layer(layer) {
            AttentionSpec::of(layer).load(layer)?.boxed()
        } else {
            Mamba::load(layer, norm, true)?.boxed()
        };
        let router = RouterSpec { normalize: false, ..RouterSpec::of(layer) };
        Layer::pre_norm(layer, norm, mixer, MoeSpec { router, ..MoeSpec::of(layer)? }.load_or_dense(layer)?)
    })?
    .boxed()
}
