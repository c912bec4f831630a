//! Ant Group's Ling 1 and 2.

use crate::architectures::prelude::*;

pub fn build(model: &Scope<'_>) -> Assembled {
    let norm = NormKind::rms(model)?;
    let head_dim = model.hparams.n_rot;
    Transformer::decoder(model, norm, |layer| {
        let attention =
            AttentionSpec { head_dim_k: head_dim, head_dim_v: head_dim, ..AttentionSpec::rotary(layer, Normal)? };
        let experts = MoeSpec::from_file(layer, Gating::Softmax)?;
        let router = RouterSpec { gating: Gating::Softmax, selection_bias: Bias::Unusual, ..experts.router };
        Layer::pre_norm(layer, norm, attention.load(layer)?, MoeSpec { router, ..experts }.load(layer)?)
    })?
    .boxed()
}

pub fn build_v2(model: &Scope<'_>) -> Assembled {
    moe_decoder(model, Gating::Sigmoid)
}
