//! Making a context: its back ends, its kind of attention, its memory, and room for its largest graph.

use std::sync::Arc;
use std::sync::atomic::Ordering;

use anyhow::{Context as _, Result, ensure};
use ggml_abi::{ggml_backend_dev_type, ggml_cgraph};
use ggml_client::{Backends, BufferType, Device, Graph, Op, Scheduler, SchedulerParams, Threads};
use llama_models::blocks::Pooling;
use llama_models::{Columns, Drafting, GraphKey, Options, RopeOptions, RopeScaling, SeqGroup, Site, Stage};

use super::{Context, ContextParams, FlashAttention, Links, Outputs, Sizes, Stopwatch};
use crate::memory::{MemoryParams, PADDING};
use crate::model::SplitMode;
use crate::moe_cache::MoeCache;
use crate::storage::{distinct, log_size, storages};
use crate::{Memory, Model};

const MAX_ROLLBACK: usize = 1024;

/// The bytes that a context has in one kind of memory.
pub struct Usage {
    pub buffer_type: BufferType,
    pub model: usize,
    pub memory: usize,
    pub compute: usize,
}

/// A draft also needs the devices that its target's tensors lie on.
fn start_backends(model: &Model, target: Option<&Model>) -> Result<Backends> {
    let cpu = Device::cpu().context("no CPU back end is loaded: call ggml_backend_load_all first")?;
    let others = [model].into_iter().chain(target).flat_map(Model::devices).copied().filter(|&device| device != cpu);
    let others = distinct(others.chain(Device::of_kind(ggml_backend_dev_type::ACCEL)));
    let staging = model.body().ok().and_then(|body| body.devices.pinned()).unwrap_or_else(|| cpu.buffer_type());
    let devices: Vec<_> =
        others.into_iter().map(|device| (device, device.buffer_type())).chain([(cpu, staging)]).collect();
    Ok(Backends::new(&devices)?)
}

impl Context {
    pub fn new(model: Arc<Model>, params: &ContextParams) -> Result<Self> {
        let causal = params.causal.unwrap_or(model.hparams.causal && !model.traits.arch.is_bidirectional);
        let sizes = params.sizes.resolve(model.n_ctx_train(), causal, params.kv_unified)?;
        let flash_attention = params.flash_attention_for(&model)?;
        let links = Links::new(&model, params)?;
        let rollback = if model.traits.memory.supports_rollback { params.n_rs_seq } else { 0 };
        ensure!(rollback <= MAX_ROLLBACK, "n_rs_seq is {rollback}, and at most {MAX_ROLLBACK} are possible");
        let options = Options {
            flash_attention: flash_attention != FlashAttention::Off && model.traits.arch.supports_flash_attn,
            embeddings: params.embeddings,
            pooling: params.pooling.or(model.hparams.pooling).unwrap_or(Pooling::None),
            n_ctx_seq: sizes.n_ctx_seq,
            rope: RopeOptions::new(&model.hparams, &model.traits, &params.rope),
            tapped_layers: Vec::new(),
            drafting: Drafting { n_rs_seq: rollback, ..Drafting::default() },
        };
        let pinned = model.body().ok().and_then(|body| body.devices.home(Site::Output).host_buffer_type());
        let pipelined = model.body().is_ok_and(|body| body.devices.form_pipeline()) && params.offload_kqv;
        let backends = start_backends(&model, links.target_model.as_deref())?;
        let mut context = Self {
            sizes,
            causal,
            threads: params.threads.map(Threads::new),
            abort: params.abort,
            scheduler: Scheduler::new(backends, SchedulerParams { pipelined, ..params.scheduler }),
            scheduler_params: params.scheduler,
            loaded: None,
            options,
            adapters: Default::default(),
            samplers: Default::default(),
            memory: None,
            moe_cache: None,
            links,
            encoded: Default::default(),
            outputs: Outputs::new(pinned, model.hparams.n_vocab),
            snapshots: Default::default(),
            imagined_compute: Vec::new(),
            shown: None,
            stopwatch: Stopwatch::new(params.timed, model.load_times_us),
            trainer: None,
            model,
        };
        if context.model.body().is_ok() {
            context.outputs.reserve_logits(sizes.n_seq_max)?;
            context.make_memory(params, flash_attention)?;
            context.moe_cache = MoeCache::new(&context.model, params.moe_cache)?;
            context.log_settings(params);
            context.with_memory(Self::reserve_within_means)??;
            let cached_experts = context.moe_cache.iter().flat_map(MoeCache::storages);
            let memory = context.memory.iter().flat_map(Memory::storages);
            for storage in context.model.storages().into_iter().chain(memory).chain(cached_experts) {
                storage.synchronize()?;
            }
        }
        let RopeOptions { freq_scale: scale, n_ctx_orig: original_context, .. } = context.options.rope;
        let dims = &context.model.hparams;
        if params.rope.scaling.unwrap_or(dims.rope_scaling) == RopeScaling::Yarn && scale != dims.rope_freq_scale {
            context.model.set_n_ctx_train((original_context as f32 / scale) as usize);
        }
        Ok(context)
    }

