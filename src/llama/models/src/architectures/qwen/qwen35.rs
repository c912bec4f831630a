//! Qwen 3.5, dense or MoE: Qwen3-Next's layers with interleaved M-RoPE.

use super::qwen3next::hybrid_decoder;
use crate::architectures::prelude::*;

pub fn build(model: &Scope<'_>) -> Assembled {
    let pooler = Pooler { classifier: None, projections: Linear::as_found(model, "cls.output")?.into_iter().collect() };
    Transformer { pooler, ..hybrid_decoder(model, RopeMode::IMRope, false, None)? }.boxed()
}
