//! Databricks' DBRX.

use crate::architectures::prelude::*;

pub fn build(model: &Scope<'_>) -> Assembled {
    let norm = NormKind::layer(model)?;
    let clamp = model.keys.get("attention.clamp_kqv")?;
    Transformer::decoder(model, norm, |layer| {
        layer.ignore(&["ffn_norm.weight", "post_attention_norm.weight"]);
        let attention = AttentionSpec { fused: true, clamp, ..AttentionSpec::rotary(layer, Neox)? };
        Layer::pre_norm(layer, norm, attention.load(layer)?, MoeSpec::of(layer)?.load(layer)?)
    })?
    .boxed()
}
