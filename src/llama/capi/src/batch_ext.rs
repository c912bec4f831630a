//! Batches that are built token by token, and running them.

use anyhow::Result;
use ggml_abi::CEnum;
use llama::{Batch, ProcessError, Stage};
use llama_abi::{llama_embd, llama_pos, llama_process_type, llama_seq_id, llama_token};
use llama_runtime::AddError;

use crate::boundary::{Handle, array, guard, known, required};
use crate::context::{llama_context, open};

/// Tokens and embeddings, each with its sequences and position. It is for one thread at a time.
pub struct llama_batch_ext(pub(crate) Batch);

/// # Safety
/// `data` must be null, or hold `n_rows` rows of `n_embd`.
pub(crate) unsafe fn embd_values(embd: &llama_embd) -> Result<&[f32]> {
    // SAFETY: that is the length which `data` has.
    unsafe { array(embd.data, embd.n_rows.saturating_mul(embd.n_embd), "the embedding") }
}

/// An empty batch with the limits of a context.
#[unsafe(no_mangle)]
pub extern "C" fn llama_batch_ext_init(ctx: Handle<llama_context>) -> Handle<llama_batch_ext> {
    guard(Handle::NULL, || Ok(Handle::new(llama_batch_ext(open(ctx.get())?.new_batch()))))
}

/// Frees a batch.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn llama_batch_ext_free(batch: Handle<llama_batch_ext>) {
    // SAFETY: the caller gives the batch up.
    drop(unsafe { batch.take() });
}

/// Removes every token.
#[unsafe(no_mangle)]
pub extern "C" fn llama_batch_ext_clear(batch: Option<&mut llama_batch_ext>) {
    if let Some(batch) = batch {
        batch.0.truncate(0);
    }
}

/// Adds a token and lets `fill` give it a content. If either fails, the batch stays as it was.
pub(crate) fn add(
    batch: Option<&mut llama_batch_ext>,
    seq_id: llama_seq_id,
    fill: impl FnOnce(&mut Batch, usize) -> Result<()>,
) -> Result<i32> {
    let batch = &mut required(batch, "the batch")?.0;
    Ok(match batch.add(seq_id) {
        Ok(index) => fill(batch, index).map(|()| index as i32).inspect_err(|_| batch.truncate(index))?,
        Err(AddError::Full(_)) => -1,
        Err(AddError::Sequence(_)) => -3,
    })
}

/// Applies a change to the token at `index`.
pub(crate) fn change(
    batch: Option<&mut llama_batch_ext>,
    index: i32,
    apply: impl FnOnce(&mut Batch, usize) -> Result<()>,
) -> Result<bool> {
    apply(&mut required(batch, "the batch")?.0, index as usize).map(|()| true)
}

/// Adds a token at position 0 that has no id or embedding yet. Returns its index, or -1 if the batch is full,
/// -2 if the content is invalid, and -3 if the sequence is.
#[unsafe(no_mangle)]
pub extern "C" fn llama_batch_ext_add(batch: Option<&mut llama_batch_ext>, seq_id: llama_seq_id) -> i32 {
    guard(-2, || add(batch, seq_id, |_, _| Ok(())))
}

/// `llama_batch_ext_add`, with an id.
#[unsafe(no_mangle)]
pub extern "C" fn llama_batch_ext_add_token(
    batch: Option<&mut llama_batch_ext>,
    seq_id: llama_seq_id,
    id: llama_token,
) -> i32 {
    guard(-2, || add(batch, seq_id, |batch, index| batch.set_token(index, id)))
}

/// `llama_batch_ext_add`, with a copy of an embedding.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn llama_batch_ext_add_embd(
    batch: Option<&mut llama_batch_ext>,
    seq_id: llama_seq_id,
    embd: llama_embd,
) -> i32 {
    // SAFETY: `data` holds as many floats as the struct says.
    guard(-2, || add(batch, seq_id, |batch, index| batch.set_embd(index, unsafe { embd_values(&embd) }?)))
}

/// Puts a token in one more sequence, which needs `kv_unified`.
#[unsafe(no_mangle)]
pub extern "C" fn llama_batch_ext_add_seq(batch: Option<&mut llama_batch_ext>, idx: i32, seq_id: llama_seq_id) -> bool {
    guard(false, || change(batch, idx, |batch, index| batch.add_seq_id(index, seq_id)))
}

/// Gives a token an embedding, if it has none.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn llama_batch_ext_set_embd_token(
    batch: Option<&mut llama_batch_ext>,
    idx: i32,
    embd: llama_embd,
) -> bool {
    // SAFETY: `data` holds as many floats as the struct says.
    guard(false, || change(batch, idx, |batch, index| batch.set_embd(index, unsafe { embd_values(&embd) }?)))
}

/// Whether a token is an output, with logits and, if the context gives them, an embedding.
#[unsafe(no_mangle)]
pub extern "C" fn llama_batch_ext_set_output_logits(
    batch: Option<&mut llama_batch_ext>,
    idx: i32,
    value: bool,
) -> bool {
    guard(false, || change(batch, idx, |batch, index| batch.set_output(index, value)))
}

/// The same as `llama_batch_ext_set_output_logits`.
#[unsafe(no_mangle)]
pub extern "C" fn llama_batch_ext_set_output_embd(batch: Option<&mut llama_batch_ext>, idx: i32, value: bool) -> bool {
    llama_batch_ext_set_output_logits(batch, idx, value)
}

/// Sets a token's position. An embedding under M-RoPE has four: time, height, width and one more.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn llama_batch_ext_set_pos(
    batch: Option<&mut llama_batch_ext>,
    idx: i32,
    pos: *const llama_pos,
) -> bool {
    guard(false, || {
        // SAFETY: `pos` has as many positions as the token takes.
        change(batch, idx, |batch, at| batch.set_positions(at, unsafe { array(pos, batch.n_positions(at), "pos") }?))
    })
}

/// The number that C gets for the outcome of a batch. An invalid one is left to the guard.
pub(crate) fn status(function: &str, outcome: Result<(), ProcessError>) -> Result<i32> {
    let Err(error) = outcome else { return Ok(0) };
    let (status, level) = match error {
        ProcessError::Invalid(cause) => return Err(cause),
        ProcessError::NoRoom(_) => (1, log::Level::Warn),
        ProcessError::Aborted => (2, log::Level::Info),
        ProcessError::OutOfMemory(_) => (-2, log::Level::Error),
        ProcessError::Failed(_) => (-3, log::Level::Error),
    };
    log::log!(level, "{function}: {error}");
    Ok(status)
}

/// Runs a batch, and returns:
///
/// - 0 on success;
/// - 1 if the KV cache has no free slot, and -1 if the batch is invalid, with the context as it was;
/// - 2 if the abort callback stopped it, -2 if memory ran out, and -3 if a device failed. The ubatches that were
///   finished stay in the KV cache: see `llama_memory_seq_pos_max`.
///
/// Recurrent states survive an abort. If -2 or -3 comes from a graph that was overwriting them, continuing their
/// sequences gives -1 until those are removed or restored.
#[unsafe(no_mangle)]
pub extern "C" fn llama_process(
    ctx: Handle<llama_context>,
    kind: CEnum<llama_process_type>,
    batch: Handle<llama_batch_ext>,
) -> i32 {
    guard(-1, || {
        let stage = if known(kind, "the type")? == llama_process_type::ENCODE { Stage::Encode } else { Stage::Decode };
        let outcome = open(ctx.get())?.process(stage, &required(batch.get(), "the batch")?.0);
        status("llama_process", outcome)
    })
}
