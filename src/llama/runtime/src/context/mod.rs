//! A context: one model at work, with its own memory, devices and results.

mod drafting;
mod graphs;
mod outputs;
mod params;
mod process;
mod sampling;
mod setup;
mod state;
mod timings;
mod training;

use std::collections::HashMap;
use std::ffi::c_void;
use std::ops::RangeInclusive;
use std::sync::Arc;

use anyhow::Result;
use drafting::Links;
pub use drafting::Target;
use ggml_client::{BufferType, Callback, Graph, Scheduler, SchedulerParams, Threads};
use graphs::Loaded;
use llama_models::blocks::Pooling;
use llama_models::{Encoded, Options, Site, Traits};
pub use outputs::Outputs;
pub use params::{ContextParams, FlashAttention, Sizes};
pub use process::ProcessError;
pub use sampling::{GraphSampler, Sampled, SampledRow};
pub use setup::Usage;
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
    /// Whether a token sees only those before it. It changes the masks, and not the graph.
    pub causal: bool,
    /// For one token, and for several.
    pub threads: [Threads; 2],
    abort: Callback<unsafe extern "C" fn(*mut c_void) -> bool>,
    /// Declared before all that its work may still be using.
    scheduler: Scheduler,
    scheduler_params: SchedulerParams,
    /// The graph that the scheduler holds. Whoever changes the options, adapters or samplers drops it.
    loaded: Option<Loaded>,
    options: Options,
    adapters: Adapters,
    samplers: HashMap<usize, Box<dyn GraphSampler>>,
    memory: Option<Memory>,
    moe_cache: Option<MoeCache>,
    links: Links,
    encoded: Encoded,
    outputs: Outputs,
    /// The data of the states that were saved on the devices, by the id that each was saved under.
    snapshots: HashMap<i32, Snapshot>,
    /// What the compute buffers would take, if the model has no weights.
    imagined_compute: Vec<(BufferType, usize)>,
    /// The last graph that a caller asked to see.
    shown: Option<Graph>,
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

    /// How many tokens a recurrent state can be taken back by.
    pub fn n_rs_seq(&self) -> usize {
        self.options.drafting.n_rs_seq
    }

    /// Those of the network that the context runs.
    fn traits(&self) -> &Traits {
        self.model.body().map_or(&self.model.traits, |body| &body.network(self.links.predicts).traits)
    }

    pub fn batch_limits(&self) -> BatchLimits {
        let (dims, traits) = (&self.model.hparams, self.traits());
        let encoded_width = traits.draft.feature_width.unwrap_or(traits.n_embd_inp);
        let Sizes { n_batch: capacity, n_seq_max: n_sequences, .. } = self.sizes;
        BatchLimits {
            capacity,
            n_seq_max: n_sequences,
            n_vocab: dims.n_vocab,
            n_embd_inp: if traits.draft.variant.is_some() { encoded_width } else { traits.n_embd_inp },
            encoded_width,
            state_width: traits.draft.state_width,
            n_positions: traits.n_positions(),
        }
    }

    pub fn memory(&self) -> Option<&Memory> {
        self.memory.as_ref()
    }

    /// The memory, for changes to its books.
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

    /// Takes the first look at the last batch's results. The devices must be idle.
    fn receive_outputs(&mut self) -> Result<()> {
        if self.outputs.are_pending {
            self.scheduler.backends().status()?;
            self.outputs.are_pending = false;
            if let Some(memory) = self.memory.as_mut().filter(|_| self.outputs.has_nan()) {
                memory.suspect(self.outputs.sequences);
            }
        }
        Ok(())
    }

    fn is_abortable(&self) -> bool {
        self.abort.parts().0.is_some()
    }

    pub fn set_abort_callback(&mut self, abort: Callback<unsafe extern "C" fn(*mut c_void) -> bool>) {
        self.abort = abort;
    }

    pub fn set_embeddings(&mut self, wanted: bool) {
        if std::mem::replace(&mut self.options.embeddings, wanted) != wanted {
            self.loaded = None;
        }
    }

    /// The adapters must be this model's.
    pub fn set_loras(&mut self, loras: Vec<(Arc<Lora>, f32)>) {
        if self.adapters.set_loras(loras) {
            self.loaded = None;
        }
    }

    /// Adds a vector after each of `layers`. `vectors` has one for each layer from the second on.
    pub fn set_control_vector(&mut self, vectors: &[f32], layers: RangeInclusive<i32>) -> Result<()> {
        self.adapters.set_steering(&self.model, vectors, layers)?;
        self.loaded = None;
        Ok(())
    }

    /// The memory that the logits lie in, which decides what a sampler can do in the graph.
    pub fn logits_buffer_type(&self) -> Result<BufferType> {
        Ok(self.model.body()?.devices.home(Site::Output).buffer_type())
    }

    pub fn set_sampler(&mut self, sequence: usize, sampler: Option<Box<dyn GraphSampler>>) {
        if sampler.is_some() || self.samplers.contains_key(&sequence) {
            self.loaded = None;
        }
        self.samplers.remove(&sequence);
        self.samplers.extend(sampler.map(|sampler| (sequence, sampler)));
        self.outputs.has_samplers = !self.samplers.is_empty();
    }
}
