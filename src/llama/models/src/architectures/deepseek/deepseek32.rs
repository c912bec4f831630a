//! DeepSeek V3.2: V3 with sparse attention (DSA) in every layer.

use crate::architectures::prelude::*;

pub fn build(model: &Scope<'_>) -> Assembled {
    dsa_decoder(model, Neox, yarn_log_multiplier(model, false)?, |_| Ok(true))
}
