//! Building a context's graphs, and keeping the last one for as long as it serves.

use anyhow::Result;
use ggml_client::{Callback, Device, Graph, Stored};
use llama_models::blocks::CachedExperts;
use llama_models::{
    BatchToken, Carried, CompressedKvLayerId, CompressedKvView, DeviceTable, GraphBuilder, GraphKey, History, Host,
    InputKind, KvLayerId, KvView, LoraWeights, MemoryView, Ports, Site, Span, Stage, StateSlot, TargetTensor, Ubatch,
    Weight,
};

use super::sampling::SampledPorts;
use super::{Context, Links};
use crate::Memory;
use crate::adapters::Adapters;
use crate::model::Body;
use crate::moe_cache::MoeCache;

/// From so many entries on, the scheduler may move a host layer's work to a device, so nodes are not pinned.
const OFFLOAD_ENTRIES: usize = 32;

pub(super) struct Loaded {
    outline: GraphKey,
    /// For each output, the sequence whose sampler reads it. Empty if there are no samplers.
    pub sampled_by: Vec<Option<usize>>,
    pub ports: Ports,
    pub sampled: Vec<SampledPorts>,
}

pub(super) struct Resources<'a> {
    body: &'a Body,
    adapters: &'a Adapters,
    memory: Option<&'a Memory>,
    moe_cache: Option<&'a MoeCache>,
    links: &'a Links,
    pin: bool,
}

impl Host for Resources<'_> {
    fn weight(&self, weight: Weight) -> &Stored {
        &self.body.weights[weight.0]
    }

    fn adapters(&self, weight: Weight) -> Vec<LoraWeights<'_>> {
        self.adapters.low_rank(weight)
    }

    fn control_vector(&self, layer: usize) -> Option<&Stored> {
        self.adapters.control_vector(layer)
    }

    fn kv_layer(&self, slot: KvLayerId) -> Option<KvView<'_>> {
        let borrowed = self.body.definition.traits.draft.borrows_kv_cache;
        Some(self.memory?.view(if borrowed { self.memory?.last_slot(slot.0 == 1)? } else { slot }))
    }

    fn compressed_kv(&self, slot: CompressedKvLayerId) -> Option<CompressedKvView<'_>> {
        self.memory?.summary(slot)
    }

    fn device_table(&self, shelf: DeviceTable) -> Option<&Stored> {
        self.links.shelves[shelf as usize].as_ref()
    }

    fn target_tensor(&self, what: TargetTensor) -> Option<&Stored> {
        self.links.lent(what)
    }

    fn recurrent_state(&self, slot: StateSlot) -> Option<&Stored> {
        self.memory?.state(slot)
    }

    fn layer_device(&self, layer: usize) -> Option<Device> {
        self.pin.then(|| self.body.devices.home(Site::Layer(layer)))
    }

    fn cached_experts(&self, matrices: Weight, chosen: [usize; 2]) -> Option<CachedExperts<'_>> {
        // An adapter of the down matrices needs all the hidden units in one place.
        self.moe_cache?.offer(self.weight(matrices), chosen, !self.adapters.has_loras())
    }

    fn cached_weight(&self, weight: Weight) -> Option<&Stored> {
        self.moe_cache?.twin(self.weight(weight))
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
    pub(super) fn resources(&self, outline: &GraphKey, cached: bool) -> Result<Resources<'_>> {
        let body = self.model.body()?;
        let pin = !body.devices.accelerators.is_empty()
            && (outline.n_tokens < OFFLOAD_ENTRIES || body.devices.all_offloaded());
        let memory = self.memory.as_ref().filter(|_| cached && outline.stage == Stage::Decode);
        Ok(Resources {
            body,
            adapters: &self.adapters,
            memory,
            moe_cache: self.moe_cache.as_ref(),
            links: &self.links,
            pin,
        })
    }

    /// The model's graph for an outline, with whatever `extend` adds to it.
    pub(super) fn build<T>(
        &self,
        outline: &GraphKey,
        cached: bool,
        extend: impl Fn(&Graph, &Ports) -> T,
    ) -> Result<(Graph, (Ports, T))> {
        let resources = self.resources(outline, cached)?;
        let definition = resources.body.network(self.links.predicts);
        Ok(Graph::build(resources.body.definition.graph_size(), |graph| {
            let ports =
                definition.build(GraphBuilder::new(graph, &resources, outline, &self.options, &definition.traits));
            let added = extend(graph, &ports);
            (ports, added)
        })?)
    }

    pub(super) fn outline(&self, stage: Stage, batch: &Ubatch, spans: Vec<Vec<Span>>) -> GraphKey {
        let feed = match batch.tokens.iter().all(|entry| entry.token.is_some()) {
            true => InputKind::Tokens,
            false if batch.tokens.iter().all(|entry| entry.token.is_none()) => InputKind::Embeddings,
            false => InputKind::Mixed,
        };
        let n_encoded = if stage == Stage::Decode { self.encoded.seq_ids.len() } else { 0 };
        let (n_tokens, n_outputs, groups) = (batch.tokens.len(), batch.outputs.len(), batch.groups.clone());
        let carried = match batch.tokens[0].row {
            Some(_) => Carried::Rows,
            None if batch.states.is_empty() => Carried::Nothing,
            None => Carried::Values,
        };
        GraphKey { stage, input_kind: feed, carried, n_tokens, n_outputs, groups, spans, n_encoded }
    }

    /// Makes sure that the scheduler holds the graph for a micro-batch.
    pub(super) fn load(&mut self, outline: GraphKey, batch: &Ubatch) -> Result<()> {
        let sampled_by = self.samplers_of(outline.stage, batch);
        if self.loaded.as_ref().is_some_and(|loaded| loaded.outline == outline && loaded.sampled_by == sampled_by)
            && self.scheduler.rewind()
        {
            self.stopwatch.timings.n_reused += 1;
            return Ok(());
        }
        self.loaded = None;
        let (graph, (ports, sampled)) =
            self.build(&outline, true, |graph, ports| self.add_sampling(graph, ports, &sampled_by))?;
        self.scheduler.load(graph)?;
        self.loaded = Some(Loaded { outline, sampled_by, ports, sampled });
        Ok(())
    }

    /// Turns the keys of the tokens that were moved.
    pub(super) fn apply_shifts(&mut self) -> Result<()> {
        for shift in self.memory.as_mut().map(Memory::pending_shifts).unwrap_or_default() {
            let outline = GraphKey::for_prefill(Stage::Decode, 1, 0);
            let resources = self.resources(&outline, true)?;
            let (graph, ports) = Graph::build(resources.body.definition.graph_size(), |graph| {
                let pass = GraphBuilder::new(graph, &resources, &outline, &self.options, &self.model.traits);
                resources.memory.map(|memory| memory.build_shift(&pass, &shift))
            })?;
            self.loaded = None;
            self.scheduler.load(graph)?;
            for (port, values) in ports.into_iter().flatten().zip(shift.inputs()) {
                self.scheduler.fill(port, |input| input.copy_from_slice(&values));
            }
            // Stopping halfway would leave some layers turned and others not.
            self.scheduler.set_abort_callback(Callback::NONE);
            self.scheduler.use_threads(self.threads[1]);
            if let Err(error) = self.scheduler.compute() {
                if let Some(memory) = &mut self.memory {
                    memory.fail_shift(&shift);
                }
                return Err(error.into());
            }
            self.memory.iter_mut().for_each(|memory| memory.settle(&shift));
        }
        Ok(())
    }
}
