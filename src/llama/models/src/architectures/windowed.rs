//! Decoders with experts and a norm before each branch, in which most layers have a window.

use super::linear::clamped_feed_forward;
use super::prelude::*;
use super::routed::experts_over_dense;

pub const ALL: Family = &[
    ("gpt-oss", gpt_oss),
    ("mimo2", mimo2),
    ("step35", step35),
    ("mellum", mellum),
    ("flint", flint),
    ("laguna", laguna),
    ("maple", maple),
    ("smallthinker", smallthinker),
];

fn gpt_oss(model: &Scope<'_>) -> Assembled {
    let (norm, windows, size) = (NormKind::rms(model)?, Windows::sliding(model, 2)?, model.hparams.n_rot);
    Transformer::decoder(model, norm, |layer| {
        layer.ignore(&["ffn_norm.weight"]);
        let attention = AttentionSpec::rotary(layer, Neox)?.within(layer, windows.at(layer), WindowRope::Trained)?;
        let attention =
            AttentionSpec { key_size: size, value_size: size, sinks: true, output_bias: Bias::Required, ..attention };
        let router = RouterSpec {
            gating: Gating::SoftmaxOfChosen,
            normalize: false,
            bias: Bias::Required,
            ..RouterSpec::of(layer)
        };
        let spec = ExpertsSpec::of(layer)?.activated(Activation::SteepSilu);
        let experts = ExpertsSpec { router, expert: FeedForwardSpec { bias: Bias::Required, ..spec.expert }, ..spec };
        Layer::pre_norm(layer, norm, attention.load(layer)?, experts.load(layer)?)
    })?
    .boxed()
}

fn mimo2(model: &Scope<'_>) -> Assembled {
    let (norm, windows) = (NormKind::rms(model)?, Windows::sliding(model, 6)?);
    let value_scale = model.keys.factor("attention.value_scale")?;
    let decoder = Transformer::decoder(model, norm, |layer| {
        layer.ignore(&["attn_q.bias", "attn_k.bias", "attn_v.bias"]);
        let attention = AttentionSpec::rotary(layer, Neox)?.within(layer, windows.at(layer), WindowRope::Local)?;
        let router = RouterSpec { gating: Gating::Sigmoid, preference: Bias::Optional, ..RouterSpec::of(layer) };
        let experts = match model.predicts() {
            true => FeedForward::swiglu(layer)?.boxed(),
            false => experts_over_dense(layer, ExpertsSpec { router, ..ExpertsSpec::of(layer)? })?,
        };
        Layer::pre_norm(
            layer,
            norm,
            (AttentionSpec { sinks: true, ..attention }.load(layer)?, times(value_scale)),
            experts,
        )
    })?;
    Transformer { hands_over_early: true, ..decoder }.boxed()
}

/// In the layers without a window, only half of each head turns.
fn step35(model: &Scope<'_>) -> Assembled {
    let (norm, windows) = (NormKind::rms(model)?, Windows::sliding(model, 4)?);
    let decoder = Transformer::decoder(model, norm, |layer| {
        let mut spec = AttentionSpec::rotary(layer, Neox)?.within(layer, windows.at(layer), WindowRope::Local)?;
        spec.rope = spec.rope.map(|rope| Rope { dims: rope.dims / if spec.window.is_some() { 1 } else { 2 }, ..rope });
        spec.norm = layer.offers("attn_q_norm.weight").then_some((norm, NormSpan::Head));
        spec.gate = layer.offers("attn_gate.weight").then_some((Unary::SIGMOID, GateSpan::Head));
        let feed_forward = clamped_feed_forward(layer, Activation::SiluThenClamped, "swiglu_clamp_shexp")?;
        Layer::pre_norm(layer, norm, spec.load(layer)?, feed_forward)
    })?;
    Transformer { hands_over_early: true, ..decoder }.boxed()
}

