//! From a context's output to a token.

use anyhow::{Context, Result, ensure};
use llama::NextToken;
use llama_abi::{LLAMA_TOKEN_NULL, llama_sampler, llama_token, llama_token_data_array};
use llama_sampling::Candidate;

use super::{try_accept, try_apply};
use crate::boundary::{Handle, array, guard};
use crate::context::{llama_context, open};

/// # Safety
/// The sampler must be live.
unsafe fn select(sampler: *mut llama_sampler, candidates: &mut [Candidate]) -> Result<llama_token> {
    let data = candidates.as_mut_ptr().cast();
    let mut list = llama_token_data_array { data, size: candidates.len(), selected: -1, sorted: false };
    // SAFETY: a `Candidate` is laid out as a `llama_token_data`, and a sampler leaves a valid list.
    let left = unsafe {
        try_apply(sampler, &raw mut list)?;
        array(list.data, list.size, "the list of candidates")?
    };
    let selected = left.get(list.selected as usize);
    Ok(selected.context("no token was selected; a chain must end with dist, greedy or the like")?.id)
}

/// Selects a token from output `idx` of the last decode, accepts it and returns it. -1 is the last output.
///
/// It returns `LLAMA_TOKEN_NULL` if that output has no logits, nothing is selected or a custom sampler throws. With a
/// backend sampler, take a sequence's outputs in order and skip none.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn llama_sampler_sample(
    smpl: *mut llama_sampler,
    ctx: Handle<llama_context>,
    idx: i32,
) -> llama_token {
    guard(LLAMA_TOKEN_NULL, || {
        ensure!(!smpl.is_null(), "the sampler is NULL");
        let token = match open(ctx.get())?.next_token(idx)? {
            NextToken::Selected(token) => token,
            // SAFETY: the sampler is live.
            NextToken::Among(mut candidates) => unsafe { select(smpl, &mut candidates) }?,
        };
        // SAFETY: the sampler is live.
        unsafe { try_accept(smpl, token) }?;
        Ok(token)
    })
}
