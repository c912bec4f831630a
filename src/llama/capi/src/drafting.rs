//! Speculative decoding: what draft models and MTP (NextN) need.

use std::ptr;

use anyhow::{Context, ensure};
use llama_abi::{llama_dflash_variant, llama_embd, llama_seq_id};
use llama_models::{DraftVariant, KeptStates};

use crate::batch_ext::{add, change, embd_values, llama_batch_ext};
use crate::boundary::{Handle, array, array_mut, guard};
use crate::context::{llama_context, locked};
use crate::model::llama_model;
use crate::outputs::with_outputs;

/// A draft model's kind of head.
#[unsafe(no_mangle)]
pub extern "C" fn llama_model_dflash_variant(model: Option<&llama_model>) -> llama_dflash_variant {
    match model.and_then(|model| model.inner.traits.draft.variant) {
        None => llama_dflash_variant::NONE,
        Some(DraftVariant::DFlash) => llama_dflash_variant::DFLASH,
        Some(DraftVariant::DFlash2) => llama_dflash_variant::DFLASH2,
        Some(DraftVariant::DSpark) => llama_dflash_variant::DSPARK,
        Some(DraftVariant::LiLiCorr) => llama_dflash_variant::LILICORR,
    }
}

/// The candidates that a draft's selector keeps for each position, or 0 if there is no selector.
#[unsafe(no_mangle)]
pub extern "C" fn llama_model_dflash_selector_top_k(model: Option<&llama_model>) -> i32 {
    model.map_or(0, |model| model.inner.traits.draft.selector_top_k as i32)
}

/// The layers of its target that a draft model reads, or NULL for any other model.
#[unsafe(no_mangle)]
pub extern "C" fn llama_model_target_layer_ids(model: Option<&llama_model>) -> *const i32 {
    let layers = model.map(|model| &model.inner.traits.draft.target_layers).filter(|layers| !layers.is_empty());
    layers.map_or(ptr::null(), Vec::as_ptr)
}

/// How many `llama_model_target_layer_ids` gives.
#[unsafe(no_mangle)]
pub extern "C" fn llama_model_target_layer_ids_n(model: Option<&llama_model>) -> u32 {
    model.map_or(0, |model| model.inner.traits.draft.target_layers.len() as u32)
}

/// The `ctx_other` that a draft's context reads weights, features or the KV cache from, or NULL for any other.
#[unsafe(no_mangle)]
pub extern "C" fn llama_get_ctx_other(ctx: Handle<llama_context>) -> Handle<llama_context> {
    ctx.get().map_or(Handle::NULL, |ctx| ctx.other)
}

/// Whether to keep the hidden states that MTP goes on from: of the outputs if `masked`, and else of every token.
/// A change takes them off the device.
#[unsafe(no_mangle)]
pub extern "C" fn llama_set_embeddings_nextn(ctx: Handle<llama_context>, value: bool, masked: bool) {
    guard((), || {
        let kept_states = value.then_some(if masked { KeptStates::Outputs } else { KeptStates::All });
        locked(ctx.get(), |runtime| runtime.set_kept_states(kept_states))
    });
}

/// Chooses among several MTP layers. The first is 0.
#[unsafe(no_mangle)]
pub extern "C" fn llama_set_nextn_layer_offset(ctx: Handle<llama_context>, offset: i32) {
    guard((), || locked(ctx.get(), |runtime| runtime.set_mtp_layer(offset as usize)));
}

/// The kept hidden states in the batch's order, each `llama_model_n_embd_out` long. NULL if the last batch gave the host none.
#[unsafe(no_mangle)]
pub extern "C" fn llama_get_embeddings_nextn(ctx: Handle<llama_context>) -> *mut f32 {
    guard(ptr::null_mut(), || with_outputs(ctx, |outputs| Ok(outputs.states().unwrap_or_default())))
}

/// The kept hidden state of token `i` of the last batch, or NULL.
#[unsafe(no_mangle)]
pub extern "C" fn llama_get_embeddings_nextn_ith(ctx: Handle<llama_context>, i: i32) -> *mut f32 {
    guard(ptr::null_mut(), || {
        locked(ctx.get(), |runtime| runtime.state(i)?.context("the last batch gave the host no states"))
    })
}

