//! Backend sampling: chains that run inside a context's graph.

use std::ptr::{self, NonNull};

use anyhow::{Context as _, Result};
use ggml_client::Tensor;
use llama_abi::{llama_sampler, llama_sampler_data, llama_seq_id};
use llama_runtime::{Context, GraphSampler, Sampled};

use super::chain::{as_chain, leaves};
use super::{builtin, call};
use crate::boundary::{Handle, call_back, guard};
use crate::context::{llama_context, locked};

/// The room in the graph for the tensors that one custom sampler adds.
const TENSORS_FOR_CUSTOM_SAMPLER: usize = 512;

/// A chain that the caller keeps alive.
struct Attached(NonNull<llama_sampler>);

// SAFETY: a sampler is tied to no thread, and the context calls it from one at a time.
unsafe impl Send for Attached {}

impl GraphSampler for Attached {
    /// Random numbers that were drawn for outputs that were never accepted are drawn again.
    fn begin_batch(&self) {
        // SAFETY: the chain, and so each sampler in it, is live.
        unsafe {
            for leaf in leaves(self.0.as_ptr()) {
                builtin::roll_back(leaf);
            }
        }
    }

    fn begin_graph(&self) {
        // SAFETY: the chain is live.
        call_back(|| unsafe { call!(self.0.as_ptr(), backend_reset) });
    }

    fn build<'g>(&self, logits: Tensor<'g>) -> Sampled<Tensor<'g>> {
        let graph = logits.graph();
        let none = ptr::null_mut();
        let mut data = llama_sampler_data { logits: logits.as_ptr(), probs: none, sampled: none, candidates: none };
        // SAFETY: the chain is live, and the tensors that it leaves in `data` are in this graph.
        let [token, logits, probabilities, candidates] = unsafe {
            let n_tensors = |leaf: *mut llama_sampler| builtin::n_tensors(leaf).unwrap_or(TENSORS_FOR_CUSTOM_SAMPLER);
            let (context, nodes) = graph.as_raw_parts(leaves(self.0.as_ptr()).into_iter().map(n_tensors).sum());
            call_back(|| call!(self.0.as_ptr(), backend_apply, context, nodes, &raw mut data));
            [data.sampled, data.logits, data.probs, data.candidates].map(|tensor| graph.adopt(tensor))
        };
        Sampled { token, logits, probabilities, candidates }
    }

    fn fill_inputs(&self) {
        // SAFETY: the chain is live, and the graph that it added to has memory.
        call_back(|| unsafe { call!(self.0.as_ptr(), backend_set_input) });
    }
}

/// Returns false for an empty chain, which leaves the sequence with none.
///
/// # Safety
/// The sampler must be null, or live for as long as it is attached and batches are run.
pub(crate) unsafe fn attach_to_backend(
    context: &mut Context,
    seq_id: llama_seq_id,
    sampler: *mut llama_sampler,
) -> Result<bool> {
    let sizes = context.sizes();
    let sequence = usize::try_from(seq_id).ok().filter(|&it| it < sizes.n_seq_max);
    let sequence = sequence.with_context(|| format!("there is no sequence {seq_id}"))?;
    let Some(pointer) = NonNull::new(sampler) else {
        context.set_sampler(sequence, None);
        return Ok(true);
    };
    // SAFETY: the sampler is live.
    let chain = unsafe { as_chain(sampler) }.context("only a chain can run inside the graph")?;
    let buffer_type = context.logits_buffer_type()?.as_ptr();
    if chain.len() == 0 {
        context.set_sampler(sequence, None);
        return Ok(false);
    }
    // SAFETY: the sampler and the buffer type are live.
    call_back(|| unsafe { call!(sampler, backend_init, buffer_type, sizes.n_outputs_max_per_seq as u32) });
    context.set_sampler(sequence, Some(Box::new(Attached(pointer))));
    Ok(true)
}

/// Runs a chain inside the graph for one sequence's outputs, or with NULL stops doing so. As many of its first
/// samplers as the backend supports run there, and `llama_sampler_sample` does the rest. The caller keeps the chain
/// alive. Returns whether it was attached.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn llama_set_sampler(
    ctx: Handle<llama_context>,
    seq_id: llama_seq_id,
    smpl: *mut llama_sampler,
) -> bool {
    // SAFETY: the caller keeps the chain alive for the context's batches.
    guard(false, || locked(ctx.get(), |runtime| unsafe { attach_to_backend(runtime, seq_id, smpl) }))
}
