//! RND1, a diffusion language model on Qwen 3 MoE.

use crate::architectures::prelude::*;

pub fn build(model: &Scope<'_>) -> Assembled {
    diffusion_decoder(model, Neox, true)
}
