//! Running a batch.

use anyhow::{Result, ensure};
use llama_models::{Encoded, InputSource, MemoryView, SeqSet, Stage, Ubatch};

use super::Context;
use super::graphs::NoMemory;
use crate::batch::Rules;
use crate::moe_cache::deliver;
use crate::{Batch, Memory};

#[derive(Debug, thiserror::Error)]
pub enum ProcessError {
    /// Nothing was changed.
    #[error("{0:#}")]
    Invalid(anyhow::Error),
    /// Nothing was changed.
    #[error("the memory has no room for {0} more tokens")]
    NoRoom(usize),
    /// After this and the next two, the micro-batches that were finished stay in the memory.
    #[error("the abort callback stopped the batch")]
    Aborted,
    #[error("{0:#}")]
    OutOfMemory(anyhow::Error),
    #[error("{0:#}")]
    Failed(anyhow::Error),
}

impl From<anyhow::Error> for ProcessError {
    fn from(error: anyhow::Error) -> Self {
        use ggml_client::Error::{Aborted, Exception, NoComputeBuffers, OutOfMemory};
        match error.downcast_ref() {
            Some(Aborted) => Self::Aborted,
            Some(NoComputeBuffers | OutOfMemory { .. }) => Self::OutOfMemory(error),
            Some(Exception(exception)) if exception.is_out_of_memory => Self::OutOfMemory(error),
            _ => Self::Failed(error),
        }
    }
}

/// Runs `body`, in which an exception from a backend or a callback becomes an error like any other.
fn or_exception(body: impl FnOnce() -> Result<()>) -> Result<()> {
    ggml_client::catch_raised(body).map_err(ggml_client::Error::Exception)?
}

impl ProcessError {
    /// For an error from before a batch has started: it is the batch's fault, unless memory or a device failed.
    pub fn before_start(error: anyhow::Error) -> Self {
        if error.is::<ggml_client::Error>() { error.into() } else { Self::Invalid(error) }
    }
}

impl Context {
    /// Gives a batch's entries the positions that follow their sequences.
    pub fn continue_sequences(&self, stage: Stage, batch: &mut Batch) -> Result<()> {
        let memory = self.memory.as_ref().filter(|_| stage == Stage::Decode);
        batch.continue_sequences(|sequence| memory?.positions(sequence).map(|held| *held.end()))
    }

    pub(super) fn wants_all_outputs(&self, stage: Stage) -> bool {
        self.options.embeddings || stage == Stage::Encode && self.memory.is_some()
    }

    /// Encoding reads a batch all at once and keeps nothing of it. A model without a memory can only do that.
    pub fn process(&mut self, stage: Stage, batch: &Batch) -> Result<(), ProcessError> {
        let has_rows = self.borrow_rows(batch).map_err(ProcessError::before_start)?;
        let outcome =
            self.with_memory(|context| context.process_parts(stage, batch)).map_err(ProcessError::before_start)?;
        if has_rows {
            self.scheduler.synchronize();
        }
        outcome
    }

    /// The memory, if a batch adds to it.
    fn growing_memory(&mut self, stage: Stage) -> Option<&mut Memory> {
        let grows = stage == Stage::Decode && !self.borrows_memory();
        self.memory.as_mut().filter(|_| grows)
    }

    fn process_parts(&mut self, stage: Stage, batch: &Batch) -> Result<(), ProcessError> {
        let stage = if self.memory.is_some() { stage } else { Stage::Encode };
        self.scheduler.backends().status().map_err(anyhow::Error::from)?;
        self.memory.iter().try_for_each(Memory::status)?;
        self.check(stage, batch).map_err(ProcessError::Invalid)?;
        let (size, all_outputs) = (self.sizes.n_ubatch, self.wants_all_outputs(stage));
        // A recurrent state and a pooled embedding both go on from one value for each sequence.
        let pools_in_parts = self.options.pools() && self.causal && stage == Stage::Decode;
        let parts = if pools_in_parts || self.memory.as_ref().is_some_and(Memory::is_recurrent) {
            batch.split_at_branches(size, all_outputs, self.n_rs_seq())?
        } else {
            batch.split(size, all_outputs)?
        };
        if self.growing_memory(stage).is_some_and(|memory| !memory.has_room(&parts)) {
            return Err(ProcessError::NoRoom(batch.tokens().len()));
        }
        self.stopwatch.start(batch.tokens().len());
        or_exception(|| self.apply_shifts())?;
        or_exception(|| self.prepare_memory(stage))?;
        self.samplers.values().for_each(|sampler| sampler.begin_batch());
        self.outputs.begin(&parts);
        self.scheduler.set_abort_callback(self.abort);
        Ok(parts.iter().try_for_each(|part| self.run(stage, part))?)
    }

    /// Clears stale NaN out of the memory, and has it preserve what an abort would destroy.
    fn prepare_memory(&mut self, stage: Stage) -> Result<()> {
        let Some(memory) = self.growing_memory(stage) else { return Ok(()) };
        // The results may show that the cells which were just freed hold NaN.
        if memory.take_has_just_freed() && self.outputs.are_pending && !self.outputs.is_empty() {
            self.scheduler.synchronize();
            self.receive_outputs()?;
        }
        let is_abortable = self.is_abortable();
        let Some(memory) = &mut self.memory else { return Ok(()) };
        if memory.may_have_stale_nan() {
            self.scheduler.synchronize();
            memory.zero_free_cells()?;
        }
        if is_abortable && memory.needs_room_to_preserve() {
            self.scheduler.synchronize();
            self.loaded = None;
            memory.make_room_to_preserve();
        }
        memory.preserve(is_abortable);
        Ok(())
    }

