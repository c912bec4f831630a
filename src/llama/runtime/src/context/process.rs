//! `llama_decode` and `llama_encode`: checking a batch, splitting it, and computing each ubatch. It is the same for
//! prefill and for decode.

use anyhow::{Result, ensure};
use ggml_client::Threads;
use llama_models::{Encoded, InputSource, MemoryView, SeqSet, Stage, Ubatch};

use super::Context;
use super::graphs::NoMemory;
use crate::batch::Rules;
use crate::moe_cache::upload_experts;
use crate::{Batch, Memory};

#[derive(Debug, thiserror::Error)]
pub enum ProcessError {
    /// Nothing was changed.
    #[error("{0:#}")]
    Invalid(anyhow::Error),
    /// Nothing was changed.
    #[error("the memory has no room for {0} more tokens")]
    NoRoom(usize),
    /// After this and the next two, the ubatches that were finished stay in the memory.
    #[error("the abort callback stopped the batch")]
    Aborted,
    #[error("{0:#}")]
    OutOfMemory(anyhow::Error),
    #[error("{0:#}")]
    Failed(anyhow::Error),
}

impl From<anyhow::Error> for ProcessError {
    fn from(error: anyhow::Error) -> Self {
        match error.downcast_ref() {
            Some(ggml_client::Error::Aborted) => Self::Aborted,
            _ if Self::is_out_of_memory(&error) => Self::OutOfMemory(error),
            _ => Self::Failed(error),
        }
    }
}

/// Runs `body`, in which an exception from a backend or a callback becomes an error like any other.
pub(super) fn or_exception<T>(body: impl FnOnce() -> Result<T>) -> Result<T> {
    ggml_client::catch_raised(body).map_err(ggml_client::Error::Exception)?
}

impl ProcessError {
    pub(super) fn is_out_of_memory(error: &anyhow::Error) -> bool {
        use ggml_client::Error::{Exception, NoComputeBuffers, OutOfMemory};
        match error.downcast_ref() {
            Some(NoComputeBuffers | OutOfMemory { .. }) => true,
            Some(Exception(exception)) => exception.is_out_of_memory,
            _ => false,
        }
    }

    /// For an error from before a batch has started: it is the batch's fault, unless memory or a device failed.
    pub fn before_start(error: anyhow::Error) -> Self {
        if error.is::<ggml_client::Error>() { error.into() } else { Self::Invalid(error) }
    }
}

impl Context {
    /// Gives a batch's entries the positions that follow their sequences.
    pub fn continue_sequences(&self, stage: Stage, batch: &mut Batch) -> Result<()> {
        let memory = self.memory_for(stage);
        batch.continue_sequences(|seq_id| memory?.seq_pos_range(seq_id).map(|held| *held.end()))
    }

    pub(super) fn wants_all_outputs(&self, stage: Stage) -> bool {
        self.options.embeddings || stage == Stage::Encode && self.memory.is_some()
    }

    /// Encoding reads a batch all at once and keeps nothing of it. A model without a memory can only do that.
    pub fn process(&mut self, stage: Stage, batch: &Batch) -> Result<(), ProcessError> {
        let has_rows = self.bind_source_rows(batch).map_err(ProcessError::before_start)?;
        let outcome = self
            .with_target_memory(|context| context.process_ubatches(stage, batch))
            .map_err(ProcessError::before_start)?;
        if has_rows {
            self.scheduler.synchronize();
        }
        outcome
    }

    /// The memory, if this stage attends to it.
    pub(super) fn memory_for(&self, stage: Stage) -> Option<&Memory> {
        if stage == Stage::Decode { self.memory.as_ref() } else { None }
    }

    /// The memory, if a batch adds to it.
    fn writable_memory(&mut self, stage: Stage) -> Option<&mut Memory> {
        if stage == Stage::Decode && !self.borrows_memory() { self.memory.as_mut() } else { None }
    }

