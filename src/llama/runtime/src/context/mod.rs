//! A context: one model with its own KV cache, backends and outputs.

mod graphs;
mod lookahead;
mod outputs;
mod params;
mod process;
mod sampling;
mod setup;
mod speculative;
mod state;
mod timings;
mod training;

use std::collections::HashMap;
use std::ffi::c_void;
use std::ops::RangeInclusive;
use std::sync::Arc;

use anyhow::Result;
use ggml_client::{BufferType, Callback, Graph, Scheduler, SchedulerParams, Threads};
use graphs::LoadedGraph;
use llama_models::blocks::Pooling;
use llama_models::{Encoded, Options, Site, Traits};
use lookahead::Lookahead;
pub use outputs::Outputs;
pub use params::{ContextParams, FlashAttention, Sizes};
pub use process::ProcessError;
pub use sampling::{GraphSampler, Sampled, SampledRow};
pub use setup::MemoryBreakdown;
use speculative::DraftLinks;
pub use speculative::Target;
pub use state::{StateFile, StateOptions};
use timings::Stopwatch;
pub use timings::Timings;
use training::Trainer;
pub use training::TrainingParams;

use crate::adapters::Adapters;
use crate::memory::Snapshot;
use crate::moe_cache::MoeCache;
use crate::{BatchLimits, Lora, Memory, Model};

pub struct Context {
    model: Arc<Model>,
    sizes: Sizes,
    /// Whether attention is causal. It changes the masks, and not the graph.
    pub causal: bool,
    /// n_threads for decode (one token), and n_threads_batch for prefill.
    pub threads: [Threads; 2],
    abort: Callback<unsafe extern "C" fn(*mut c_void) -> bool>,
    /// It is declared, and so dropped, before the tensors that a running graph may still use.
    scheduler: Scheduler,
    scheduler_params: SchedulerParams,
    /// The graph that the scheduler holds. Whoever changes the options, adapters or samplers drops it.
    loaded: Option<LoadedGraph>,
    options: Options,
    adapters: Adapters,
    samplers: HashMap<usize, Box<dyn GraphSampler>>,
    memory: Option<Memory>,
    moe_cache: Option<MoeCache>,
    draft_links: DraftLinks,
    encoded: Encoded,
    outputs: Outputs,
    lookahead: Lookahead,
    /// The data of the states that were saved on the devices, by the id that each was saved under.
    snapshots: HashMap<i32, Snapshot>,
    /// What the compute buffers would take, if the model was loaded with no_alloc.
    no_alloc_compute_sizes: Vec<(BufferType, usize)>,
    /// The last graph that a caller asked for with `llama_graph_reserve`.
    reserved_graph: Option<Graph>,
    stopwatch: Stopwatch,
    trainer: Option<Trainer>,
}

impl Context {
    pub fn sizes(&self) -> Sizes {
        self.sizes
    }

    pub fn pooling(&self) -> Pooling {
        self.options.pooling
    }

    /// How many tokens a recurrent state can be rolled back by.
    pub fn n_rs_seq(&self) -> usize {
        self.options.drafting.n_rs_seq
    }

    /// The traits of the network that the context runs: the main one, or the MTP layers.
    fn traits(&self) -> &Traits {
        self.model.body().map_or(&self.model.traits, |body| &body.network(self.draft_links.is_mtp).traits)
    }

    pub fn batch_limits(&self) -> BatchLimits {
        let hparams = &self.model.hparams;
        let traits = self.traits();
        let n_embd_enc = traits.draft.feature_width.unwrap_or(traits.n_embd_inp);
        BatchLimits {
            n_batch: self.sizes.n_batch,
            n_seq_max: self.sizes.n_seq_max,
            n_vocab: hparams.n_vocab,
            n_embd_inp: if traits.draft.variant.is_some() { n_embd_enc } else { traits.n_embd_inp },
            n_embd_enc,
            n_embd_state: traits.draft.state_width,
            n_positions: traits.n_positions(),
        }
    }

    pub fn memory(&self) -> Option<&Memory> {
        self.memory.as_ref()
    }

    /// The memory, to edit its sequences.
    pub fn memory_mut(&mut self) -> Option<&mut Memory> {
        self.memory.as_mut()
    }

    /// Waits until the devices are idle.
    pub fn synchronize(&mut self) {
        self.scheduler.synchronize();
        self.stopwatch.stop();
    }

    /// [`synchronize`](Self::synchronize), for a caller that will rely on the work. It fails if a device has.
    pub fn finish_work(&mut self) -> Result<()> {
        self.synchronize();
        Ok(self.scheduler.backends().status()?)
    }

    /// The results of the last batch, once they are there. It fails if a device failed before they were.
    pub fn outputs(&mut self) -> Result<&mut Outputs> {
        self.synchronize();
        self.receive_outputs()?;
        Ok(&mut self.outputs)
    }

    /// Checks the last batch's results once, for a failed device and for NaN. The devices must be idle.
    fn receive_outputs(&mut self) -> Result<()> {
        if self.outputs.are_pending {
            self.scheduler.backends().status()?;
            self.outputs.are_pending = false;
            if let Some(memory) = &mut self.memory
                && self.outputs.has_nan()
            {
                memory.stale_nan().note_nan(self.outputs.seq_ids);
            }
        }
        Ok(())
    }

    fn is_abortable(&self) -> bool {
        self.abort.parts().0.is_some()
    }

    pub fn set_abort_callback(&mut self, abort: Callback<unsafe extern "C" fn(*mut c_void) -> bool>) {
        // Guesses that were computed without a callback do not know how often to call one.
        if !self.is_abortable() && abort.parts().0.is_some() {
            self.lookahead.interrupt();
        }
        self.abort = abort;
    }

    /// For a setting that changes a token's results.
    fn discard_graph_and_guesses(&mut self) {
        self.loaded = None;
        self.lookahead.interrupt();
    }

    pub fn set_embeddings(&mut self, wanted: bool) {
        if std::mem::replace(&mut self.options.embeddings, wanted) != wanted {
            self.discard_graph_and_guesses();
        }
    }

    /// The adapters must be this model's.
    pub fn set_loras(&mut self, loras: Vec<(Arc<Lora>, f32)>) {
        if self.adapters.set_loras(loras) {
            self.discard_graph_and_guesses();
        }
    }

    /// Adds a vector after each of `layers`. `vectors` has one for each layer from the second on.
    pub fn set_control_vector(&mut self, vectors: &[f32], layers: RangeInclusive<i32>) -> Result<()> {
        self.adapters.set_control_vector(&self.model, vectors, layers)?;
        self.discard_graph_and_guesses();
        Ok(())
    }

    /// The buffer type of the logits, which decides what backend sampling can do.
    pub fn logits_buffer_type(&self) -> Result<BufferType> {
        Ok(self.model.body()?.devices.device_of(Site::Output).buffer_type())
    }

    pub fn set_sampler(&mut self, seq_id: usize, sampler: Option<Box<dyn GraphSampler>>) {
        if sampler.is_some() || self.samplers.contains_key(&seq_id) {
            self.loaded = None;
        }
        match sampler {
            Some(sampler) => self.samplers.insert(seq_id, sampler),
            None => self.samplers.remove(&seq_id),
        };
        self.outputs.has_samplers = !self.samplers.is_empty();
    }
}
