//! Batches as plain arrays, which the caller fills.

use std::ptr;

use anyhow::{Context, Result, ensure};
use llama::{Batch, ProcessError, Stage};
use llama_abi::{llama_batch, llama_token};
use llama_runtime::BatchLimits;

use crate::batch_ext::status;
use crate::boundary::{Handle, array, guard, terminated};
use crate::context::{llama_context, open};

const EMPTY: llama_batch = llama_batch {
    n_tokens: 0,
    token: ptr::null_mut(),
    embd: ptr::null_mut(),
    pos: ptr::null_mut(),
    n_seq_id: ptr::null_mut(),
    seq_id: ptr::null_mut(),
    logits: ptr::null_mut(),
};

/// # Safety
/// `data` must be null, or hold `len` elements that stay as they are for `'a`.
unsafe fn optional<'a, T>(data: *mut T, len: usize) -> Result<Option<&'a [T]>> {
    // SAFETY: `array` asks the same.
    (!data.is_null()).then(|| unsafe { array(data, len, "an array") }).transpose()
}

/// # Safety
/// Each array must be null or as long as the batch says.
unsafe fn convert(arrays: &llama_batch, limits: BatchLimits, stage: Stage) -> Result<Batch> {
    let len = usize::try_from(arrays.n_tokens).ok().filter(|&len| len <= limits.n_batch);
    let len =
        len.with_context(|| format!("the batch has {} tokens, and n_batch is {}", arrays.n_tokens, limits.n_batch))?;
    // Beside tokens, the rows of `embd` are their hidden states, for MTP.
    let has_tokens = !arrays.token.is_null();
    let n_embd_state = if has_tokens { limits.n_embd_state } else { None };
    let n_embd = n_embd_state.unwrap_or(if stage == Stage::Encode { limits.n_embd_enc } else { limits.n_embd_inp });
    let n_positions = if has_tokens { 1 } else { limits.n_positions };

    // SAFETY: `token` is null or has an element for each token.
    let tokens = unsafe { optional(arrays.token, len) }?;
    // SAFETY: `embd` is null or has a row for each token.
    let embeddings = unsafe { optional(arrays.embd, len * n_embd) }?;
    // SAFETY: `pos` is null or has each token's positions.
    let positions = unsafe { optional(arrays.pos, len * n_positions) }?;
    // SAFETY: `n_seq_id` is null or has an element for each token.
    let n_seq_ids = unsafe { optional(arrays.n_seq_id, len) }?;
    // SAFETY: `seq_id` is null or has a list for each token.
    let seq_id_lists = unsafe { optional(arrays.seq_id, len) }?;
    // SAFETY: `logits` is null or has an element for each token.
    let outputs = unsafe { optional(arrays.logits, len) }?;

    let mut batch = Batch::new(limits);
    for at in 0..len {
        let n_seq_id = n_seq_ids.map_or(1, |counts| counts[at]);
        ensure!((1..=llama_models::MAX_SEQUENCES as i32).contains(&n_seq_id), "token {at} is in {n_seq_id} sequences");
        let seq_ids = match seq_id_lists {
            // SAFETY: the token's list is as long as its `n_seq_id` says.
            Some(lists) => unsafe { array(lists[at], n_seq_id, "a list of sequences") }?,
            None => &[0],
        };
        batch.add(seq_ids[0])?;
        for &seq_id in &seq_ids[1..] {
            batch.add_seq_id(at, seq_id)?;
        }
        if let Some(tokens) = tokens {
            batch.set_token(at, tokens[at])?;
        }
        if let Some(row) = embeddings.map(|all| &all[at * n_embd..][..n_embd]) {
            if !has_tokens {
                batch.set_embd(at, row)?;
            } else if n_embd_state.is_some() {
                batch.set_state(at, row)?;
            }
        }
        if let Some(positions) = positions {
            let own: [i32; 4] = std::array::from_fn(|axis| positions.get(axis * len + at).copied().unwrap_or(0));
            batch.set_positions(at, &own[..n_positions])?;
        }
        batch.set_output(at, outputs.map_or(at + 1 == len, |outputs| outputs[at] != 0))?;
    }
    Ok(batch)
}

