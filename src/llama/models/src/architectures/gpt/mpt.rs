//! MosaicML's MPT.

use super::gpt2::{biased, gelu};
use crate::architectures::prelude::*;

pub fn build(model: &Scope<'_>) -> Assembled {
    let norm = NormKind::layer(model)?;
    let clamp = model.keys.or("attention.clamp_kqv", 0.0)?;
    let max_bias = model.keys.or("attention.max_alibi_bias", 0.0)?;
    let decoder = Transformer::decoder(model, norm, |layer| {
        let head_norm = layer.has("attn_q_norm.weight").then_some((norm, QkNorm::Row));
        if head_norm.is_none() {
            layer.ignore(&["attn_k_norm."]);
        }
        let attention = AttentionSpec { clamp, max_bias, norm: head_norm, ..biased(AttentionSpec::of(layer)) };
        let mut feed_forward = gelu(layer)?;
        if let Some(scales) = layer.if_present("ffn.act.scales", [layer.of(&model.hparams.n_ff)])? {
            feed_forward.inner.push(step(move |builder, x| x / builder.weight(scales)));
        }
        Layer::pre_norm(layer, norm, attention.load(layer)?, feed_forward)
    })?;
    if model.has("position_embd.weight") {
        return Transformer { embedding: decoder.embedding.with_positions(model)?, ..decoder }.boxed();
    }
    decoder.boxed()
}
