//! From a context's output to a token.

use anyhow::{Context, Result, ensure};

use super::{llama_sampler, llama_token_data, llama_token_data_array, try_accept, try_apply};
use crate::boundary::{Handle, array, guard};
use crate::context::llama_context;
use crate::outputs::*;
use crate::types::{LLAMA_TOKEN_NULL, llama_token};

/// The candidates that samplers in the graph have left, or else all tokens.
unsafe fn gather(ctx: Handle<llama_context>, index: i32) -> Result<Vec<llama_token_data>> {
    let mut out = Vec::new();
    // SAFETY: the caller's promise, and the context says how long each of its arrays is.
    unsafe {
        let narrowed = llama_get_sampled_logits_ith(ctx, index);
        if narrowed.is_null() {
            let n_vocab = ctx.get().map_or(0, |context| context.limits.n_vocab);
            let logits = array(llama_get_logits_ith(ctx, index), n_vocab, "the row of logits")?;
            out.extend(logits.iter().enumerate().map(|(id, &logit)| llama_token_data { id: id as i32, logit, p: 0.0 }));
            return Ok(out);
        }
        let len = llama_get_sampled_logits_count_ith(ctx, index);
        let ids = array(llama_get_sampled_candidates_ith(ctx, index), len, "the list of candidates")?;
        let logits = array(narrowed, len, "the row of logits")?;
        out.extend(ids.iter().zip(logits).map(|(&id, &logit)| llama_token_data { id, logit, p: 0.0 }));
        let probabilities =
            array(llama_get_sampled_probs_ith(ctx, index), llama_get_sampled_probs_count_ith(ctx, index), "");
        out.iter_mut().zip(probabilities.unwrap_or_default()).for_each(|(candidate, &p)| candidate.p = p);
    }
    Ok(out)
}

unsafe fn select(sampler: *mut llama_sampler, candidates: &mut [llama_token_data]) -> Result<llama_token> {
    let mut list =
        llama_token_data_array { data: candidates.as_mut_ptr(), size: candidates.len(), selected: -1, sorted: false };
    // SAFETY: the caller's promise, and a sampler leaves a valid list.
    let left = unsafe {
        try_apply(sampler, &raw mut list)?;
        array(list.data, list.size, "the list of candidates")?
    };
    Ok(left
        .get(list.selected as usize)
        .context("no token was selected; a chain must end with dist, greedy or the like")?
        .id)
}

/// Selects a token from output `idx` of the last decode, accepts it and returns it. -1 is the last output.
///
/// It returns `LLAMA_TOKEN_NULL` if that output has no logits, nothing is selected or a custom sampler throws. If the
/// sampler runs in the context's graph, take a sequence's outputs in order and skip none.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn llama_sampler_sample(
    smpl: *mut llama_sampler,
    ctx: Handle<llama_context>,
    idx: i32,
) -> llama_token {
    // SAFETY: the caller's promise.
    guard(LLAMA_TOKEN_NULL, || unsafe {
        ensure!(!smpl.is_null(), "the sampler is NULL");
        let mut token = llama_get_sampled_token_ith(ctx, idx);
        if token == LLAMA_TOKEN_NULL {
            token = select(smpl, &mut gather(ctx, idx)?)?;
        }
        try_accept(smpl, token)?;
        Ok(token)
    })
}