    fn process_ubatches(&mut self, stage: Stage, batch: &Batch) -> Result<(), ProcessError> {
        let stage = if self.memory.is_some() { stage } else { Stage::Encode };
        self.scheduler.backends().status().map_err(anyhow::Error::from)?;
        if let Some(memory) = &self.memory {
            memory.status()?;
        }
        self.check(stage, batch).map_err(ProcessError::Invalid)?;
        let n_ubatch = self.sizes.n_ubatch;
        let all_outputs = self.wants_all_outputs(stage);
        // A recurrent state and a pooled embedding both go on from one value for each sequence.
        let pools_across_ubatches = self.options.pools() && self.causal && stage == Stage::Decode;
        let ubatches = if pools_across_ubatches || self.memory.as_ref().is_some_and(Memory::is_recurrent) {
            batch.split_at_branches(n_ubatch, all_outputs, self.n_rs_seq())?
        } else {
            batch.split(n_ubatch, all_outputs)?
        };
        if self.writable_memory(stage).is_some_and(|memory| !memory.has_room(&ubatches)) {
            return Err(ProcessError::NoRoom(batch.tokens().len()));
        }
        self.stopwatch.start(batch.tokens().len());
        or_exception(|| self.apply_k_shifts())?;
        or_exception(|| self.prepare_memory(stage))?;
        for sampler in self.samplers.values() {
            sampler.begin_batch();
        }
        self.outputs.begin(&ubatches);
        self.scheduler.set_abort_callback(self.abort);
        if let Some(token) = self.lookahead_token(stage, &ubatches) {
            return Ok(self.decode_with_lookahead(&ubatches[0], token)?);
        }
        self.lookahead.interrupt();
        for ubatch in &ubatches {
            self.process_ubatch(stage, ubatch)?;
        }
        Ok(())
    }

    /// Clears stale NaN out of the memory, and has it preserve what an abort would destroy.
    fn prepare_memory(&mut self, stage: Stage) -> Result<()> {
        let Some(memory) = self.writable_memory(stage) else { return Ok(()) };
        // The results may show that the cells which were just freed hold NaN.
        if memory.stale_nan().take_has_just_freed() && self.outputs.are_pending && !self.outputs.is_empty() {
            self.scheduler.synchronize();
            self.receive_outputs()?;
        }
        let is_abortable = self.is_abortable();
        let Some(memory) = &mut self.memory else { return Ok(()) };
        if memory.stale_nan().needs_zeroing() {
            self.scheduler.synchronize();
            memory.zero_unused()?;
        }
        if is_abortable && let Some(state) = memory.single_buffered_state() {
            self.scheduler.synchronize();
            self.loaded = None;
            state.add_second_buffers();
        }
        memory.set_abortable(is_abortable);
        Ok(())
    }

    fn check(&self, stage: Stage, batch: &Batch) -> Result<()> {
        let body = self.model.allocated_body()?;
        let limits = batch.limits();
        let own = self.batch_limits();
        let n_tokens = batch.tokens().len();
        let fits = limits.n_seq_max <= own.n_seq_max && n_tokens <= own.n_batch && limits.n_vocab <= own.n_vocab;
        ensure!(
            fits && (limits.n_embd_state, limits.n_positions) == (own.n_embd_state, own.n_positions),
            "the batch was made for another context"
        );
        let needs_one_ubatch = stage == Stage::Encode || !self.causal;
        let most = self.sizes.n_ubatch;
        ensure!(
            !needs_one_ubatch || n_tokens <= most,
            "without causal attention a batch is read at once, and {n_tokens} entries exceed n_ubatch = {most}"
        );

        let memory = self.memory_for(stage);
        batch.check(&Rules {
            n_embd: if stage == Stage::Encode { own.n_embd_enc } else { own.n_embd_inp },
            allows_mixed: body.architecture.takes_mixed_batches(),
            allows_shared_tokens: memory.is_none_or(Memory::is_unified),
            allows_branching: memory.is_some(),
            position_limit: self.model.traits.position_limit,
            pos_range: &|seq_id| memory?.seq_pos_range(seq_id),
        })?;
        if let Some(memory) = memory {
            let seq_ids: SeqSet = batch.tokens().iter().flat_map(|entry| entry.seq_ids.iter()).collect();
            for seq_id in seq_ids.iter() {
                memory.check_intact(seq_id)?;
            }
        }
        if stage == Stage::Decode && self.model.traits.cross_attention {
            let encoded = |seq_id| self.encoded.seq_ids.iter().any(|seq_ids| seq_ids.contains(seq_id));
            let mut runs = batch.tokens().chunk_by(|a, b| a.seq_ids == b.seq_ids);
            ensure!(
                runs.all(|run| run[0].seq_ids.iter().any(encoded)),
                "a sequence must be encoded before it is decoded"
            );
        }
        self.check_sampling(stage, batch)
    }

