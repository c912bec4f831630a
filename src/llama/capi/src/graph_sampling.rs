//! Attaching sampler chains to a context, so that they run inside its graph.

use std::ptr::{self, NonNull};

use anyhow::{Context as _, Result, ensure};
use ggml_client::Tensor;
use llama_runtime::{Context, GraphSampler, Sampled};

use crate::boundary::{Handle, call_back, guard};
use crate::context::{llama_context, lock};
use crate::sampler::{
    backend_begin, backend_n_tensors, llama_sampler, llama_sampler_chain_get, llama_sampler_chain_n,
    llama_sampler_data, llama_sampler_i,
};
use crate::types::llama_seq_id;

/// A chain for one sequence.
#[repr(C)]
pub struct llama_sampler_seq_config {
    pub seq_id: llama_seq_id,
    pub sampler: *mut llama_sampler,
}

/// A chain that the caller keeps alive.
struct Attached {
    chain: NonNull<llama_sampler>,
}

// SAFETY: a sampler is tied to no thread, and the context calls it from one at a time.
unsafe impl Send for Attached {}

impl Attached {
    fn interface(&self) -> &llama_sampler_i {
        // SAFETY: the chain is live, and a chain always has an interface.
        unsafe { &*self.chain.as_ref().iface }
    }
}

impl GraphSampler for Attached {
    fn begin_batch(&self) {
        // SAFETY: the chain is live.
        unsafe { backend_begin(self.chain.as_ptr()) }
    }

    fn begin_graph(&self) {
        // SAFETY: the function is the live chain's own.
        self.interface().backend_reset.inspect(|reset| call_back(|| unsafe { reset(self.chain.as_ptr()) }));
    }

    fn build<'g>(&self, logits: Tensor<'g>) -> Sampled<Tensor<'g>> {
        let (graph, none) = (logits.graph(), ptr::null_mut());
        // SAFETY: the chain is live.
        let (tensors, nodes) = graph.lend(unsafe { backend_n_tensors(self.chain.as_ptr()) });
        let mut data = llama_sampler_data { logits: logits.as_ptr(), probs: none, sampled: none, candidates: none };
        // SAFETY: the function is the live chain's own, and the tensors that it leaves are in this graph.
        let [token, logits, probabilities, candidates] = unsafe {
            self.interface()
                .backend_apply
                .inspect(|apply| call_back(|| apply(self.chain.as_ptr(), tensors, nodes, &mut data)));
            [data.sampled, data.logits, data.probs, data.candidates].map(|tensor| graph.adopt(tensor))
        };
        Sampled { token, logits, probabilities, candidates }
    }

    fn fill_inputs(&self) {
        // SAFETY: the function is the live chain's own, and the graph that it added to has memory.
        self.interface().backend_set_input.inspect(|fill| call_back(|| unsafe { fill(self.chain.as_ptr()) }));
    }
}

impl llama_sampler_seq_config {
    /// Returns false for an empty chain, which leaves the sequence with none.
    ///
    /// # Safety
    /// The sampler must be null, or live for as long as it is attached and batches are run.
    pub(crate) unsafe fn attach(&self, context: &mut Context) -> Result<bool> {
        let (&Self { seq_id, sampler }, sizes) = (self, context.sizes());
        let sequence = usize::try_from(seq_id).ok().filter(|&it| it < sizes.n_seq_max);
        let sequence = sequence.with_context(|| format!("there is no sequence {seq_id}"))?;
        let Some(chain) = NonNull::new(sampler) else {
            context.set_sampler(sequence, None);
            return Ok(true);
        };
        // SAFETY: as required above.
        let attached = unsafe {
            ensure!(!llama_sampler_chain_get(sampler, -1).is_null(), "only a chain can run inside the graph");
            let attached = Attached { chain };
            let (home, outputs) = (context.logits_buffer_type()?.as_ptr(), sizes.n_outputs_max_per_seq as u32);
            attached
                .interface()
                .backend_init
                .filter(|_| llama_sampler_chain_n(sampler) > 0)
                .map(|init| call_back(|| init(sampler, home, outputs)))
                .map(|_| attached)
        };
        let accepted = attached.is_some();
        context.set_sampler(sequence, attached.map(|it| Box::new(it) as Box<dyn GraphSampler>));
        Ok(accepted)
    }
}

/// Runs a chain inside the graph for one sequence's outputs, or with NULL stops doing so. As many of its first
/// samplers as the device supports run there, and `llama_sampler_sample` does the rest. The caller keeps the chain
/// alive. Returns whether it was attached.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn llama_set_sampler(
    ctx: Handle<llama_context>,
    seq_id: llama_seq_id,
    smpl: *mut llama_sampler,
) -> bool {
    // SAFETY: the caller's promise.
    guard(false, || unsafe { llama_sampler_seq_config { seq_id, sampler: smpl }.attach(&mut *lock(ctx.get())?) })
}
