//! Phi-3, Phi-4 and `phimoe`.

use crate::architectures::prelude::*;

/// Files give a sliding window that the models were not trained with, so it is left out.
pub fn build(model: &Scope<'_>) -> Assembled {
    let norm = NormKind::rms(model)?;
    Transformer::decoder(model, norm, |layer| {
        let feed_forward = match model.hparams.n_expert {
            0 => FeedForward::fused_swiglu(layer)?.boxed(),
            _ => MoeSpec::of(layer)?.load(layer)?.boxed(),
        };
        Layer::pre_norm(layer, norm, AttentionSpec::rotary(layer, Neox)?.load(layer)?, feed_forward)
    })?
    .boxed()
}
