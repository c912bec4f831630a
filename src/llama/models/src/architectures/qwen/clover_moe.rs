//! Clover, which has Qwen 3.5's layers with NeoX RoPE.

use super::qwen3next::hybrid_decoder;
use crate::architectures::prelude::*;

pub fn build(model: &Scope<'_>) -> Assembled {
    hybrid_decoder(model, Neox, false, Some(1e-6))?.boxed()
}
