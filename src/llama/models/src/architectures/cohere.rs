//! Cohere's Command: both branches of a layer read one norm.

use super::prelude::*;

pub const ALL: Family = &[("command-r", command_r), ("cohere2", cohere2), ("cohere2moe", cohere2_experts)];

fn scaled(model: &Scope<'_>, decoder: Transformer) -> Assembled {
    Transformer { logit_scale: model.keys.factor("logit_scale")?, ..decoder }.boxed()
}

fn command_r(model: &Scope<'_>) -> Assembled {
    let norm = NormKind::layer(model)?;
    let decoder = Transformer::decoder(model, norm, |layer| {
        let head_norm = layer.has("attn_q_norm.weight").then_some((norm, NormSpan::EachHead));
        let attention = AttentionSpec { norm: head_norm, ..AttentionSpec::rotary(layer, Normal)? };
        Parallel::load(layer, norm, attention.load(layer)?, FeedForward::swiglu(layer)?)
    })?;
    scaled(model, decoder)
}

fn cohere2(model: &Scope<'_>) -> Assembled {
    let (norm, windows) = (NormKind::layer(model)?, Windows::sliding(model, 4)?);
    let decoder = Transformer::decoder(model, norm, |layer| {
        let attention = AttentionSpec::rotary(layer, Normal)?.within(layer, windows.at(layer), WindowRope::Same)?;
        Parallel::load(layer, norm, attention.turning_in_windows().load(layer)?, FeedForward::swiglu(layer)?)
    })?;
    scaled(model, decoder)
}

fn cohere2_experts(model: &Scope<'_>) -> Assembled {
    let norm =
        NormKind::rms(model).ok().filter(|norm| norm.epsilon() != 0.0).map_or_else(|| NormKind::layer(model), Ok)?;
    let windows = Windows::new(model, Windows::size(model, 0)?.map(Swa::Sliding), 4, true)?;
    let decoder = Transformer::decoder(model, norm, |layer| {
        let (window, routed) = (windows.at(layer), ExpertsSpec::present(layer)?);
        let attention = AttentionSpec::rotary(layer, Normal)?.within(layer, window, WindowRope::Same)?;
        let experts = ExpertsSpec::from_file(layer, Gating::Sigmoid)?;
        let average = times(if routed && experts.shared.is_some() { 0.5 } else { 1.0 });
        let attention = attention.turning_if(window.is_some() || !routed || model.predicts()).load(layer)?;
        Parallel::load(layer, norm, attention, (experts.load_or_dense(layer)?, average))
    })?;
    scaled(model, decoder)
}
