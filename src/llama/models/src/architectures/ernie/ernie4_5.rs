//! Baidu's ERNIE 4.5.

use crate::architectures::prelude::*;

pub fn build(model: &Scope<'_>) -> Assembled {
    for index in 0..model.hparams.n_layer {
        model.layer(index).ignore(&["attn_output.bias"]);
    }
    plain_decoder(model, Normal)
}

pub fn build_moe(model: &Scope<'_>) -> Assembled {
    let norm = NormKind::rms(model)?;
    Transformer::decoder(model, norm, |layer| {
        layer.ignore(&["attn_output.bias"]);
        let router = RouterSpec { selection_bias: Bias::Optional, ..RouterSpec::of(layer) };
        let experts = MoeSpec { router, ..MoeSpec::from_file(layer, Gating::Softmax)? };
        Layer::pre_norm(layer, norm, AttentionSpec::rotary(layer, Normal)?.load(layer)?, experts.load_or_dense(layer)?)
    })?
    .boxed()
}
