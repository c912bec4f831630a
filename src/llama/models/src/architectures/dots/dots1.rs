//! RedNote's dots.llm1.

use crate::architectures::prelude::*;

pub fn build(model: &Scope<'_>) -> Assembled {
    moe_decoder(model, Gating::Softmax)
}
