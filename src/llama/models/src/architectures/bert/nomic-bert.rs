//! Nomic Embed: BERT with RoPE, and in `nomic-bert-moe` with experts.

use super::bert::post_norm;
use crate::architectures::prelude::*;

pub fn rotary_bert(model: &Scope<'_>, gated: bool) -> Assembled {
    let period = model.keys.or::<usize>("moe_every_n_layers", 0)?;
    post_norm(model, |layer, _| {
        let feed_forward = if layer.index().checked_rem(period) == Some(1) {
            let router = RouterSpec { normalize: false, ..RouterSpec::of(layer) };
            let spec = MoeSpec::of(layer)?;
            let expert = FeedForwardSpec { gate: Gate::None, activation: Activation::Gelu, ..spec.expert };
            MoeSpec { router, expert, ..spec }.load(layer)?.boxed()
        } else if gated {
            layer.ignore(&["ffn_up.bias", "ffn_down.bias"]);
            FeedForward::swiglu(layer)?.boxed()
        } else {
            FeedForwardSpec::ungated(layer, Activation::Gelu).load(layer)?.boxed()
        };
        Ok((AttentionSpec::rotary(layer, Neox)?, feed_forward))
    })?
    .boxed()
}

pub fn build(model: &Scope<'_>) -> Assembled {
    rotary_bert(model, true)
}

pub fn build_moe(model: &Scope<'_>) -> Assembled {
    rotary_bert(model, false)
}
