//! Qwen 2 and 2.5, with their vision and MoE variants.

use crate::architectures::prelude::*;

pub fn build(model: &Scope<'_>) -> Assembled {
    plain_decoder(model, Neox)
}

pub fn build_vl(model: &Scope<'_>) -> Assembled {
    model.ignore(&["output.bias"]);
    plain_decoder(model, RopeMode::MRope)
}

pub fn build_moe(model: &Scope<'_>) -> Assembled {
    let norm = NormKind::rms(model)?;
    Transformer::decoder(model, norm, |layer| {
        let router = RouterSpec { normalize: false, ..RouterSpec::of(layer) };
        let experts = MoeSpec { router, shared_gate: true, ..MoeSpec::of(layer)?.with_shared(layer)? };
        Layer::pre_norm(layer, norm, AttentionSpec::rotary(layer, Neox)?.load(layer)?, experts.load(layer)?)
    })?
    .boxed()
}
