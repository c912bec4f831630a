//! Tencent's Hunyuan. Before version 3, the norms on the heads come after RoPE.

use super::prelude::*;

pub const ALL: Family = &[
    ("hunyuan-dense", |model| hunyuan_dense(model, Neox)),
    ("hunyuan_vl", |model| hunyuan_dense(model, Neox.unless_sectioned(model)?)),
    ("hunyuan-moe", hunyuan_experts),
    ("hy_v3", |model| super::routed::routed(model, Neox, true, Gating::Sigmoid)),
];

fn attention(layer: &Scope<'_>, norm: NormKind, mode: RopeMode) -> Result<AttentionSpec> {
    Ok(AttentionSpec { norm: Some((norm, NormSpan::TurnedHead)), ..AttentionSpec::rotary(layer, mode)? })
}

fn hunyuan_dense(model: &Scope<'_>, mode: RopeMode) -> Assembled {
    // The context is stretched by raising the base.
    let (alpha, size) =
        (model.keys.optional::<f32>("rope.scaling.alpha")?.filter(|&it| it > 0.0), model.hparams.head_dim_k as f32);
    model.set_rope_defaults(RopeRequest {
        freq_base: alpha.map(|alpha| model.hparams.rope_freq_base * alpha.powf(size / (size - 2.0))),
        ..RopeRequest::default()
    });
    super::llama::dense(model, |layer, norm| attention(layer, norm, mode))?.boxed()
}

fn hunyuan_experts(model: &Scope<'_>) -> Assembled {
    let norm = NormKind::rms(model)?;
    Transformer::decoder(model, norm, |layer| {
        let experts = ExpertsSpec::of(layer)?.with_shared(layer)?;
        Layer::pre_norm(layer, norm, attention(layer, norm, Neox)?.load(layer)?, experts.load(layer)?)
    })?
    .boxed()
}
