//! DeepSeek V2 and V3: MLA and MoE. Kimi K2 and GLM 4.7 Flash are `deepseek2` too.

use crate::architectures::prelude::*;

pub fn mla_decoder(model: &Scope<'_>, yarn_all_in_scores: bool) -> Assembled {
    let hparams = model.hparams;
    let norm = NormKind::rms(model)?;
    let temperature = Temperature::load(model)?;
    let yarn_log_mul = Some(yarn_log_multiplier(model, yarn_all_in_scores)?);

    // The first files of GLM 4.7 Flash name no gating.
    let gating =
        if matches!(hparams.n_layer, 47 | 48) && hparams.n_vocab == 154880 { Gating::Sigmoid } else { Gating::Softmax };
    Transformer::decoder(model, norm, |layer| {
        let spec = MlaSpec { yarn_log_mul, ..MlaSpec::of(layer, norm, Some(Rope::load(layer, Normal)?))? };
        let mut attention = spec.load(layer)?;
        attention.query_steps.push(temperature);
        Layer::pre_norm(layer, norm, attention, MoeSpec::from_file(layer, gating)?.load_or_dense(layer)?)
    })?
    .boxed()
}

pub fn build(model: &Scope<'_>) -> Assembled {
    mla_decoder(model, true)
}
