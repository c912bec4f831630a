//! LG's EXAONE 3.

use crate::architectures::prelude::*;

pub fn build(model: &Scope<'_>) -> Assembled {
    plain_decoder(model, Neox)
}
