//! Fine-tuning a model's F32 weights to predict the next token.

use std::ffi::c_void;

use anyhow::{Context as _, Result, ensure};
use ggml_abi::{ggml_opt_context_t, ggml_opt_optimizer_params, ggml_opt_optimizer_type, ggml_opt_result_t};
use ggml_client::{Callback, Graph, Optimizer, OptimizerParams, Scheduler, Stored, Type};
use llama_models::{GraphBuilder, GraphKey, InputSource, MemoryView, Options, Stage, Ubatch};

use super::Context;
use super::graphs::NoMemory;
use crate::{Batch, BatchLimits};

pub struct TrainingParams<'a> {
    /// The tokens of an example, or 0 for the context's size.
    pub example_len: usize,
    /// Whether to train a weight.
    pub filter: &'a dyn Fn(&Stored) -> bool,
    pub kind: ggml_opt_optimizer_type,
    pub schedule: Callback<unsafe extern "C" fn(*mut c_void) -> ggml_opt_optimizer_params>,
}

pub(super) struct Trainer {
    optimizer: Optimizer,
    example_len: usize,
    step_len: usize,
}

impl Context {
    /// # Safety
    /// No other thread may be using the model, now or while it is trained.
    pub unsafe fn start_training(&mut self, params: &TrainingParams<'_>) -> Result<()> {
        ensure!(self.trainer.is_none(), "training has been set up already");
        ensure!(self.memory.is_some() && !self.model.traits.arch.has_encoder, "only a decoder can be trained");
        ensure!(!self.memory.iter().any(crate::Memory::is_recurrent), "recurrent layers cannot be trained");
        let example_len = if params.example_len == 0 { self.sizes.n_ctx_seq } else { params.example_len };
        let batch_len = self.sizes.n_batch.min(example_len);
        let step_len = self.sizes.n_ubatch.min(batch_len);
        let even = example_len.is_multiple_of(batch_len) && batch_len.is_multiple_of(step_len);
        ensure!(
            even && example_len <= self.sizes.n_ctx_seq,
            "n_ubatch must divide n_batch, and that an example of at most n_ctx tokens"
        );
        if step_len < example_len {
            log::warn!(
                "llama: n_ubatch is less than an example, so no gradient reaches the weights for keys and values"
            );
        }

        // ggml has no gradient for RoPE's factors, and a dense one for the token table would dwarf all others.
        let fixed = |name: &str| name == "token_embd.weight" || name.starts_with("rope_");
        let mut weights = self.model.real_body().map(|_| self.model.weights())?;
        weights
            .retain(|weight| weight.ty() == Type::F32 && !fixed(&weight.name().to_string()) && (params.filter)(weight));
        ensure!(!weights.is_empty(), "there is no F32 weight to train");
        ensure!(
            weights.iter().all(|it| it.is_writable()),
            "mapped weights cannot be trained: load with LLAMA_LOAD_MODE_NONE"
        );

        let (graph, _) = self.build(&GraphKey::for_prefill(Stage::Decode, step_len, step_len), false, |_, _| ())?;
        // Separate products and the cache take more nodes than flash attention without one.
        let (period, n_tensors) = ((batch_len / step_len) as i32, 2 * graph.n_tensors());
        // SAFETY: as required above.
        weights.iter().for_each(|weight| unsafe { weight.mark_trained() });
        let scheduler = Scheduler::new(self.scheduler.backends().clone(), self.scheduler_params);
        let optimizer = Optimizer::new(
            scheduler,
            &OptimizerParams { kind: params.kind, period, schedule: params.schedule, n_tensors },
        );
        // Its copies of the experts would not learn.
        self.moe_cache = None;
        self.trainer = Some(Trainer { optimizer, example_len, step_len });
        self.model.set_n_ctx_train(example_len);
        self.loaded = None;
        Ok(())
    }

    /// The tokens of an example, and the steps that it takes.
    pub fn training_sizes(&self) -> Result<[usize; 2]> {
        let Trainer { example_len, step_len, .. } =
            self.trainer.as_ref().context("llama_opt_init has not succeeded")?;
        Ok([*example_len, example_len / step_len])
    }

    /// Measures the loss on one example, and learns from it if `train` is set. `report` is called after each step.
    ///
    /// # Safety
    /// `result` must be null or valid.
    pub unsafe fn train(
        &mut self,
        [tokens, labels]: &[Vec<i32>; 2],
        train: bool,
        result: ggml_opt_result_t,
        report: &mut dyn FnMut(ggml_opt_context_t),
    ) -> Result<()> {
        let [example_len, n_steps] = self.training_sizes()?;
        let mut batch = Batch::new(BatchLimits { capacity: example_len, ..self.batch_limits() });
        for &token in tokens {
            let index = batch.add(0)?;
            batch.set_token(index, token)?;
        }
        batch.continue_sequences(|_| None)?;
        let limit = self.model.traits.position_limit.unwrap_or(usize::MAX);
        ensure!(example_len <= limit, "an example has {example_len} tokens, and the model {limit} positions");
        self.synchronize();
        self.memory.iter_mut().for_each(|memory| memory.clear(false));
        self.scheduler.set_abort_callback(Callback::NONE);
        self.scheduler.use_threads(self.threads[1]);
        let step_len = example_len / n_steps;
        for (part, labels) in batch.split(step_len, true)?.iter().zip(labels.chunks(step_len)) {
            // SAFETY: as required above.
            report(unsafe { self.step(part, labels, n_steps > 1, train, result) }?);
        }
        Ok(())
    }

    /// Gradients do not pass through the cache, so an example that fits in one step does without it.
    unsafe fn step(
        &mut self,
        batch: &Ubatch,
        labels: &[i32],
        cached: bool,
        train: bool,
        result: ggml_opt_result_t,
    ) -> Result<ggml_opt_context_t> {
        let spans = self.memory.as_mut().filter(|_| cached).map(|memory| memory.admit(batch));
        let outline = self.outline(Stage::Decode, batch, spans.unwrap_or_default());
        let options =
            Options { flash_attention: false, embeddings: false, tapped_layers: Vec::new(), ..self.options.clone() };
        let capacity = self.trainer.as_ref().map_or(0, |trainer| trainer.optimizer.graph_capacity());
        let (resources, definition) = (self.resources(&outline, cached)?, &self.model.body()?.definition);
        let (graph, ports) = Graph::build(capacity, |graph| {
            definition.build(GraphBuilder::new(graph, &resources, &outline, &options, &definition.traits))
        })?;

        let memory = self.memory.as_ref().map_or(&NoMemory as &dyn MemoryView, |memory| memory);
        let step = InputSource {
            ubatch: batch,
            causal: self.causal,
            memory,
            encoded: &self.encoded,
            sums: &self.outputs.sums,
        };
        let fill = |scheduler: &mut Scheduler| ports.inputs.iter().for_each(|fill| fill(scheduler, &step));
        let logits = ports.logits.context("the model gives no logits")?;
        let optimizer = &mut self.trainer.as_mut().expect("its sizes were known").optimizer;
        // SAFETY: as `train` requires.
        unsafe { optimizer.step(graph, logits, labels, train, result, fill) }?;
        Ok(optimizer.as_ptr())
    }
}
