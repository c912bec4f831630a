//! What draft models and multi-token prediction need. No supported architecture has such heads, so each function
//! gives the answer for a model without them.

use std::ptr;

use crate::batch_ext::{llama_batch_ext, llama_embd};
use crate::boundary::Handle;
use crate::context::llama_context;
use crate::model::llama_model;
use crate::types::llama_seq_id;

/// The head of a DFlash draft model.
/// cbindgen:prefix-with-name
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum llama_dflash_variant {
    /// The model is no such draft.
    NONE = -1,
    DFLASH = 0,
    DFLASH2 = 1,
    DSPARK = 2,
    LILICORR = 3,
}

/// A draft model's kind of head.
#[unsafe(no_mangle)]
pub extern "C" fn llama_model_dflash_variant(_model: Option<&llama_model>) -> llama_dflash_variant {
    llama_dflash_variant::NONE
}

/// The candidates that a draft's selector keeps for each position, or 0 if there is no selector.
#[unsafe(no_mangle)]
pub extern "C" fn llama_model_dflash_selector_top_k(_model: Option<&llama_model>) -> i32 {
    0
}

/// The layers of its target that a draft model reads, or NULL for any other model.
#[unsafe(no_mangle)]
pub extern "C" fn llama_model_target_layer_ids(_model: Option<&llama_model>) -> *const i32 {
    ptr::null()
}

/// How many `llama_model_target_layer_ids` gives.
#[unsafe(no_mangle)]
pub extern "C" fn llama_model_target_layer_ids_n(_model: Option<&llama_model>) -> u32 {
    0
}

/// The target context that a draft's context reads from, or NULL for any other.
#[unsafe(no_mangle)]
pub extern "C" fn llama_get_ctx_other(_ctx: Handle<llama_context>) -> Handle<llama_context> {
    Handle::NULL
}

/// Whether to keep the state that predicts further tokens, of the outputs if `masked` and else of every entry.
/// It does nothing for a model without such layers.
#[unsafe(no_mangle)]
pub extern "C" fn llama_set_embeddings_nextn(_ctx: Handle<llama_context>, _value: bool, _masked: bool) {}

/// Chooses among several layers that predict further tokens. It does nothing for a model without them.
#[unsafe(no_mangle)]
pub extern "C" fn llama_set_nextn_layer_offset(_ctx: Handle<llama_context>, _offset: i32) {}

/// The states that predict further tokens, or NULL for a model without such layers.
#[unsafe(no_mangle)]
pub extern "C" fn llama_get_embeddings_nextn(_ctx: Handle<llama_context>) -> *mut f32 {
    ptr::null_mut()
}

/// One row of `llama_get_embeddings_nextn`, or NULL.
#[unsafe(no_mangle)]
pub extern "C" fn llama_get_embeddings_nextn_ith(_ctx: Handle<llama_context>, _i: i32) -> *mut f32 {
    ptr::null_mut()
}

/// Asks for those states to stay on the device. Returns whether they do.
#[unsafe(no_mangle)]
pub extern "C" fn llama_set_embeddings_nextn_dev(_ctx: Handle<llama_context>, _value: bool) -> bool {
    false
}

/// Reads states that stayed on the device. Returns false if there are none.
#[unsafe(no_mangle)]
pub extern "C" fn llama_get_embeddings_nextn_rows(
    _ctx: Handle<llama_context>,
    _row0: i64,
    _n_rows: i64,
    _out: *mut f32,
) -> bool {
    false
}

/// Overwrites states that stayed on the device. Returns false if there are none.
#[unsafe(no_mangle)]
pub extern "C" fn llama_set_embeddings_nextn_rows(
    _ctx: Handle<llama_context>,
    _row0: i64,
    _n_rows: i64,
    _data: *const f32,
) -> bool {
    false
}

/// Lets batches name states that another context keeps on the device. Returns whether they can.
#[unsafe(no_mangle)]
pub extern "C" fn llama_set_ctx_state_src(_ctx: Handle<llama_context>, _ctx_src: Handle<llama_context>) -> bool {
    false
}

/// Asks for kept layer inputs to stay on the device for a draft model. Without one they go to the host all the same.
#[unsafe(no_mangle)]
pub extern "C" fn llama_set_embeddings_layer_inp_dev(_ctx: Handle<llama_context>, _value: bool) {}

/// Whether batches can name layer inputs that a target context keeps on the device.
#[unsafe(no_mangle)]
pub extern "C" fn llama_supports_embd_row(_ctx: Option<&llama_context>) -> bool {
    false
}

/// Adds such a layer input as an entry. Returns -2 unless `llama_supports_embd_row`.
#[unsafe(no_mangle)]
pub extern "C" fn llama_batch_ext_add_embd_row(
    _batch: Option<&mut llama_batch_ext>,
    _seq_id: llama_seq_id,
    _row: i32,
) -> i32 {
    -2
}

/// Gives an entry a state from an earlier stage. Returns false if the context takes none.
#[unsafe(no_mangle)]
pub extern "C" fn llama_batch_ext_set_embd_state(
    _batch: Option<&mut llama_batch_ext>,
    _idx: i32,
    _embd: llama_embd,
) -> bool {
    false
}

/// Gives an entry a state that is on the device. Returns false if the context takes none.
#[unsafe(no_mangle)]
pub extern "C" fn llama_batch_ext_set_embd_state_row(
    _batch: Option<&mut llama_batch_ext>,
    _idx: i32,
    _row: i32,
) -> bool {
    false
}
