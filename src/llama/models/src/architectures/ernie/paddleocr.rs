//! The decoder of PaddleOCR-VL: ERNIE 4.5 with M-RoPE.

use crate::architectures::prelude::*;

pub fn build(model: &Scope<'_>) -> Assembled {
    plain_decoder(model, RopeMode::MRope)
}
