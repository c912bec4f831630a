//! MiniMax M2.

use crate::architectures::prelude::*;

pub fn build(model: &Scope<'_>) -> Assembled {
    let norm = NormKind::rms(model)?;
    Transformer::decoder(model, norm, |layer| {
        let attention = AttentionSpec { norm: Some((norm, QkNorm::Row)), ..AttentionSpec::rotary(layer, Neox)? };
        let router = RouterSpec { gating: Gating::Sigmoid, selection_bias: Bias::Required, ..RouterSpec::of(layer) };
        let experts = MoeSpec { router: router.gated_by_file(layer)?, ..MoeSpec::of(layer)? };
        Layer::pre_norm(layer, norm, attention.load(layer)?, experts.load(layer)?)
    })?
    .boxed()
}
