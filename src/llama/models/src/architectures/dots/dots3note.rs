//! dots3-note.

use crate::architectures::prelude::*;

/// Each MLA layer has either SWA, with sizes of its own, or an indexer.
pub fn build(model: &Scope<'_>) -> Assembled {
    let keys = model.keys;
    let norm = NormKind::rms(model)?;
    let swa_pattern = SwaPattern::sliding(model, 0)?;
    model.ignore_scales("output");
    Transformer::decoder(model, norm, |layer| {
        let rope = Rope::load(layer, Normal)?;
        let swa = swa_pattern.at(layer);
        let mut spec = MlaSpec { swa, ..MlaSpec::of(layer, norm, Some(rope))? };
        if swa.is_some() {
            spec.rope = Some(Rope { base: Some(keys.get("rope.freq_base_swa")?), ..rope });
            spec.kv_lora_rank = keys.get("attention.kv_lora_rank_swa")?;
            spec.head_dim_k = keys.get("attention.key_length_mla_swa")?;
            spec.head_dim_v = keys.get("attention.value_length_mla_swa")?;
        }
        let mut attention = spec.load(layer)?;
        attention.k_pe_norm = Some(norm.load(layer, "attn_k_norm", spec.qk_rope_dim)?);
        attention.gate = Some(sigmoid_gate(layer, spec.n_head)?);
        attention.indexer = swa.is_none().then(|| dsa_indexer(layer, spec, Rope { mode: Neox, ..rope })).transpose()?;
        attention.sdpa.is_sparse = swa.is_none();
        layer.ignore(&["indexer."]);
        Layer::pre_norm(layer, norm, attention, MoeSpec::from_file(layer, Gating::Sigmoid)?.load_or_dense(layer)?)
    })?
    .boxed()
}
