//! DeepSeekMoE, the first version.

use crate::architectures::prelude::*;

pub fn build(model: &Scope<'_>) -> Assembled {
    let norm = NormKind::rms(model)?;
    let scale = model.keys.factor("expert_weights_scale")?;
    Transformer::decoder(model, norm, |layer| {
        let router = RouterSpec { normalize: false, scale, ..RouterSpec::of(layer) };
        let experts = MoeSpec { router, ..MoeSpec::from_file(layer, Gating::Softmax)? };
        Layer::pre_norm(layer, norm, AttentionSpec::rotary(layer, Normal)?.load(layer)?, experts.load_or_dense(layer)?)
    })?
    .boxed()
}
