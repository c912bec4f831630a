//! Kolibri 1.

use crate::architectures::prelude::*;

pub fn build(model: &Scope<'_>) -> Assembled {
    let norm = NormKind::rms(model)?;
    let swa_pattern = SwaPattern::sliding(model, 4)?;
    Transformer::decoder(model, norm, |layer| {
        let mut experts = MoeSpec::from_file(layer, Gating::Sigmoid)?;
        experts.router.by_logits = true;
        experts.router.scale = 1.0;
        let spec = qk_norm_attention(layer, &swa_pattern, SwaRope::Same)?.rope_if_swa();
        Layer::sandwich(layer, norm, spec.load(layer)?, experts.load(layer)?)
    })?
    .boxed()
}
