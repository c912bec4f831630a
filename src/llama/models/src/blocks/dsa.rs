//! DeepSeek Sparse Attention (DSA): MLA that sees only the top-k keys of an indexer.

use anyhow::Result;

use super::{
    Gating, Indexer, Layer, LightningIndexerSpec, Mla, MlaSpec, MoeSpec, NormKind, Rope, RopeMode, Transformer,
};
use crate::{Assembled, Rotation, Scope};

pub fn dsa_indexer(layer: &Scope<'_>, MlaSpec { q_lora_rank, .. }: MlaSpec, rope: Rope) -> Result<Box<dyn Indexer>> {
    let rope = Some(Rope { factors: [None; 2], ..rope });
    Ok(Box::new(LightningIndexerSpec { q_lora_rank, rope, epsilon: 1e-6, rotation: Rotation::Always }.load(layer)?))
}

/// Makes MLA sparse. A layer that the file gives no indexer uses the top-k of the last that has one.
pub fn make_sparse<S: Indexer + 'static>(
    layer: &Scope<'_>,
    attention: &mut Mla,
    load: impl FnOnce() -> Result<S>,
) -> Result<()> {
    attention.sdpa.is_sparse = true;
    if layer.is_mtp() || layer.setting("attention.indexer.types")?.unwrap_or(true) {
        attention.indexer = Some(Box::new(load()?));
    }
    layer.ignore(&["indexer.", "indexer_"]);
    Ok(())
}

/// A decoder with sparse MLA and MoE. `mode` is for the indexer's RoPE.
pub fn dsa_decoder(
    model: &Scope<'_>,
    mode: RopeMode,
    multiplier: f32,
    has_indexer: fn(&Scope<'_>) -> Result<bool>,
) -> Assembled {
    let norm = NormKind::rms(model)?;
    let yarn_log_mul = Some(multiplier);
    model.ignore_scales("output");
    Transformer::decoder(model, norm, |layer| {
        let rope = Rope::load(layer, RopeMode::Normal)?;
        let spec = MlaSpec { yarn_log_mul, ..MlaSpec::of(layer, norm, Some(rope))? };
        let mut attention = spec.load(layer)?;
        attention.indexer = (!model.is_mtp() && has_indexer(layer)?)
            .then(|| dsa_indexer(layer, spec, Rope { mode, ..rope }))
            .transpose()?;
        attention.sdpa.is_sparse = !model.is_mtp();
        layer.ignore(&["indexer."]);
        Layer::pre_norm(layer, norm, attention, MoeSpec::from_file(layer, Gating::Sigmoid)?.load_or_dense(layer)?)
    })?
    .boxed()
}