    pub(super) fn process_ubatch(&mut self, stage: Stage, ubatch: &Ubatch) -> Result<()> {
        if let Err(error) = or_exception(|| self.prepare(stage, ubatch)) {
            if let Some(memory) = self.writable_memory(stage) {
                memory.retract(ubatch);
            }
            return Err(error);
        }
        if let Err(error) = or_exception(|| self.compute(stage, ubatch)) {
            self.scheduler.synchronize();
            if let Some(memory) = self.writable_memory(stage) {
                memory.recover(ubatch);
            }
            return Err(error);
        }
        if self.writable_memory(stage).is_some_and(|memory| memory.is_recurrent()) {
            if ubatch.tokens.iter().any(|entry| entry.seq_ids.len() > 1) {
                self.scheduler.synchronize();
            }
            if let Some(memory) = &mut self.memory {
                or_exception(|| memory.commit(ubatch))?;
            }
        }
        Ok(())
    }

    /// Gives a ubatch its KV slot, its graph and room for its outputs. No tensor of the memory changes yet.
    fn prepare(&mut self, stage: Stage, ubatch: &Ubatch) -> Result<()> {
        let spans = match self.writable_memory(stage) {
            Some(memory) => Some(memory.admit(ubatch)),
            None => self.memory_for(stage).map(|memory| memory.spans(ubatch)),
        };
        self.load(self.graph_key(stage, ubatch, spans.unwrap_or_default()), ubatch)?;
        let loaded = self.loaded.as_ref().expect("it was just loaded");
        self.outputs.reserve(&loaded.ports, &self.options)?;
        if self.writable_memory(stage).is_some_and(|memory| memory.needs_backup(ubatch)) {
            self.scheduler.synchronize();
            if let Some(memory) = &mut self.memory {
                memory.back_up(ubatch)?;
            }
        }
        Ok(())
    }

    /// Fills the inputs of the loaded graph, and starts it.
    pub(super) fn run_graph(&mut self, stage: Stage, ubatch: &Ubatch, threads: Threads) -> Result<()> {
        let loaded = self.loaded.as_ref().expect("the ubatch was prepared");
        let memory = self.memory.as_ref().map_or(&NoMemory as &dyn MemoryView, |memory| memory);
        let source = InputSource {
            ubatch,
            causal: self.causal && stage == Stage::Decode,
            memory,
            encoded: &self.encoded,
            sums: &self.outputs.sums,
        };
        for fill in &loaded.ports.inputs {
            fill(&mut self.scheduler, &source);
        }
        self.fill_sampler_inputs(&loaded.sampler_seqs);
        self.scheduler.set_threads(threads);
        let allows_cpu_share = !self.adapters.has_loras();
        self.scheduler
            .compute_with(&mut |weight_copy| upload_experts(self.moe_cache.as_mut(), allows_cpu_share, weight_copy))?;
        Ok(())
    }

    fn compute(&mut self, stage: Stage, ubatch: &Ubatch) -> Result<()> {
        self.run_graph(stage, ubatch, self.threads[usize::from(ubatch.tokens.len() > 1)])?;
        let loaded = self.loaded.as_ref().expect("the ubatch was prepared");
        if let Some(port) = loaded.ports.encoded {
            let seq_ids = ubatch.outputs.iter().map(|&entry| ubatch.tokens[entry].seq_ids).collect();
            self.encoded = Encoded { rows: self.scheduler.read(port)?, seq_ids };
        }
        self.outputs.collect(&mut self.scheduler, loaded, ubatch, &self.options)?;
        Ok(self.scheduler.backends().status()?)
    }
}
