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
    n_ubatch: usize,
}

impl Context {
    /// # Safety
    /// No other thread may be using the model, now or while it is trained.
    pub unsafe fn start_training(&mut self, params: &TrainingParams<'_>) -> Result<()> {
        ensure!(self.trainer.is_none(), "training has been set up already");
        ensure!(self.memory.is_some() && !self.model.traits.arch.has_encoder, "only a decoder can be trained");
        ensure!(!self.memory.iter().any(crate::Memory::is_recurrent), "recurrent layers cannot be trained");
        let example_len = if params.example_len == 0 { self.sizes.n_ctx_seq } else { params.example_len };
        let n_batch = self.sizes.n_batch.min(example_len);
        let n_ubatch = self.sizes.n_ubatch.min(n_batch);
        let even = example_len.is_multiple_of(n_batch) && n_batch.is_multiple_of(n_ubatch);
        ensure!(
            even && example_len <= self.sizes.n_ctx_seq,
            "n_ubatch must divide n_batch, and that an example of at most n_ctx tokens"
        );
        if n_ubatch < example_len {
            log::warn!(
                "llama: n_ubatch is less than an example, so no gradient reaches the weights for keys and values"
            );
        }

        // ggml has no gradient for RoPE's factors, and a dense one for the token embeddings would dwarf all others.
        let fixed = |name: &str| name == "token_embd.weight" || name.starts_with("rope_");
        self.model.allocated_body()?;
        let mut weights = self.model.weights();
        weights
            .retain(|weight| weight.ty() == Type::F32 && !fixed(&weight.name().to_string()) && (params.filter)(weight));
        ensure!(!weights.is_empty(), "there is no F32 weight to train");
        ensure!(
            weights.iter().all(|it| it.is_writable()),
            "mapped weights cannot be trained: load with LLAMA_LOAD_MODE_NONE"
        );

        let (graph, _) = self.build(&GraphKey::for_prefill(Stage::Decode, n_ubatch, n_ubatch), false, |_, _| ())?;
        // Attention by `mul_mat` and the KV cache take more nodes than flash attention without one.
        let period = (n_batch / n_ubatch) as i32;
        let n_tensors = 2 * graph.n_tensors();
        for weight in &weights {
            // SAFETY: the caller promises that no other thread is using the model.
            unsafe { weight.mark_trained() };
        }
        // SAFETY: both schedulers belong to this context, and are used only through `&mut self`.
        let backends = unsafe { self.scheduler.backends().share() };
        let scheduler = Scheduler::new(backends, self.scheduler_params);
        let optimizer = Optimizer::new(
            scheduler,
            &OptimizerParams { kind: params.kind, opt_period: period, get_opt_pars: params.schedule, n_tensors },
        );
        // Its copies of the experts would not learn.
        self.moe_cache = None;
        self.trainer = Some(Trainer { optimizer, example_len, n_ubatch });
        self.model.set_n_ctx_train(example_len);
        self.model.mark_trained();
        self.loaded = None;
        Ok(())
    }

    /// The tokens of an example, and the steps that it takes.
    pub fn training_sizes(&self) -> Result<[usize; 2]> {
        let Trainer { example_len, n_ubatch, .. } =
            self.trainer.as_ref().context("llama_opt_init has not succeeded")?;
        Ok([*example_len, example_len / n_ubatch])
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
        let mut batch = Batch::new(BatchLimits { n_batch: example_len, ..self.batch_limits() });
        for &token in tokens {
            let index = batch.add(0)?;
            batch.set_token(index, token)?;
        }
        batch.continue_sequences(|_| None)?;
        let limit = self.model.traits.position_limit.unwrap_or(usize::MAX);
        ensure!(example_len <= limit, "an example has {example_len} tokens, and the model {limit} positions");
        self.synchronize();
        if let Some(memory) = &mut self.memory {
            memory.clear(false);
        }
        self.scheduler.set_abort_callback(Callback::NONE);
        self.scheduler.set_threads(self.threads[1]);
        let n_ubatch = example_len / n_steps;
        for (ubatch, labels) in batch.split(n_ubatch, true)?.iter().zip(labels.chunks(n_ubatch)) {
            // SAFETY: the caller promises that `result` is null or live.
            report(unsafe { self.step(ubatch, labels, n_steps > 1, train, result) }?);
        }
        Ok(())
    }

    /// Gradients do not pass through the KV cache, so an example that fits in one step does without it.
    ///
    /// # Safety
    /// `result` must be null or a live `ggml_opt_result`.
    unsafe fn step(
        &mut self,
        ubatch: &Ubatch,
        labels: &[i32],
        uses_memory: bool,
        train: bool,
        result: ggml_opt_result_t,
    ) -> Result<ggml_opt_context_t> {
        let spans = match &mut self.memory {
            Some(memory) if uses_memory => memory.admit(ubatch),
            _ => Vec::new(),
        };
        let graph_key = self.graph_key(Stage::Decode, ubatch, spans);
        let options =
            Options { flash_attention: false, embeddings: false, tapped_layers: Vec::new(), ..self.options.clone() };
        let capacity = self.trainer.as_ref().map_or(0, |trainer| trainer.optimizer.graph_capacity());
        let graph_host = self.graph_host(&graph_key, uses_memory)?;
        let definition = &self.model.body()?.definition;
        let (graph, ports) = Graph::build(capacity, |graph| {
            definition.build(GraphBuilder::new(graph, &graph_host, &graph_key, &options, &definition.traits))
        })?;

        let memory = self.memory.as_ref().map_or(&NoMemory as &dyn MemoryView, |memory| memory);
        let step =
            InputSource { ubatch, causal: self.causal, memory, encoded: &self.encoded, sums: &self.outputs.sums };
        let fill = |scheduler: &mut Scheduler| {
            for fill in &ports.inputs {
                fill(scheduler, &step);
            }
        };
        let logits = ports.logits.context("the model gives no logits")?;
        let optimizer = &mut self.trainer.as_mut().expect("its sizes were known").optimizer;
        // SAFETY: the caller promises that `result` is null or live, and `fill` only fills inputs.
        unsafe { optimizer.step(graph, logits, labels, train, result, fill) }?;
        Ok(optimizer.as_ptr())
    }
}
