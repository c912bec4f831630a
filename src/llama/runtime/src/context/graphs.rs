//! Building a context's graphs, reusing the last one while its key stays the same, and keeping a few earlier ones.

use std::time::Instant;

use anyhow::Result;
use ggml_client::{Callback, Device, Graph, Stored, UnloadedGraph};
use llama_models::blocks::CachedExperts;
use llama_models::{
    BatchToken, Carried, CompressedKvLayerId, CompressedKvView, DeviceTable, GraphBuilder, GraphKey, History, Host,
    InputKind, KvLayerId, KvView, LoraWeights, MemoryView, Ports, Site, Span, Stage, StateSlot, TargetTensor, Ubatch,
    Weight,
};

use super::sampling::SampledPorts;
use super::{Context, DraftLinks};
use crate::Memory;
use crate::adapters::Adapters;
use crate::memory::PendingShift;
use crate::model::Body;
use crate::moe_cache::MoeCache;

/// From so many tokens on, the scheduler may move a host layer's work to a device, so nodes are not pinned.
const MIN_OFFLOAD_TOKENS: usize = 32;
/// Decode goes back and forth between a few graphs, as sequences come and go or lookahead makes more or fewer guesses.
/// So many are kept, if they have at most so many tokens. Beside the work of a larger one, building it takes no time.
const MAX_CACHED_GRAPHS: usize = 8;
const MAX_CACHED_TOKENS: usize = 64;

struct CachedGraph {
    key: GraphKey,
    ports: Ports,
    graph: UnloadedGraph,
}

pub(super) struct LoadedGraph {
    key: GraphKey,
    /// For each output, the sequence whose sampler reads it. Empty if there are no samplers.
    pub sampler_seqs: Vec<Option<usize>>,
    pub ports: Ports,
    pub sampled: Vec<SampledPorts>,
    /// The graphs before it, the latest last. Whatever makes it stale makes them stale, so they are dropped with it.
    cached: Vec<CachedGraph>,
}

pub(super) struct GraphHost<'a> {
    body: &'a Body,
    adapters: &'a Adapters,
    memory: Option<&'a Memory>,
    moe_cache: Option<&'a MoeCache>,
    draft_links: &'a DraftLinks,
    pins_nodes: bool,
}

impl Host for GraphHost<'_> {
    fn weight(&self, weight: Weight) -> &Stored {
        &self.body.weights[weight.0]
    }

    fn adapters(&self, weight: Weight) -> Vec<LoraWeights<'_>> {
        self.adapters.lora_weights(weight)
    }

    fn control_vector(&self, layer: usize) -> Option<&Stored> {
        self.adapters.control_vector(layer)
    }

    fn kv_layer(&self, id: KvLayerId) -> Option<KvView<'_>> {
        let borrows_kv_cache = self.body.definition.traits.draft.borrows_kv_cache;
        let memory = self.memory?;
        // Such a draft has two KV layers: 0 is the target's last with full attention, and 1 its last with SWA.
        let id = if borrows_kv_cache { memory.last_kv_layer(id.0 == 1)? } else { id };
        Some(memory.kv_layer(id))
    }

    fn compressed_kv(&self, id: CompressedKvLayerId) -> Option<CompressedKvView<'_>> {
        self.memory?.compressed_kv(id)
    }

    fn device_table(&self, table: DeviceTable) -> Option<&Stored> {
        self.draft_links.device_tables[table as usize].as_ref()
    }

    fn target_tensor(&self, what: TargetTensor) -> Option<&Stored> {
        self.draft_links.target_tensor(what)
    }

    fn recurrent_state(&self, slot: StateSlot) -> Option<&Stored> {
        self.memory?.recurrent_state(slot)
    }

    fn layer_device(&self, layer: usize) -> Option<Device> {
        self.pins_nodes.then(|| self.body.devices.device_of(Site::Layer(layer)))
    }

    fn cached_experts(&self, matrices: Weight, chosen: [usize; 2]) -> Option<CachedExperts<'_>> {
        // A LoRA of ffn_down needs all the experts' activations on one device, so the CPU gets no share then.
        self.moe_cache?.cached_experts(self.weight(matrices), chosen, !self.adapters.has_loras())
    }

    fn cached_weight(&self, weight: Weight) -> Option<&Stored> {
        self.moe_cache?.device_copy(self.weight(weight))
    }
}

/// Stands in for the memory of a context that has none, where no input asks for it.
pub(super) struct NoMemory;

impl MemoryView for NoMemory {
    fn cells(&self, _: usize) -> &[usize] {
        &[]
    }

    fn history(&self, _: usize, _: usize) -> History<'_> {
        History { positions: &[], cells: &[], is_contiguous: true, stream_start: 0 }
    }

    fn token_before(&self, _: &BatchToken, _: usize) -> Option<Option<i32>> {
        None
    }

    fn state_row(&self, _: usize) -> usize {
        0
    }

    fn next_state_row(&self, _: usize) -> usize {
        0
    }
}