/// Whether the states of every token stay on the device, in `n_batch` rows and a spare one for each sequence.
/// Returns false if they cannot, because they are not kept or are masked.
#[unsafe(no_mangle)]
pub extern "C" fn llama_set_embeddings_nextn_dev(ctx: Handle<llama_context>, value: bool) -> bool {
    guard(false, || locked(ctx.get(), |runtime| runtime.keep_states_on_device(value)))
}

/// Reads states that stayed on the device. Returns false if there are no such rows.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn llama_get_embeddings_nextn_rows(
    ctx: Handle<llama_context>,
    row0: i64,
    n_rows: i64,
    out: *mut f32,
) -> bool {
    guard(false, || {
        locked(ctx.get(), |runtime| {
            let (table, offset, len) = runtime.states_on_device(row0, n_rows)?;
            // SAFETY: `out` has room for `n_rows` hidden states.
            table.read(offset, unsafe { array_mut(out, len, "out") }?)?;
            Ok(true)
        })
    })
}

/// Overwrites states that stayed on the device. Returns false if there are no such rows.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn llama_set_embeddings_nextn_rows(
    ctx: Handle<llama_context>,
    row0: i64,
    n_rows: i64,
    data: *const f32,
) -> bool {
    guard(false, || {
        locked(ctx.get(), |runtime| {
            let (table, offset, len) = runtime.states_on_device(row0, n_rows)?;
            // SAFETY: `data` has `n_rows` hidden states.
            table.write(offset, unsafe { array(data, len, "data") }?);
            table.storage().synchronize()?;
            Ok(true)
        })
    })
}

/// Lets the batches of an MTP context name the states that `ctx_src` keeps on the device. Returns whether they can.
#[unsafe(no_mangle)]
pub extern "C" fn llama_set_ctx_state_src(ctx: Handle<llama_context>, ctx_src: Handle<llama_context>) -> bool {
    guard(false, || {
        locked(ctx.get(), |runtime| runtime.set_state_source(ctx_src.get().map(|source| source.inner.as_target())))
    })
}

/// Whether kept layer inputs stay on the device for a draft model, each token's in one row by rising layer.
/// `llama_get_embeddings_layer_inp` then fetches them when it is called.
#[unsafe(no_mangle)]
pub extern "C" fn llama_set_embeddings_layer_inp_dev(ctx: Handle<llama_context>, value: bool) {
    guard((), || locked(ctx.get(), |runtime| runtime.keep_taps_on_device(value)));
}

/// Whether the batches of a DFlash context can name layer inputs that its target keeps on the device.
#[unsafe(no_mangle)]
pub extern "C" fn llama_supports_embd_row(ctx: Option<&llama_context>) -> bool {
    guard(false, || Ok(ctx.is_some() && locked(ctx, |runtime| Ok(runtime.takes_feature_rows()))?))
}

/// `llama_batch_ext_add`, with the layer inputs of token `row` of the target's last batch.
#[unsafe(no_mangle)]
pub extern "C" fn llama_batch_ext_add_embd_row(
    batch: Option<&mut llama_batch_ext>,
    seq_id: llama_seq_id,
    row: i32,
) -> i32 {
    guard(-2, || add(batch, seq_id, |batch, index| batch.set_row(index, row)))
}

/// Gives a token a hidden state from the target model. Returns false if the context takes none.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn llama_batch_ext_set_embd_state(
    batch: Option<&mut llama_batch_ext>,
    idx: i32,
    embd: llama_embd,
) -> bool {
    // Callers offer states to every context, so this is no error.
    if batch.as_ref().is_some_and(|batch| batch.0.limits().n_embd_state.is_none()) {
        return false;
    }
    // SAFETY: `data` holds as many floats as the struct says.
    guard(false, || change(batch, idx, |batch, index| batch.set_state(index, unsafe { embd_values(&embd) }?)))
}

/// Gives a token a hidden state that is on the device. Returns false if the context takes none.
#[unsafe(no_mangle)]
pub extern "C" fn llama_batch_ext_set_embd_state_row(batch: Option<&mut llama_batch_ext>, idx: i32, row: i32) -> bool {
    guard(false, || {
        change(batch, idx, |batch, index| {
            ensure!(batch.limits().n_embd_state.is_some(), "this context's tokens carry no states");
            batch.set_row(index, row)
        })
    })
}
