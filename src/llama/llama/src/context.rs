//! A context that threads may share.

use std::sync::Arc;

use anyhow::{Context as _, Result};
use llama_models::Stage;
use llama_models::blocks::Pooling;
use llama_runtime::{Batch, BatchLimits, Context as Runtime, ContextParams, Memory, ProcessError, Sizes, Target};
use llama_sampling::Candidate;

use crate::lock::{Lock, Panicked};
use crate::{LoraAdapter, Model, Token};

/// The KV cache or recurrent state of some sequences, and the results of the last batch.
///
/// Clones are the same context, and calls from several threads take turns. After a panic every call fails.
#[derive(Clone)]
pub struct Context {
    /// Declared before the model, so that it is dropped first.
    runtime: Arc<Lock<Runtime>>,
    /// What never changes is kept outside the lock, so that callbacks can ask for it.
    model: Model,
    sizes: Sizes,
    pooling: Pooling,
    n_rs_seq: usize,
    batch_limits: BatchLimits,
}

/// What a sampler on the CPU starts from.
pub enum NextToken {
    /// A backend sampler has already selected it.
    Selected(Token),
    Among(Vec<Candidate>),
}

impl Target for Lock<Runtime> {
    fn with_context(&self, work: &mut dyn FnMut(&mut Runtime) -> Result<()>) -> Result<()> {
        self.with(work)
    }
}

impl Context {
    /// The sizes that it gets may differ from those in `params`.
    pub fn new(model: &Model, params: &ContextParams) -> Result<Self> {
        let runtime = Runtime::new(model.runtime(), params)?;
        Ok(Self {
            model: model.clone(),
            sizes: runtime.sizes(),
            pooling: runtime.pooling(),
            n_rs_seq: runtime.n_rs_seq(),
            batch_limits: runtime.batch_limits(),
            runtime: Arc::new(Lock::new(runtime)),
        })
    }

    pub fn model(&self) -> &Model {
        &self.model
    }

    pub fn sizes(&self) -> Sizes {
        self.sizes
    }

    pub fn pooling(&self) -> Pooling {
        self.pooling
    }

    /// How many tokens a recurrent state can be rolled back by.
    pub fn n_rs_seq(&self) -> usize {
        self.n_rs_seq
    }

    pub fn batch_limits(&self) -> BatchLimits {
        self.batch_limits
    }

    /// For [`ContextParams::target`] of a draft model's context, which then keeps this one alive.
    pub fn as_target(&self) -> Arc<dyn Target> {
        self.runtime.clone()
    }

    /// Runs `work` with the lock held. That reaches everything else: settings, saved states and drafting.
    pub fn with<T>(&self, work: impl FnOnce(&mut Runtime) -> Result<T>) -> Result<T> {
        self.runtime.with(work)
    }

    /// Runs `work` on the KV cache and the recurrent states.
    pub fn with_memory<T>(&self, work: impl FnOnce(&mut Memory) -> Result<T>) -> Result<T> {
        self.with(|runtime| work(runtime.memory_mut().context("the context has no memory")?))
    }

    /// [`with_memory`](Self::with_memory) once the devices are idle, for work that touches tensors.
    pub fn with_idle_memory<T>(&self, work: impl FnOnce(&mut Memory) -> Result<T>) -> Result<T> {
        self.with(|runtime| {
            runtime.synchronize();
            work(runtime.memory_mut().context("the context has no memory")?)
        })
    }

    /// Applies these adapters to later batches, each with its scale, in place of any before.
    pub fn set_lora_adapters<'a>(&self, adapters: impl IntoIterator<Item = (&'a LoraAdapter, f32)>) -> Result<()> {
        let loras = adapters.into_iter().map(|(adapter, scale)| Ok((adapter.for_model(&self.model)?, scale)));
        let loras = loras.collect::<Result<_>>()?;
        self.with(|runtime| {
            runtime.set_loras(loras);
            Ok(())
        })
    }

    pub fn new_batch(&self) -> Batch {
        Batch::new(self.batch_limits)
    }

    /// Encodes or decodes a batch whose positions are set.
    pub fn process(&self, stage: Stage, batch: &Batch) -> Result<(), ProcessError> {
        self.with(|runtime| Ok(runtime.process(stage, batch))).map_err(not_processed)?
    }

    /// Gives each token of a batch the next position of its sequence, and then processes the batch.
    pub fn process_next(&self, stage: Stage, batch: &mut Batch) -> Result<(), ProcessError> {
        let process = |runtime: &mut Runtime| {
            runtime.continue_sequences(stage, batch)?;
            Ok(runtime.process(stage, batch))
        };
        self.with(process).map_err(not_processed)?
    }

    /// Continues sequence 0 with up to `n_batch` tokens. The last is the only output.
    pub fn decode(&self, tokens: &[Token]) -> Result<(), ProcessError> {
        let mut batch = self.new_batch();
        let mut fill = || {
            for &token in tokens {
                let index = batch.add(0)?;
                batch.set_token(index, token)?;
                batch.set_output(index, index + 1 == tokens.len())?;
            }
            Ok(())
        };
        fill().map_err(ProcessError::Invalid)?;
        self.process_next(Stage::Decode, &mut batch)
    }

    /// The logits of token `index` of the last batch. A negative index counts back from the last output.
    pub fn logits(&self, index: i32) -> Result<Vec<f32>> {
        self.with(|runtime| Ok(runtime.outputs()?.logits_ith(index)?.to_vec()))
    }

    /// The embedding of a token, counted as for [`logits`](Self::logits).
    pub fn embedding(&self, index: i32) -> Result<Vec<f32>> {
        self.with(|runtime| Ok(runtime.outputs()?.embedding_ith(index)?.to_vec()))
    }

    /// What backend samplers have left of an output, or without them every token of the vocabulary.
    pub fn next_token(&self, index: i32) -> Result<NextToken> {
        self.with(|runtime| {
            let outputs = runtime.outputs()?;
            if let Some(row) = outputs.sampled(index)? {
                if let Some(token) = row.token {
                    return Ok(NextToken::Selected(token));
                }
                if !row.logits.is_empty() {
                    let mut candidates: Vec<_> = Candidate::from_logits(&row.logits).collect();
                    for (candidate, &id) in candidates.iter_mut().zip(&row.candidates) {
                        candidate.id = id;
                    }
                    for (candidate, &p) in candidates.iter_mut().zip(&row.probabilities) {
                        candidate.p = p;
                    }
                    return Ok(NextToken::Among(candidates));
                }
            }
            Ok(NextToken::Among(Candidate::from_logits(outputs.logits_ith(index)?).collect()))
        })
    }
}

fn not_processed(error: anyhow::Error) -> ProcessError {
    if error.is::<Panicked>() { ProcessError::Failed(error) } else { ProcessError::before_start(error) }
}
