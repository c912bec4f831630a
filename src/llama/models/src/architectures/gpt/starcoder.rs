//! StarCoder, which is GPT-2 with MQA, and StarCoder 2.

use crate::architectures::prelude::*;

pub fn build(model: &Scope<'_>) -> Assembled {
    super::gpt2::build(model)
}

pub fn build_v2(model: &Scope<'_>) -> Assembled {
    layer_norm_decoder(model, Neox, Activation::Gelu, Embedding::load(model)?)?.boxed()
}
