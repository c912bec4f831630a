//! Zhipu's GLM up to 4.6, and CogVLM.

use super::prelude::*;

pub const ALL: Family = &[("chatglm", chatglm), ("glm4", glm4), ("glm4moe", glm4_experts), ("cogvlm", cogvlm)];

fn chatglm(model: &Scope<'_>) -> Assembled {
    let norm = NormKind::rms(model)?;
    Transformer::decoder(model, norm, |layer| {
        Layer::pre_norm(
            layer,
            norm,
            AttentionSpec::rotary(layer, Normal)?.load(layer)?,
            FeedForward::fused_swiglu(layer)?,
        )
    })?
    .boxed()
}

fn glm4(model: &Scope<'_>) -> Assembled {
    let (norm, mode) = (NormKind::rms(model)?, Normal.unless_sectioned(model)?);

    Transformer::decoder(model, norm, |layer| {
        Layer::sandwich(
            layer,
            norm,
            AttentionSpec::rotary(layer, mode)?.load(layer)?,
            FeedForward::fused_swiglu(layer)?,
        )
    })?
    .boxed()
}

fn glm4_experts(model: &Scope<'_>) -> Assembled {
    let (norm, mode) = (NormKind::rms(model)?, Neox.unless_sectioned(model)?);

    Transformer::decoder(model, norm, |layer| {
        layer.ignore(&["ffn_norm.weight"]);
        let head_norm = layer.offers("attn_q_norm.weight").then_some((norm, NormSpan::Head));
        let attention = AttentionSpec { norm: head_norm, ..AttentionSpec::rotary(layer, mode)? }.load(layer)?;
        Layer::pre_norm(layer, norm, attention, ExpertsSpec::from_file(layer, Gating::Sigmoid)?.load_or_dense(layer)?)
    })?
    .boxed()
}

/// An image goes through matrices of its own, into the cache that it shares with the text.
fn cogvlm(model: &Scope<'_>) -> Assembled {
    let (norm, width) = (NormKind::rms(model)?, model.hparams.n_embd);
    model.ignore(&["rope_freqs.weight"]);
    Transformer::decoder(model, norm, |layer| {
        let rope = Some(Rope { base: Some(10000.0), ..Rope::load(layer, Neox)?.plain() });
        let spec = AttentionSpec { rope, fused: true, bias: Bias::Unusual, ..AttentionSpec::of(layer) };
        let (text, seeing, hidden) = (spec.load(layer)?, layer.within("vis_"), layer.of(&model.hparams.n_ff));
        let projections = Projections::load(&seeing, width, spec.widths(), Bias::Unusual, true)?;
        let output = Linear::plain(&seeing, "attn_output", [spec.widths()[0], width])?;
        let attention = step(move |pass, x| {
            if pass.key.input_kind == InputKind::Tokens {
                return text.forward(pass, x);
            }
            let projected = projections.apply(pass, x);
            output.forward(
                pass,
                text.scores.attend(pass, [0, 1, 2].map(|part| text.prepare(pass, part, projected[part]))),
            )
        });
        let (gate, up) =
            (Linear::plain(&seeing, "gate", [width, hidden])?, Linear::plain(&seeing, "up", [width, hidden])?);
        let (down, text) = (Linear::plain(&seeing, "down", [hidden, width])?, FeedForward::swiglu(layer)?);
        let image = FeedForward {
            gate: Some(gate),
            up,
            down,
            fused: false,
            activation: Activation::Silu,
            inner: Steps::default(),
        };
        let feed_forward =
            step(move |pass, x| if pass.key.input_kind == InputKind::Tokens { &text } else { &image }.forward(pass, x));
        Layer::pre_norm(layer, norm, attention, feed_forward)
    })?
    .boxed()
}