    fn check(&self, stage: Stage, batch: &Batch) -> Result<()> {
        let body = self.model.real_body()?;
        let (limits, own, n_tokens) = (batch.limits(), self.batch_limits(), batch.tokens().len());
        let fits = limits.n_seq_max <= own.n_seq_max && n_tokens <= own.capacity && limits.n_vocab <= own.n_vocab;
        ensure!(
            fits && (limits.state_width, limits.n_positions) == (own.state_width, own.n_positions),
            "the batch was made for another context"
        );
        let at_once = stage == Stage::Encode || !self.causal;
        let most = self.sizes.n_ubatch;
        ensure!(
            !at_once || n_tokens <= most,
            "without causal attention a batch is read at once, and {n_tokens} entries exceed n_ubatch = {most}"
        );

        let memory = self.memory.as_ref().filter(|_| stage == Stage::Decode);
        batch.check(&Rules {
            width: if stage == Stage::Encode { own.encoded_width } else { own.n_embd_inp },
            mixed: body.architecture.takes_mixed_batches(),
            sharing: memory.is_none_or(Memory::is_unified),
            branching: memory.is_some(),
            position_limit: self.model.traits.position_limit,
            held: &|sequence| memory?.positions(sequence),
        })?;
        if let Some(memory) = memory {
            let sequences: SeqSet = batch.tokens().iter().flat_map(|entry| entry.seq_ids.iter()).collect();
            sequences.iter().try_for_each(|sequence| memory.check_intact(sequence))?;
        }
        if stage == Stage::Decode && self.model.traits.cross_attention {
            let encoded = |sequence| self.encoded.seq_ids.iter().any(|owners| owners.contains(sequence));
            let mut slices = batch.tokens().chunk_by(|a, b| a.seq_ids == b.seq_ids);
            ensure!(
                slices.all(|run| run[0].seq_ids.iter().any(encoded)),
                "a sequence must be encoded before it is decoded"
            );
        }
        self.check_sampling(stage, batch)
    }

    fn run(&mut self, stage: Stage, batch: &Ubatch) -> Result<()> {
        if let Err(error) = or_exception(|| self.prepare(stage, batch)) {
            if let Some(memory) = self.growing_memory(stage) {
                memory.retract(batch);
            }
            return Err(error);
        }
        if let Err(error) = or_exception(|| self.compute(stage, batch)) {
            self.scheduler.synchronize();
            if let Some(memory) = self.growing_memory(stage) {
                memory.recover(batch);
            }
            return Err(error);
        }
        if self.growing_memory(stage).is_some_and(|memory| memory.is_recurrent()) {
            if batch.tokens.iter().any(|entry| entry.seq_ids.len() > 1) {
                self.scheduler.synchronize();
            }
            or_exception(|| self.memory.iter_mut().try_for_each(|memory| memory.commit(batch)))?;
        }
        Ok(())
    }

    /// Gives a micro-batch its cells, its graph and room for its results. No tensor of the memory changes yet.
    fn prepare(&mut self, stage: Stage, batch: &Ubatch) -> Result<()> {
        let spans = match self.growing_memory(stage) {
            Some(memory) => Some(memory.admit(batch)),
            None => self.memory.as_ref().filter(|_| stage == Stage::Decode).map(|memory| memory.spans(batch)),
        };
        self.load(self.outline(stage, batch, spans.unwrap_or_default()), batch)?;
        let loaded = self.loaded.as_ref().expect("it was just loaded");
        self.outputs.reserve(&loaded.ports, &self.options)?;
        if self.growing_memory(stage).is_some_and(|memory| memory.needs_backup(batch)) {
            self.scheduler.synchronize();
            self.memory.iter_mut().try_for_each(|memory| memory.back_up(batch))?;
        }
        Ok(())
    }

    fn compute(&mut self, stage: Stage, batch: &Ubatch) -> Result<()> {
        let loaded = self.loaded.as_ref().expect("the micro-batch was prepared");
        let memory = self.memory.as_ref().map_or(&NoMemory as &dyn MemoryView, |memory| memory);
        let step = InputSource {
            ubatch: batch,
            causal: self.causal && stage == Stage::Decode,
            memory,
            encoded: &self.encoded,
            sums: &self.outputs.sums,
        };
        loaded.ports.inputs.iter().for_each(|fill| fill(&mut self.scheduler, &step));
        self.feed_samplers(&loaded.sampled_by);
        self.scheduler.use_threads(self.threads[usize::from(batch.tokens.len() > 1)]);
        let cpu_helps = !self.adapters.has_loras();
        self.scheduler.compute_with(&mut |delivery| deliver(self.moe_cache.as_mut(), cpu_helps, delivery))?;

        if let Some(port) = loaded.ports.encoded {
            let sequences = batch.outputs.iter().map(|&entry| batch.tokens[entry].seq_ids).collect();
            self.encoded = Encoded { rows: self.scheduler.read(port)?, seq_ids: sequences };
        }
        self.outputs.collect(&mut self.scheduler, loaded, batch, &self.options)?;
        Ok(self.scheduler.backends().status()?)
    }
}
