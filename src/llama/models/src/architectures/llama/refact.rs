//! Refact: Llama with ALiBi.

use crate::architectures::prelude::*;

pub fn build(model: &Scope<'_>) -> Assembled {
    model.ignore(&["rope_"]);
    let norm = NormKind::rms(model)?;
    Transformer::decoder(model, norm, |layer| {
        layer.ignore(&["attn_output.bias", "ffn_gate.bias", "ffn_up.bias", "ffn_down.bias", "ffn_gate_inp."]);
        layer.ignore(&["ffn_gate_exps.", "ffn_up_exps.", "ffn_down_exps."]);
        let attention = AttentionSpec { max_bias: 8.0, ..AttentionSpec::of(layer) }.load(layer)?;
        let feed_forward = match model.hparams.n_expert {
            0 => FeedForward::swiglu(layer)?.boxed(),
            // llama.cpp passes the experts over, and keeps the activation.
            _ => activation(Unary::SILU).boxed(),
        };
        Layer::pre_norm(layer, norm, attention, feed_forward)
    })?
    .boxed()
}
