//! XVERSE.

use crate::architectures::prelude::*;

pub fn build(model: &Scope<'_>) -> Assembled {
    plain_decoder(model, Normal)
}