/// What the models below share: norms on the heads, and experts whose results outgrow F16.
fn normed(
    model: &Scope<'_>,
    load: impl Fn(&Scope<'_>, AttentionSpec) -> Result<(AttentionSpec, ExpertsSpec)>,
) -> Assembled {
    let norm = NormKind::rms(model)?;

    Transformer::decoder(model, norm, |layer| {
        let (attention, experts) = load(layer, AttentionSpec::rotary(layer, Neox)?.normed(norm))?;
        Layer::pre_norm(layer, norm, attention.load(layer)?, experts.load_or_dense(layer)?)
    })?
    .boxed()
}

fn mellum(model: &Scope<'_>) -> Assembled {
    let (windows, normalize) = (Windows::sliding(model, 4)?, model.keys.or("expert_weights_norm", true)?);
    normed(model, |layer, attention| {
        let router = RouterSpec { normalize, ..RouterSpec::of(layer) }.gated_by_file(layer)?;
        Ok((
            attention.within(layer, windows.at(layer), WindowRope::Plain)?,
            ExpertsSpec { router, ..ExpertsSpec::of(layer)? },
        ))
    })
}

fn flint(model: &Scope<'_>) -> Assembled {
    let windows = Windows::sliding(model, 2)?;
    normed(model, |layer, attention| {
        let attention =
            AttentionSpec { sinks: true, ..attention }.within(layer, windows.at(layer), WindowRope::Same)?;
        let turns = layer.setting("attention.rope_pattern")?.unwrap_or(true);
        Ok((attention.turning_if(turns), ExpertsSpec::from_file(layer, Gating::Sigmoid)?))
    })
}

fn laguna(model: &Scope<'_>) -> Assembled {
    let windows = Windows::new(model, Windows::size(model, 0)?.map(Swa::Sliding), 4, true)?;
    let ramp = RopeRequest::ramp(model.keys)?;
    model.set_rope_defaults(ramp);
    normed(model, |layer, attention| {
        let attention = AttentionSpec { gate: Some((Unary::SOFTPLUS, GateSpan::Head)), ..attention };
        Ok((
            attention.within(layer, windows.at(layer), WindowRope::Plain)?,
            ExpertsSpec::from_file(layer, Gating::Sigmoid)?,
        ))
    })
}

fn maple(model: &Scope<'_>) -> Assembled {
    let windows = Windows::sliding(model, 4)?;
    normed(model, |layer, attention| {
        let activation = Activation::silu_within(layer, "swiglu_clamp_exp", Activation::ClampedSilu)?;
        let attention = attention.within(layer, windows.at(layer), WindowRope::Trained)?.turning_in_windows();
        Ok((attention, ExpertsSpec::of(layer)?.activated(activation)))
    })
}

/// The router reads the layer's input, so that experts can be fetched from disk during attention.
fn smallthinker(model: &Scope<'_>) -> Assembled {
    let (norm, window) = (NormKind::rms(model)?, Windows::size(model, 0)?.map(|_| Swa::Sliding(4096)));
    let windows = Windows::new(model, window, 4, true)?;
    Transformer::decoder(model, norm, |layer| {
        let spec = AttentionSpec::rotary(layer, Neox)?.within(layer, windows.at(layer), WindowRope::Trained)?;
        let spec = spec.turning_if(window.is_none() || model.hparams.n_layer == 4 || !layer.index().is_multiple_of(4));
        let mixing = Residual::pre_norm(norm.named(layer, "attn_norm")?, spec.load(layer)?);
        let experts = ExpertsSpec { router: RouterSpec::of(layer).gated_by_file(layer)?, ..ExpertsSpec::of(layer)? };
        let (before, experts) = (norm.named(layer, "ffn_norm")?, experts.activated(Activation::Relu).load(layer)?);
        Ok(step(move |pass, x| {
            let [x, input] = pass.crop([mixing.forward(pass, x), x]);
            experts.follow(pass, before.forward(pass, x), experts.router.route(pass, input)) + x
        }))
    })?
    .boxed()
}
