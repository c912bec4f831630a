//! BLOOM: GPT-2 with ALiBi.

use super::gpt2::gpt2_decoder;
use crate::architectures::prelude::*;

pub fn build(model: &Scope<'_>) -> Assembled {
    let mut decoder = gpt2_decoder(model, 8.0)?;
    decoder.embedding.norm = Some(NormKind::layer(model)?.named(&model.at(Site::Layer(0)), "token_embd_norm")?);
    decoder.boxed()
}
