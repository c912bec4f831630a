//! Microsoft's Phi.

use super::prelude::*;

pub const ALL: Family = &[("phi2", phi2), ("phi3", phi3), ("phimoe", phi3)];

fn phi2(model: &Scope<'_>) -> Assembled {
    let norm = NormKind::layer(model)?;
    Transformer::decoder(model, norm, |layer| {
        let attention = AttentionSpec { output_bias: Bias::Required, ..AttentionSpec::rotary(layer, Neox)? };
        Parallel::load(
            layer,
            norm,
            attention.load(layer)?,
            FeedForwardSpec::ungated(layer, Activation::Gelu).load(layer)?,
        )
    })?
    .boxed()
}

/// Files give a window that the models were not trained with, so it is left out.
fn phi3(model: &Scope<'_>) -> Assembled {
    let norm = NormKind::rms(model)?;
    Transformer::decoder(model, norm, |layer| {
        let feed_forward = match model.hparams.n_expert {
            0 => FeedForward::fused_swiglu(layer)?.boxed(),
            _ => ExpertsSpec::of(layer)?.load(layer)?.boxed(),
        };
        Layer::pre_norm(layer, norm, AttentionSpec::rotary(layer, Neox)?.load(layer)?, feed_forward)
    })?
    .boxed()
}
