//! Making a context: its backends, whether it uses flash attention, its memory, and its compute buffers.

use std::sync::Arc;
use std::sync::atomic::Ordering;

use anyhow::{Context as _, Result, ensure};
use ggml_abi::{ggml_backend_dev_type, ggml_cgraph};
use ggml_client::{Backends, BufferType, Device, Graph, Op, Scheduler, SchedulerParams, Threads};
use llama_models::blocks::Pooling;
use llama_models::{Columns, Drafting, GraphKey, Options, RopeOptions, RopeScaling, SeqGroup, Site, Stage};

use super::{Context, ContextParams, DraftLinks, FlashAttention, Lookahead, Outputs, Sizes, Stopwatch};
use crate::memory::{MemoryParams, PADDING};
use crate::model::SplitMode;
use crate::moe_cache::MoeCache;
use crate::storage::{distinct, log_size, storages};
use crate::{Memory, Model};

const MAX_N_RS_SEQ: usize = 1024;

/// The bytes that a context has in one buffer type.
pub struct MemoryBreakdown {
    pub buffer_type: BufferType,
    pub model: usize,
    pub memory: usize,
    pub compute: usize,
}

/// A draft also needs the devices that its target's tensors lie on.
fn init_backends(model: &Model, target: Option<&Model>) -> Result<Backends> {
    let cpu = Device::cpu().context("no CPU backend is loaded: call ggml_backend_load_all first")?;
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
        let draft_links = DraftLinks::new(&model, params)?;
        let n_rs_seq = if model.traits.memory.supports_rollback { params.n_rs_seq } else { 0 };
        ensure!(n_rs_seq <= MAX_N_RS_SEQ, "n_rs_seq is {n_rs_seq}, and at most {MAX_N_RS_SEQ} are possible");
        let options = Options {
            flash_attention: flash_attention != FlashAttention::Off && model.traits.arch.supports_flash_attn,
            embeddings: params.embeddings,
            pooling: params.pooling.or(model.hparams.pooling).unwrap_or(Pooling::None),
            n_ctx_seq: sizes.n_ctx_seq,
            rope: RopeOptions::new(&model.hparams, &model.traits, &params.rope),
            tapped_layers: Vec::new(),
            drafting: Drafting { n_rs_seq, ..Drafting::default() },
        };
        let pinned = model.body().ok().and_then(|body| body.devices.device_of(Site::Output).host_buffer_type());
        let pipelined = model.body().is_ok_and(|body| body.devices.can_pipeline()) && params.offload_kqv;
        let backends = init_backends(&model, draft_links.target_model.as_deref())?;
        let mut context = Self {
            sizes,
            causal,
            threads: params.n_threads.map(Threads::new),
            abort: params.abort_callback,
            scheduler: Scheduler::new(backends, SchedulerParams { pipelined, ..params.scheduler }),
            scheduler_params: params.scheduler,
            loaded: None,
            options,
            adapters: Default::default(),
            samplers: Default::default(),
            memory: None,
            moe_cache: None,
            draft_links,
            encoded: Default::default(),
            outputs: Outputs::new(pinned, model.hparams.n_vocab),
            lookahead: Lookahead::new(),
            snapshots: Default::default(),
            no_alloc_compute_sizes: Vec::new(),
            reserved_graph: None,
            stopwatch: Stopwatch::new(params.timed, model.load_times_us),
            trainer: None,
            model,
        };
        if context.model.body().is_ok() {
            context.outputs.reserve_logits(sizes.n_seq_max)?;
            context.make_memory(params, flash_attention)?;
            context.moe_cache = MoeCache::new(&context.model, params.moe_cache)?;
            context.log_settings(params);
            context.with_target_memory(Self::reserve_or_drop_pipeline)??;
            let cached_experts = context.moe_cache.iter().flat_map(MoeCache::storages);
            let memory = context.memory.iter().flat_map(Memory::storages);
            for storage in context.model.storages().into_iter().chain(memory).chain(cached_experts) {
                storage.synchronize()?;
            }
        }
        let RopeOptions { freq_scale, n_ctx_orig, .. } = context.options.rope;
        let hparams = &context.model.hparams;
        if params.rope.scaling.unwrap_or(hparams.rope_scaling) == RopeScaling::Yarn
            && freq_scale != hparams.rope_freq_scale
        {
            context.model.set_n_ctx_train((n_ctx_orig as f32 / freq_scale) as usize);
        }
        Ok(context)
    }

    fn log_settings(&self, params: &ContextParams) {
        let Sizes { n_ctx, n_ctx_seq, n_batch, n_ubatch, n_seq_max, .. } = self.sizes;
        log::info!(
            "llama: n_ctx = {n_ctx}, n_ctx_seq = {n_ctx_seq}, n_batch = {n_batch}, n_ubatch = {n_ubatch}, \
             n_seq_max = {n_seq_max}, kv_unified = {}, flash_attn = {}",
            params.kv_unified,
            if self.options.flash_attention { "enabled" } else { "disabled" },
        );
        if n_ctx_seq > self.model.n_ctx_train().next_multiple_of(PADDING) {
            log::warn!(
                "llama: a sequence may reach {n_ctx_seq} positions, and the model was trained on {}",
                self.model.n_ctx_train()
            );
        }
    }

    /// Creates the memory. Its layout depends on whether flash attention is used, so that is first tried on a no_alloc
    /// one.
    fn make_memory(&mut self, params: &ContextParams, asked: FlashAttention) -> Result<()> {
        let model = self.model.clone();
        let sizes = self.sizes;
        let body = model.body()?;
        let swa = if params.swa_full { None } else { model.traits.memory.swa };
        let n_seqs_per_stream = if params.kv_unified { sizes.n_seq_max } else { 1 };
        let kv_size_swa =
            swa.map_or(sizes.n_ctx_seq, |it| sizes.n_ctx_seq.min(it.size() * n_seqs_per_stream + sizes.n_ubatch));
        let mut memory_params = MemoryParams {
            is_mtp: self.draft_links.is_mtp,
            n_rs_seq: self.n_rs_seq(),
            kv_size: sizes.n_ctx_seq,
            kv_size_swa: kv_size_swa.next_multiple_of(PADDING),
            n_streams: sizes.n_ctx / sizes.n_ctx_seq,
            n_seq_max: sizes.n_seq_max,
            type_k: params.type_k,
            type_v: params.type_v,
            v_trans: false,
            can_list_cells: self.options.flash_attention && !model.traits.memory.unfused_scores,
            rotates_quantized: model.rotates_kv_cache.load(Ordering::Relaxed),
            offload_kqv: params.offload_kqv,
            no_alloc: true,
            is_abortable: self.is_abortable(),
        };
        if self.options.flash_attention && !body.devices.accelerators.is_empty() && !self.borrows_memory() {
            self.memory = Memory::new(body, model.hparams.n_layer, &memory_params)?;
            self.options.flash_attention =
                asked == FlashAttention::On || self.devices_support_flash_attn(Columns::Cells { stream: 0 })?;
            memory_params.can_list_cells = memory_params.can_list_cells
                && self.options.flash_attention
                && self.devices_support_flash_attn(Columns::Listed)?;
        }
        // Devices that each hold some of the heads need those side by side.
        let is_tensor_split = body.devices.split_mode == SplitMode::Tensors;
        memory_params.v_trans = !self.options.flash_attention && !is_tensor_split;
        memory_params.no_alloc = body.no_alloc;
        self.memory = Memory::new(body, model.hparams.n_layer, &memory_params)?;
        if let Some(memory) = &self.memory {
            for (purpose, all) in [("KV", storages(memory.kv_tensors())), ("RS", storages(memory.recurrent_tensors()))]
            {
                for storage in all {
                    log_size(storage.buffer_type(), purpose, storage.bytes());
                }
            }
        }
        Ok(())
    }

    /// Whether every device that has a layer can compute flash attention over such columns.
    fn devices_support_flash_attn(&self, columns: Columns) -> Result<bool> {
        let devices = &self.model.body()?.devices;
        let layer_devices =
            distinct((0..self.model.hparams.n_layer).map(|layer| devices.device_of(Site::Layer(layer))));
        let (graph, _) = self.build(&self.worst_case_key(self.main_stage(), 1, 1, columns), true, |_, _| ())?;
        let mut attention = graph.nodes().filter(|node| node.op() == Op::FLASH_ATTN_EXT);
        Ok(attention.all(|node| layer_devices.iter().all(|device| device.supports(node))))
    }

    fn main_stage(&self) -> Stage {
        if self.memory.is_some() { Stage::Decode } else { Stage::Encode }
    }

    /// The key of a prefill ubatch at the end of a full KV cache.
    fn worst_case_key(&self, stage: Stage, n_tokens: usize, n_outputs: usize, columns: Columns) -> GraphKey {
        let n_outputs = if self.wants_all_outputs(stage) { n_tokens } else { n_outputs.min(n_tokens) };
        let queries = SeqGroup { first: 0, n_seqs: 1, n_seq_tokens: n_tokens };
        let spans = self.memory.as_ref().map(|memory| memory.worst_case_spans(queries, columns)).unwrap_or_default();
        GraphKey { spans, ..GraphKey::for_prefill(stage, n_tokens, n_outputs) }
    }

    fn worst_case_graph(&self, stage: Stage, n_tokens: usize, n_outputs: usize) -> Result<Graph> {
        let graph_key = self.worst_case_key(stage, n_tokens, n_outputs, Columns::Cells { stream: 0 });
        Ok(self.build(&graph_key, true, |_, _| ())?.0)
    }

    /// Pipeline parallelism takes more memory, so it is given up if there is too little.
    fn reserve_or_drop_pipeline(&mut self) -> Result<()> {
        match self.reserve() {
            Ok(()) if self.scheduler.is_pipelined() => log::info!("llama: pipeline parallelism enabled"),
            Err(error) if self.scheduler.is_pipelined() => {
                log::warn!("llama: going on without pipeline parallelism: {error:#}");
                // SAFETY: the old scheduler is dropped here, on this thread, before the new one is used.
                let backends = unsafe { self.scheduler.backends().share() };
                self.scheduler = Scheduler::new(backends, self.scheduler_params);
                self.reserve()?;
            }
            result => result?,
        }
        Ok(())
    }

    /// Sizes the compute buffers, so that a lack of memory shows now and not in the middle of a prompt.
    fn reserve(&mut self) -> Result<()> {
        let Sizes { n_ctx_seq, n_ubatch, n_outputs_max, .. } = self.sizes;
        let encoder = (self.model.traits.arch.has_encoder && self.memory.is_some()).then_some(Stage::Encode);
        let mut n_nodes = 0;
        for stage in encoder.into_iter().chain([self.main_stage()]) {
            let graph = self.worst_case_graph(stage, n_ubatch.min(n_ctx_seq), n_outputs_max)?;
            n_nodes = graph.nodes().len();
            if self.model.body()?.no_alloc {
                self.no_alloc_compute_sizes = self.scheduler.measure(graph)?
            } else {
                self.scheduler.reserve(graph)?
            }
        }
        for (buffer_type, bytes) in self.compute_sizes().into_iter().filter(|&(_, bytes)| bytes > 0) {
            log_size(buffer_type, "compute", bytes);
        }
        log::info!("llama: graph: nodes = {n_nodes}, splits = {}", self.scheduler.n_splits());
        Ok(())
    }

    fn compute_sizes(&self) -> Vec<(BufferType, usize)> {
        if self.no_alloc_compute_sizes.is_empty() {
            self.scheduler.buffer_sizes()
        } else {
            self.no_alloc_compute_sizes.clone()
        }
    }

    /// The worst-case prefill graph, for a tool to look at. It lasts until the next call.
    pub fn graph_reserve(&mut self, n_tokens: usize, n_outputs: usize) -> Result<*mut ggml_cgraph> {
        let graph = self.worst_case_graph(self.main_stage(), n_tokens, n_outputs)?;
        Ok(self.reserved_graph.insert(graph).as_ptr())
    }

    pub fn memory_breakdown(&self) -> Vec<MemoryBreakdown> {
        let sizes =
            |storages: Vec<&ggml_client::Storage>| storages.iter().map(|it| (it.buffer_type(), it.bytes())).collect();
        let mut memory = self.memory.as_ref().map(Memory::storages).unwrap_or_default();
        memory.extend(self.moe_cache.iter().flat_map(MoeCache::storages));
        let parts: [Vec<(BufferType, usize)>; 3] = [sizes(self.model.storages()), sizes(memory), self.compute_sizes()];
        let usage = |buffer_type| {
            let total =
                |part: &Vec<(BufferType, usize)>| part.iter().filter(|it| it.0 == buffer_type).map(|it| it.1).sum();
            let [model, memory, compute] = parts.each_ref().map(total);
            MemoryBreakdown { buffer_type, model, memory, compute }
        };
        distinct(parts.iter().flatten().map(|&(buffer_type, _)| buffer_type)).into_iter().map(usage).collect()
    }
}
