//! Llama 1 to 3, Mistral, Mixtral, SmolLM and many more.

use crate::architectures::prelude::*;

pub fn llama(model: &Scope<'_>) -> Assembled {
    let norm = NormKind::rms(model)?;
    let decoder = Transformer::decoder(model, norm, |layer| {
        let rope = Some(Rope::load(layer, RopeMode::Adjacent)?);
        let attention = AttentionSpec { rope, output_bias: Bias::Optional, ..AttentionSpec::of(layer) };
        Layer::pre_norm(layer, norm, attention.load(layer)?, dense_or_experts(layer, 0)?)
    })?;
    Ok(Box::new(decoder))
}

/// A SwiGLU feed-forward block, or in a model with experts those, beside a shared one of `shared_hidden` units.
pub fn dense_or_experts(layer: &Scope<'_>, shared_hidden: usize) -> Result<Box<dyn Block>> {
    Ok(match layer.dims.experts {
        0 => Box::new(FeedForwardSpec { bias: Bias::Optional, ..FeedForwardSpec::of(layer) }.load(layer)?),
        _ => Box::new(ExpertsSpec { shared_hidden, ..ExpertsSpec::of(layer) }.load(layer)?),
    })
}
