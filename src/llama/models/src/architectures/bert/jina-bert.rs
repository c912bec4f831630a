//! Jina's embedding models. Version 2 has ALiBi, and version 3 RoPE.

use super::bert::post_norm;
use super::nomic_bert::rotary_bert;
use crate::architectures::prelude::*;

pub fn build_v2(model: &Scope<'_>) -> Assembled {
    post_norm(model, |layer, norm| {
        let spec = FeedForwardSpec::ungated(layer, Activation::Gelu);
        let gate = match layer.shape("ffn_up.weight") {
            _ if layer.offers("ffn_gate.weight") => Gate::Separate,
            Some([_, rows, ..]) if rows != spec.n_ff => Gate::Fused,
            _ => Gate::None,
        };
        layer.ignore(&["ffn_gate.bias"]);
        let norm = layer.has("attn_q_norm.weight").then_some((norm, QkNorm::Row));
        Ok((
            AttentionSpec { max_bias: 8.0, norm, ..AttentionSpec::of(layer) },
            FeedForwardSpec { gate, ..spec }.load(layer)?.boxed(),
        ))
    })?
    .boxed()
}

pub fn build_v3(model: &Scope<'_>) -> Assembled {
    rotary_bert(model, false)
}