impl Context {
    pub(super) fn graph_host(&self, graph_key: &GraphKey, uses_memory: bool) -> Result<GraphHost<'_>> {
        let body = self.model.body()?;
        let pins_nodes = !body.devices.accelerators.is_empty()
            && (graph_key.n_tokens < MIN_OFFLOAD_TOKENS || body.devices.all_offloaded());
        let memory = if uses_memory { self.memory_for(graph_key.stage) } else { None };
        Ok(GraphHost {
            body,
            adapters: &self.adapters,
            memory,
            moe_cache: self.moe_cache.as_ref(),
            draft_links: &self.draft_links,
            pins_nodes,
        })
    }

    /// The model's graph for a key, with whatever `extend` adds to it.
    pub(super) fn build<T>(
        &self,
        graph_key: &GraphKey,
        uses_memory: bool,
        extend: impl Fn(&Graph, &Ports) -> T,
    ) -> Result<(Graph, (Ports, T))> {
        let graph_host = self.graph_host(graph_key, uses_memory)?;
        let definition = graph_host.body.network(self.draft_links.is_mtp);
        Ok(Graph::build(graph_host.body.definition.graph_size(), |graph| {
            let ports =
                definition.build(GraphBuilder::new(graph, &graph_host, graph_key, &self.options, &definition.traits));
            let added = extend(graph, &ports);
            (ports, added)
        })?)
    }

    pub(super) fn graph_key(&self, stage: Stage, ubatch: &Ubatch, spans: Vec<Vec<Span>>) -> GraphKey {
        let n_token_ids = ubatch.tokens.iter().filter(|entry| entry.token.is_some()).count();
        let input_kind = match n_token_ids {
            n if n == ubatch.tokens.len() => InputKind::Tokens,
            0 => InputKind::Embeddings,
            _ => InputKind::Mixed,
        };
        let n_encoded = if stage == Stage::Decode { self.encoded.seq_ids.len() } else { 0 };
        let n_tokens = ubatch.tokens.len();
        let n_outputs = ubatch.outputs.len();
        let groups = ubatch.groups.clone();
        let carried = match ubatch.tokens[0].row {
            Some(_) => Carried::Rows,
            None if ubatch.states.is_empty() => Carried::Nothing,
            None => Carried::Values,
        };
        GraphKey { stage, input_kind, carried, n_tokens, n_outputs, groups, spans, n_encoded }
    }

    /// Makes sure that the scheduler holds the graph for a ubatch.
    pub(super) fn load(&mut self, graph_key: GraphKey, ubatch: &Ubatch) -> Result<()> {
        let sampler_seqs = self.sampler_seqs_of(graph_key.stage, ubatch);
        if self.loaded.as_ref().is_some_and(|loaded| loaded.key == graph_key && loaded.sampler_seqs == sampler_seqs)
            && self.scheduler.reuse_graph()
        {
            self.stopwatch.timings.n_reused += 1;
            return Ok(());
        }
        let started = Instant::now();
        let mut cached = self.unload();
        let (ports, sampled) = match cached.iter().position(|it| it.key == graph_key) {
            Some(index) => {
                let CachedGraph { ports, graph, .. } = cached.remove(index);
                self.scheduler.reload(graph)?;
                (ports, Vec::new())
            }
            None => {
                cached.drain(..cached.len().saturating_sub(MAX_CACHED_GRAPHS));
                self.build_and_load(&graph_key, &sampler_seqs)?
            }
        };
        self.loaded = Some(LoadedGraph { key: graph_key, sampler_seqs, ports, sampled, cached });
        self.stopwatch.build_time += started.elapsed();
        Ok(())
    }

    /// The cached graphs, with the loaded one if it can be loaded again.
    fn unload(&mut self) -> Vec<CachedGraph> {
        let Some(LoadedGraph { key, ports, mut cached, .. }) = self.loaded.take() else { return Vec::new() };
        cached.extend(self.scheduler.unload().map(|graph| CachedGraph { key, ports, graph }));
        cached
    }

    fn build_and_load(&mut self, key: &GraphKey, sampler_seqs: &[Option<usize>]) -> Result<(Ports, Vec<SampledPorts>)> {
        let (graph, built) = self.build(key, true, |graph, ports| self.build_sampling(graph, ports, sampler_seqs))?;
        // A sampler knows only the tensors of the graph that it was last built into.
        if key.n_tokens <= MAX_CACHED_TOKENS && self.samplers.is_empty() {
            self.scheduler.load_reloadable(graph)?;
        } else {
            self.scheduler.load(graph)?;
        }
        Ok(built)
    }

    /// Runs the K-shifts that `seq_add` and `seq_div` have left pending.
    pub(super) fn apply_k_shifts(&mut self) -> Result<()> {
        let pending = self.memory.as_mut().map(Memory::pending_shifts).unwrap_or_default();
        pending.iter().try_for_each(|shift| self.apply_k_shift(shift))
    }

    fn apply_k_shift(&mut self, PendingShift { cache, k_shift }: &PendingShift) -> Result<()> {
        let key = GraphKey::for_prefill(Stage::Decode, 1, 0);
        let host = self.graph_host(&key, true)?;
        let kv_cache = host.memory.expect("the shift is the memory's").kv_cache(*cache);
        let (graph, inputs) = Graph::build(host.body.definition.graph_size(), |graph| {
            kv_cache.build_k_shift(&GraphBuilder::new(graph, &host, &key, &self.options, &self.model.traits), k_shift)
        })?;
        self.loaded = None;
        self.scheduler.load(graph)?;
        k_shift.fill_inputs(&mut self.scheduler, &inputs);
        // Stopping halfway would leave some layers rotated and others not.
        self.scheduler.set_abort_callback(Callback::NONE);
        self.scheduler.set_threads(self.threads[1]);
        let result = self.scheduler.compute();
        let kv_cache = self.memory.as_mut().expect("the shift is the memory's").kv_cache_mut(*cache);
        match result {
            Ok(()) => kv_cache.commit_k_shift(k_shift),
            Err(_) => kv_cache.fail_k_shift(k_shift),
        }
        Ok(result?)
    }
}
