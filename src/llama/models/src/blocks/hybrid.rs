//! Which layers of a hybrid model are attention, and which are recurrent.

use anyhow::Result;

use crate::Scope;

/// Most hybrid models mark their recurrent layers by giving them no KV heads.
pub fn is_attention_layer(layer: &Scope<'_>) -> bool {
    layer.of(&layer.hparams.n_head_kv) > 0
}

/// Whether a layer is recurrent. Unless the file says otherwise, all but the last of each `period` are.
pub fn is_recurrent_layer(layer: &Scope<'_>, period: usize) -> Result<bool> {
    let usual = !layer.ends_period(layer.keys.or("full_attention_interval", period)?);
    Ok(!layer.is_mtp() && layer.setting("attention.recurrent_layers")?.unwrap_or(usual))
}