    fn log_settings(&self, params: &ContextParams) {
        let Sizes {
            n_ctx: context,
            n_ctx_seq: sequence,
            n_batch: batch,
            n_ubatch: micro_batch,
            n_seq_max: sequences,
            ..
        } = self.sizes;
        log::info!(
            "llama: n_ctx = {context}, n_ctx_seq = {sequence}, n_batch = {batch}, n_ubatch = {micro_batch}, \
             n_seq_max = {sequences}, kv_unified = {}, flash_attn = {}",
            params.kv_unified,
            if self.options.flash_attention { "enabled" } else { "disabled" },
        );
        if sequence > self.model.n_ctx_train().next_multiple_of(PADDING) {
            log::warn!(
                "llama: a sequence may reach {sequence} positions, and the model was trained on {}",
                self.model.n_ctx_train()
            );
        }
    }

    /// Settles the kind of attention, on which the layout of the memory depends, by trying it on an imaginary one.
    fn make_memory(&mut self, params: &ContextParams, asked: FlashAttention) -> Result<()> {
        let (model, sizes) = (self.model.clone(), self.sizes);
        let body = model.body()?;
        let window = model.traits.memory.swa.filter(|_| !params.swa_full);
        let sharers = if params.kv_unified { sizes.n_seq_max } else { 1 };
        let window_capacity =
            window.map_or(sizes.n_ctx_seq, |it| sizes.n_ctx_seq.min(it.size() * sharers + sizes.n_ubatch));
        let mut layout = MemoryParams {
            predicts: self.links.predicts,
            rollback: self.n_rs_seq(),
            capacity: sizes.n_ctx_seq,
            window_capacity: window_capacity.next_multiple_of(PADDING),
            n_streams: sizes.n_ctx / sizes.n_ctx_seq,
            n_sequences: sizes.n_seq_max,
            key_type: params.type_k,
            value_type: params.type_v,
            transposed: false,
            listable: self.options.flash_attention && !model.traits.memory.unfused_scores,
            rotate: model.rotates_cache.load(Ordering::Relaxed),
            offload: params.offload_kqv,
            no_alloc: true,
            abortable: self.is_abortable(),
        };
        if self.options.flash_attention && !body.devices.accelerators.is_empty() && !self.borrows_memory() {
            self.memory = Memory::new(body, model.hparams.n_layer, &layout)?;
            self.options.flash_attention =
                asked == FlashAttention::On || self.devices_attend(Columns::Cells { stream: 0 })?;
            layout.listable =
                layout.listable && self.options.flash_attention && self.devices_attend(Columns::Listed)?;
        }
        // Devices that each hold some of the heads need those side by side.
        let is_sliced = body.devices.split_mode == SplitMode::Tensors;
        (layout.transposed, layout.no_alloc) = (!self.options.flash_attention && !is_sliced, body.no_alloc);
        self.memory = Memory::new(body, model.hparams.n_layer, &layout)?;
        if let Some(memory) = &self.memory {
            for (purpose, all) in [("KV", storages(memory.cache_tensors())), ("RS", storages(memory.state_tensors()))] {
                all.into_iter().for_each(|storage| log_size(storage.buffer_type(), purpose, storage.bytes()));
            }
        }
        Ok(())
    }

    /// Whether every device that has a layer can compute flash attention over such columns.
    fn devices_attend(&self, columns: Columns) -> Result<bool> {
        let devices = &self.model.body()?.devices;
        let homes = distinct((0..self.model.hparams.n_layer).map(|layer| devices.home(Site::Layer(layer))));
        let (graph, _) = self.build(&self.widest_outline(self.main_stage(), 1, 1, columns), true, |_, _| ())?;
        let mut attention = graph.nodes().filter(|node| node.op() == Op::FLASH_ATTN_EXT);
        Ok(attention.all(|node| homes.iter().all(|home| home.supports(node))))
    }

