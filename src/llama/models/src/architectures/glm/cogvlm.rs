//! CogVLM.

use crate::architectures::prelude::*;

/// An image goes through matrices of its own, into the KV cache that it shares with the text.
pub fn build(model: &Scope<'_>) -> Assembled {
    let norm = NormKind::rms(model)?;
    let n_embd = model.hparams.n_embd;
    model.ignore(&["rope_freqs.weight"]);
    Transformer::decoder(model, norm, |layer| {
        let rope = Some(Rope { base: Some(10000.0), ..Rope::load(layer, Neox)?.plain() });
        let spec = AttentionSpec { rope, fused: true, bias: Bias::Unusual, ..AttentionSpec::of(layer) };
        let text = spec.load(layer)?;
        let vision = layer.within("vis_");
        let n_ff = layer.of(&model.hparams.n_ff);
        let projections = Projections::load(&vision, n_embd, spec.widths(), Bias::Unusual, true)?;
        let output = Linear::plain(&vision, "attn_output", [spec.widths()[0], n_embd])?;
        let attention = step(move |builder, x| {
            if builder.key.input_kind == InputKind::Tokens {
                return text.forward(builder, x);
            }
            let projected = projections.apply(builder, x);
            output.forward(
                builder,
                text.sdpa.attend(builder, [0, 1, 2].map(|part| text.prepare(builder, part, projected[part]))),
            )
        });
        let gate = Linear::plain(&vision, "gate", [n_embd, n_ff])?;
        let up = Linear::plain(&vision, "up", [n_embd, n_ff])?;
        let down = Linear::plain(&vision, "down", [n_ff, n_embd])?;
        let text = FeedForward::swiglu(layer)?;
        let image = FeedForward {
            gate: Some(gate),
            up,
            down,
            fused: false,
            activation: Activation::Silu,
            inner: Steps::default(),
        };
        let feed_forward = step(move |builder, x| {
            if builder.key.input_kind == InputKind::Tokens { &text } else { &image }.forward(builder, x)
        });
        Layer::pre_norm(layer, norm, attention, feed_forward)
    })?
    .boxed()
}
