//! Hunyuan 3.

use crate::architectures::prelude::*;

pub fn build(model: &Scope<'_>) -> Assembled {
    moe_decoder(model, Gating::Sigmoid)
}
