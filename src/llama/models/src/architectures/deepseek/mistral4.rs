//! Mistral Small 4, which is DeepSeek V3 with another use of YaRN's magnitude.

use super::deepseek2::mla_decoder;
use crate::architectures::prelude::*;

pub fn build(model: &Scope<'_>) -> Assembled {
    mla_decoder(model, false)
}
