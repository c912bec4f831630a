//! CodeShell.

use crate::architectures::prelude::*;

/// Where the two tables are tied, it is the output's that files keep.
pub fn build(model: &Scope<'_>) -> Assembled {
    let table = if model.offers("token_embd.weight") { "token_embd.weight" } else { "output.weight" };
    layer_norm_decoder(model, Neox, Activation::Gelu, Embedding::named(model, table)?)?.boxed()
}
