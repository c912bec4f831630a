//! Tencent's Hunyuan before version 3, in which QK-norm comes after RoPE.

use crate::architectures::prelude::*;

fn attention(layer: &Scope<'_>, norm: NormKind, mode: RopeMode) -> Result<AttentionSpec> {
    Ok(AttentionSpec { norm: Some((norm, QkNorm::HeadAfterRope)), ..AttentionSpec::rotary(layer, mode)? })
}

fn hunyuan_dense(model: &Scope<'_>, mode: RopeMode) -> Assembled {
    // NTK-aware scaling: the context is extended by raising the frequency base.
    let alpha = model.keys.optional::<f32>("rope.scaling.alpha")?.filter(|&it| it > 0.0);
    let head_dim = model.hparams.head_dim_k as f32;
    model.set_rope_defaults(RopeRequest {
        freq_base: alpha.map(|alpha| model.hparams.rope_freq_base * alpha.powf(head_dim / (head_dim - 2.0))),
        ..RopeRequest::default()
    });
    dense_decoder(model, |layer, norm| attention(layer, norm, mode))?.boxed()
}

pub fn build_dense(model: &Scope<'_>) -> Assembled {
    hunyuan_dense(model, Neox)
}

pub fn build_vl(model: &Scope<'_>) -> Assembled {
    hunyuan_dense(model, Neox.or_mrope(model)?)
}

pub fn build_moe(model: &Scope<'_>) -> Assembled {
    let norm = NormKind::rms(model)?;
    Transformer::decoder(model, norm, |layer| {
        let experts = MoeSpec::of(layer)?.with_shared(layer)?;
        Layer::pre_norm(layer, norm, attention(layer, norm, Neox)?.load(layer)?, experts.load(layer)?)
    })?
    .boxed()
}