    fn main_stage(&self) -> Stage {
        if self.memory.is_some() { Stage::Decode } else { Stage::Encode }
    }

    /// A prompt at the end of a full memory.
    fn widest_outline(&self, stage: Stage, n_tokens: usize, n_outputs: usize, columns: Columns) -> GraphKey {
        let n_outputs = if self.wants_all_outputs(stage) { n_tokens } else { n_outputs.min(n_tokens) };
        let queries = SeqGroup { first: 0, n_seqs: 1, n_seq_tokens: n_tokens };
        let spans = self.memory.as_ref().map(|memory| memory.widest_spans(queries, columns)).unwrap_or_default();
        GraphKey { spans, ..GraphKey::for_prefill(stage, n_tokens, n_outputs) }
    }

    fn widest_graph(&self, stage: Stage, n_tokens: usize, n_outputs: usize) -> Result<Graph> {
        let outline = self.widest_outline(stage, n_tokens, n_outputs, Columns::Cells { stream: 0 });
        Ok(self.build(&outline, true, |_, _| ())?.0)
    }

    /// A pipeline takes more memory, so it is given up if there is too little.
    fn reserve_within_means(&mut self) -> Result<()> {
        match self.reserve() {
            Ok(()) if self.scheduler.is_pipelined() => log::info!("llama: pipeline parallelism enabled"),
            Err(error) if self.scheduler.is_pipelined() => {
                log::warn!("llama: going on without pipeline parallelism: {error:#}");
                self.scheduler = Scheduler::new(self.scheduler.backends().clone(), self.scheduler_params);
                self.reserve()?;
            }
            result => result?,
        }
        Ok(())
    }

    /// Sizes the compute buffers, so that a lack of memory shows now and not in the middle of a prompt.
    fn reserve(&mut self) -> Result<()> {
        let Sizes { n_ctx_seq: sequence, n_ubatch: micro_batch, n_outputs_max: outputs, .. } = self.sizes;
        let encoder = (self.model.traits.arch.has_encoder && self.memory.is_some()).then_some(Stage::Encode);
        let mut n_nodes = 0;
        for stage in encoder.into_iter().chain([self.main_stage()]) {
            let graph = self.widest_graph(stage, micro_batch.min(sequence), outputs)?;
            n_nodes = graph.nodes().len();
            match self.model.body()?.no_alloc {
                true => self.imagined_compute = self.scheduler.measure(&graph)?,
                false => self.scheduler.reserve(&graph)?,
            }
        }
        for (buffer_type, bytes) in self.compute_sizes().into_iter().filter(|&(_, bytes)| bytes > 0) {
            log_size(buffer_type, "compute", bytes);
        }
        log::info!("llama: graph: nodes = {n_nodes}, splits = {}", self.scheduler.n_splits());
        Ok(())
    }

    fn compute_sizes(&self) -> Vec<(BufferType, usize)> {
        if self.imagined_compute.is_empty() { self.scheduler.buffer_sizes() } else { self.imagined_compute.clone() }
    }

    /// The graph of a prompt, for a tool to look at. It lasts until the next call.
    pub fn show_graph(&mut self, n_tokens: usize, n_outputs: usize) -> Result<*mut ggml_cgraph> {
        let graph = self.widest_graph(self.main_stage(), n_tokens, n_outputs)?;
        Ok(self.shown.insert(graph).as_ptr())
    }

    pub fn usage(&self) -> Vec<Usage> {
        let sizes =
            |storages: Vec<&ggml_client::Storage>| storages.iter().map(|it| (it.buffer_type(), it.bytes())).collect();
        let mut memory = self.memory.as_ref().map(Memory::storages).unwrap_or_default();
        memory.extend(self.moe_cache.iter().flat_map(MoeCache::storages));
        let parts: [Vec<(BufferType, usize)>; 3] = [sizes(self.model.storages()), sizes(memory), self.compute_sizes()];
        let usage = |buffer_type| {
            let total =
                |part: &Vec<(BufferType, usize)>| part.iter().filter(|it| it.0 == buffer_type).map(|it| it.1).sum();
            let [model, memory, compute] = parts.each_ref().map(total);
            Usage { buffer_type, model, memory, compute }
        };
        distinct(parts.iter().flatten().map(|&(buffer_type, _)| buffer_type)).into_iter().map(usage).collect()
    }
}
