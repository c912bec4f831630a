//! LG's EXAONE 4. Where there are windows, only those layers turn. EXAONE 3 is with Llama.

use super::prelude::*;

pub const ALL: Family = &[("exaone4", exaone4), ("exaone-moe", exaone_experts)];

/// Only the 32B model, which has 64 layers, has windows.
fn exaone4(model: &Scope<'_>) -> Assembled {
    let (norm, window) = (NormKind::rms(model)?, Windows::size(model, 4096)?.filter(|_| model.hparams.n_layer == 64));
    let windows = Windows::new(model, window.map(Swa::Sliding), 4, false)?;
    Transformer::decoder(model, norm, |layer| {
        let spec =
            AttentionSpec::rotary(layer, Neox)?.normed(norm).within(layer, windows.at(layer), WindowRope::Same)?;
        let spec = if window.is_some() { spec.turning_in_windows() } else { spec };
        Layer::norm_after(layer, norm, spec.load(layer)?, FeedForward::swiglu(layer)?)
    })?
    .boxed()
}

fn exaone_experts(model: &Scope<'_>) -> Assembled {
    let (norm, windows) = (NormKind::rms(model)?, Windows::sliding(model, 4)?);
    Transformer::decoder(model, norm, |layer| {
        let spec =
            AttentionSpec::rotary(layer, Neox)?.normed(norm).within(layer, windows.at(layer), WindowRope::Same)?;
        let experts = ExpertsSpec::from_file(layer, Gating::Sigmoid)?.load_or_dense(layer)?;
        Layer::pre_norm(layer, norm, spec.turning_in_windows().load(layer)?, experts)
    })?
    .boxed()
}
