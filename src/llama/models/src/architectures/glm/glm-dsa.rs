//! GLM 5: MLA with sparse attention (DSA).

use crate::architectures::prelude::*;

/// From GLM 5.2 on, three of four layers use the top-k of the one before.
fn has_indexer(layer: &Scope<'_>) -> Result<bool> {
    let usual = layer.hparams.n_ctx_train < 1 << 20 || layer.index() < 2 || layer.index() % 4 == 2;
    Ok(layer.setting("attention.indexer.types")?.unwrap_or(usual))
}

pub fn build(model: &Scope<'_>) -> Assembled {
    dsa_decoder(model, Normal, 0.0, has_indexer)
}
