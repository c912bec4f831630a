//! Dream, a diffusion language model.

use crate::architectures::prelude::*;

pub fn build(model: &Scope<'_>) -> Assembled {
    diffusion_decoder(model, Neox, false)
}
