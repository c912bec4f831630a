//! GPT-NeoX and Pythia.

use super::gpt2::{biased, gelu};
use crate::architectures::prelude::*;

pub fn build(model: &Scope<'_>) -> Assembled {
    let norm = NormKind::layer(model)?;
    let parallel = model.keys.get("use_parallel_residual")?;
    Transformer::decoder(model, norm, |layer| {
        let attention = biased(AttentionSpec::rotary(layer, Neox)?).load(layer)?;
        let feed_forward = gelu(layer)?;
        if parallel {
            let second_norm = Some(norm.named(layer, "ffn_norm")?);
            return Ok(Parallel { second_norm, ..Parallel::load(layer, norm, attention, feed_forward)? }.boxed());
        }
        Ok(Layer::pre_norm(layer, norm, attention, feed_forward)?.boxed())
    })?
    .boxed()
}
