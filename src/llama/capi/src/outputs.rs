//! The results of the last batch. The context owns them, and the next batch overwrites them. If a device
//! failed before they had arrived, every function here fails.
//!
//! An index `i` is that of a token in the batch. A negative one counts back from the last output.

use std::ptr::null_mut;

use anyhow::{Context, Result};
use llama_abi::{LLAMA_TOKEN_NULL, llama_seq_id, llama_token};
use llama_runtime::{Outputs, SampledRow};

use crate::boundary::{Handle, guard};
use crate::context::{llama_context, locked, open};

/// Runs `read` once the results have arrived.
pub(crate) fn with_outputs<T>(ctx: Handle<llama_context>, read: impl FnOnce(&mut Outputs) -> Result<T>) -> Result<T> {
    locked(ctx.get(), |runtime| read(runtime.outputs()?))
}

/// A row of logits for each output, in the batch's order. NULL if the batch gave none.
#[unsafe(no_mangle)]
pub extern "C" fn llama_get_logits(ctx: Handle<llama_context>) -> *mut f32 {
    guard(null_mut(), || with_outputs(ctx, |outputs| Ok(outputs.logits(0).unwrap_or_default())))
}

/// The logits of token `i`, or what a backend sampler left of them. A negative `i` counts back from the last
/// output. NULL if the token is no output.
#[unsafe(no_mangle)]
pub extern "C" fn llama_get_logits_ith(ctx: Handle<llama_context>, i: i32) -> *mut f32 {
    guard(null_mut(), || {
        with_outputs(ctx, |outputs| {
            let sampled = outputs.sampled(i)?.and_then(|row| address(&mut row.logits));
            sampled.or(outputs.logits(outputs.row(i)?)).context("the last batch gave no logits")
        })
    })
}

/// An embedding for each output, in the batch's order. NULL unless the context gives embeddings without pooling.
#[unsafe(no_mangle)]
pub extern "C" fn llama_get_embeddings(ctx: Handle<llama_context>) -> *mut f32 {
    guard(null_mut(), || with_outputs(ctx, |outputs| Ok(outputs.embedding(0).unwrap_or_default())))
}

/// The embedding of token `i`, counted as for `llama_get_logits_ith`, or NULL.
#[unsafe(no_mangle)]
pub extern "C" fn llama_get_embeddings_ith(ctx: Handle<llama_context>, i: i32) -> *mut f32 {
    guard(null_mut(), || {
        with_outputs(ctx, |outputs| {
            outputs.embedding(outputs.row(i)?).context("the last batch gave no embeddings of single tokens")
        })
    })
}

/// A sequence's pooled embedding, or under `LLAMA_POOLING_TYPE_RANK` its scores. NULL if the last batch gave none.
#[unsafe(no_mangle)]
pub extern "C" fn llama_get_embeddings_seq(ctx: Handle<llama_context>, seq_id: llama_seq_id) -> *mut f32 {
    guard(null_mut(), || {
        with_outputs(ctx, |outputs| Ok(outputs.pooled(seq_id as usize).and_then(address).unwrap_or_default()))
    })
}

/// Whether to keep each token's input to layer `lid`. One past the last layer stands for that one's output.
#[unsafe(no_mangle)]
pub extern "C" fn llama_set_embeddings_layer_inp(ctx: Handle<llama_context>, lid: u32, value: bool) {
    guard((), || locked(ctx.get(), |runtime| runtime.set_tap(lid as usize, value)));
}

/// Each token's input to layer `lid`, in the batch's order. NULL unless it was asked for before the batch.
#[unsafe(no_mangle)]
pub extern "C" fn llama_get_embeddings_layer_inp(ctx: Handle<llama_context>, lid: u32) -> *mut f32 {
    guard(null_mut(), || {
        locked(ctx.get(), |runtime| {
            runtime.tap(lid as usize)?.and_then(address).context("that layer's inputs were not kept")
        })
    })
}

fn address<T>(values: &mut [T]) -> Option<*mut T> {
    (!values.is_empty()).then_some(values.as_mut_ptr())
}

/// Reads what a backend sampler made of an output. `None` if the context has no such samplers.
fn sampled<T>(ctx: Handle<llama_context>, i: i32, read: impl FnOnce(&mut SampledRow) -> T) -> Result<Option<T>> {
    with_outputs(ctx, |outputs| Ok(outputs.sampled(i)?.map(read)))
}

/// The token that a backend sampler chose for token `i`, or `LLAMA_TOKEN_NULL`. The sampler moves on when tokens
/// are accepted, which must be in the order of the outputs.
#[unsafe(no_mangle)]
pub extern "C" fn llama_get_sampled_token_ith(ctx: Handle<llama_context>, i: i32) -> llama_token {
    guard(None, || sampled(ctx, i, |row| row.token)).flatten().unwrap_or(LLAMA_TOKEN_NULL)
}

/// The probabilities that a backend sampler gave the candidates for token `i`, or NULL.
#[unsafe(no_mangle)]
pub extern "C" fn llama_get_sampled_probs_ith(ctx: Handle<llama_context>, i: i32) -> *mut f32 {
    guard(None, || sampled(ctx, i, |row| address(&mut row.probabilities))).flatten().unwrap_or_default()
}

/// How many `llama_get_sampled_probs_ith` gives.
#[unsafe(no_mangle)]
pub extern "C" fn llama_get_sampled_probs_count_ith(ctx: Handle<llama_context>, i: i32) -> u32 {
    guard(None, || sampled(ctx, i, |row| row.probabilities.len() as u32)).unwrap_or(0)
}

/// The logits that a backend sampler left for token `i`, or NULL.
#[unsafe(no_mangle)]
pub extern "C" fn llama_get_sampled_logits_ith(ctx: Handle<llama_context>, i: i32) -> *mut f32 {
    guard(None, || sampled(ctx, i, |row| address(&mut row.logits))).flatten().unwrap_or_default()
}

/// How many `llama_get_sampled_logits_ith` gives. In a context without samplers, the size of the vocabulary.
#[unsafe(no_mangle)]
pub extern "C" fn llama_get_sampled_logits_count_ith(ctx: Handle<llama_context>, i: i32) -> u32 {
    guard(0, || {
        let n_vocab = open(ctx.get())?.batch_limits().n_vocab;
        Ok(sampled(ctx, i, |row| row.logits.len())?.unwrap_or(n_vocab) as u32)
    })
}

/// The token that each sampled logit and probability of token `i` is for. If none was dropped, that is 0, 1, 2 and so on.
#[unsafe(no_mangle)]
pub extern "C" fn llama_get_sampled_candidates_ith(ctx: Handle<llama_context>, i: i32) -> *mut llama_token {
    guard(null_mut(), || {
        with_outputs(ctx, |outputs| {
            let kept = outputs.sampled(i).ok().flatten().and_then(|row| address(&mut row.candidates));
            Ok(kept.unwrap_or_else(|| outputs.all_token_ids().as_mut_ptr()))
        })
    })
}

/// How many candidates a backend sampler kept for token `i`, or 0 if it dropped none.
#[unsafe(no_mangle)]
pub extern "C" fn llama_get_sampled_candidates_count_ith(ctx: Handle<llama_context>, i: i32) -> u32 {
    guard(None, || sampled(ctx, i, |row| row.candidates.len() as u32)).unwrap_or(0)
}
