//! Xing 4.0: MLA and MoE with hyper-connections.

use crate::architectures::prelude::*;

pub fn build(model: &Scope<'_>) -> Assembled {
    let norm = NormKind::rms(model)?;
    let yarn_log_mul = Some(yarn_log_multiplier(model, false)?);
    model.ignore_scales("output");
    let decoder = Transformer::decoder(model, norm, |layer| {
        let spec = MlaSpec { yarn_log_mul, ..MlaSpec::of(layer, norm, Some(Rope::load(layer, Normal)?))? };
        let experts = MoeSpec::from_file(layer, Gating::Softmax)?.load_or_dense(layer)?;
        hyper_connected_layer(layer, norm, HcMixing::Transposed, spec.load(layer)?, experts)
    })?;
    with_averaged_streams(model, decoder)
}