/// # Safety
/// Each array must be null or as long as the batch says.
unsafe fn process(context: Option<&llama_context>, arrays: &llama_batch, stage: Stage) -> Result<(), ProcessError> {
    let context = open(context).map_err(ProcessError::Invalid)?;
    // SAFETY: the arrays are as long as the batch says.
    let mut batch = unsafe { convert(arrays, context.batch_limits(), stage) }.map_err(ProcessError::before_start)?;
    if arrays.pos.is_null() { context.process_next(stage, &mut batch) } else { context.process(stage, &batch) }
}

/// A batch that continues sequence 0 with the caller's tokens, and has the last as its output. It needs no freeing.
#[unsafe(no_mangle)]
pub extern "C" fn llama_batch_get_one(tokens: *mut llama_token, n_tokens: i32) -> llama_batch {
    llama_batch { n_tokens, token: tokens, ..EMPTY }
}

/// Programs replace and free single arrays themselves, so these come from C's allocator.
fn zeros<T>(len: usize, failed: &mut bool) -> *mut T {
    // The other arrays of an impossible batch are vast too, and some allocators would fill them.
    if *failed {
        return ptr::null_mut();
    }
    // SAFETY: `calloc` takes any sizes.
    let data = unsafe { libc::calloc(len.max(1), size_of::<T>()) };
    *failed |= data.is_null();
    data.cast()
}

/// An empty batch with room for `n_tokens`, each in up to `n_seq_max` sequences. It holds token ids if
/// `embd` is 0, and else embeddings of that length. If it cannot be made, all its arrays are NULL.
#[unsafe(no_mangle)]
pub extern "C" fn llama_batch_init(n_tokens: i32, embd: i32, n_seq_max: i32) -> llama_batch {
    guard(EMPTY, || {
        ensure!(n_tokens >= 0 && embd >= 0 && n_seq_max >= 0, "a size is negative");
        let len = n_tokens as usize;
        let failed = &mut false;
        let batch = llama_batch {
            n_tokens: 0,
            token: if embd == 0 { zeros(len, failed) } else { ptr::null_mut() },
            embd: if embd == 0 { ptr::null_mut() } else { zeros(len.saturating_mul(embd as usize), failed) },
            pos: zeros(len * if embd == 0 { 1 } else { 4 }, failed),
            n_seq_id: zeros(len, failed),
            seq_id: zeros(len + 1, failed),
            logits: zeros(len, failed),
        };
        for at in 0..len {
            if *failed {
                break;
            }
            // SAFETY: the array was allocated, with a null after the last list.
            unsafe { batch.seq_id.add(at).write(zeros(n_seq_max as usize, failed)) };
        }
        if *failed {
            // SAFETY: each array is null or was just allocated.
            unsafe { llama_batch_free(batch) };
            anyhow::bail!("there is no memory for {len} tokens");
        }
        Ok(batch)
    })
}

/// Frees the arrays of a batch from `llama_batch_init`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn llama_batch_free(batch: llama_batch) {
    let llama_batch { token, embd, pos, n_seq_id, seq_id, logits, .. } = batch;
    // SAFETY: each array is null or from C's allocator, and the lists end with null.
    unsafe {
        for list in terminated(seq_id, |list| list.is_null()) {
            libc::free(list.cast());
        }
        for array in [token.cast(), embd.cast(), pos.cast(), n_seq_id.cast(), seq_id.cast(), logits.cast()] {
            libc::free(array);
        }
    }
}

/// `llama_process` with `LLAMA_PROCESS_TYPE_ENCODE`, for a plain batch.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn llama_encode(ctx: Handle<llama_context>, batch: llama_batch) -> i32 {
    // SAFETY: each array is null or as long as the batch says.
    guard(-1, || status("llama_encode", unsafe { process(ctx.get(), &batch, Stage::Encode) }))
}

/// `llama_process` with `LLAMA_PROCESS_TYPE_DECODE`, for a plain batch.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn llama_decode(ctx: Handle<llama_context>, batch: llama_batch) -> i32 {
    // SAFETY: each array is null or as long as the batch says.
    guard(-1, || status("llama_decode", unsafe { process(ctx.get(), &batch, Stage::Decode) }))
}
