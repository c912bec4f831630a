//! What a context remembers of its sequences.

mod cache;
mod cells;
mod plane;
mod recovery;
mod shift;
mod spans;
mod stale;
mod state;
mod states;
mod stream;
mod summaries;

use std::ops::RangeInclusive;

use anyhow::{Context, Result, ensure};
use cache::Cache;
use cells::Cells;
pub use cells::Positions;
use ggml_client::{BufferType, Storage, Stored, Type};
use llama_models::{
    BatchToken, Columns, CompressedKvLayerId, CompressedKvView, History, KvLayerId, KvView, MemoryView, SeqGroup, Site,
    Span, StateSlot, Ubatch,
};
use recovery::Recovery;
pub(crate) use spans::PADDING;
use spans::SpanRules;
use stale::Stale;
use states::States;
pub(crate) use stream::{Reader, Sink, Snapshot, Writer};
use summaries::Summaries;

use crate::model::Body;
use crate::storage::storages;

const EVERYWHERE: Positions = 0..i64::MAX;

pub(crate) struct MemoryParams {
    /// Whether it is for the network that predicts further tokens.
    pub predicts: bool,
    /// How many tokens a recurrent state can be taken back by.
    pub rollback: usize,
    /// The cells of one stream, and of one in the cache for layers with a window.
    pub capacity: usize,
    pub window_capacity: usize,
    pub n_streams: usize,
    pub n_sequences: usize,
    pub key_type: Type,
    pub value_type: Type,
    /// Whether values are laid out for attention by separate products.
    pub transposed: bool,
    /// Whether attention can take a list of rows.
    pub listable: bool,
    pub rotate: bool,
    /// Whether a layer's cache lies on its device, and not on the host.
    pub offload: bool,
    pub no_alloc: bool,
    /// Whether the context has an abort callback from the start.
    pub abortable: bool,
}

pub struct Memory {
    /// One for the layers that see everything. If the model has them, one follows for indexers, and one for layers
    /// with a window.
    caches: Vec<Cache>,
    /// For each of the definition's slots, its cache and its layer there.
    slots: Vec<(usize, usize)>,
    /// `None` if the model has neither recurrent layers nor summaries.
    states: Option<States>,
    summaries: Option<Summaries>,
    recovery: Recovery,
    stale: Stale,
    span_rules: SpanRules,
    /// Whether a caller has had the tensors, and so may have written to any part of them.
    exposed: bool,
    /// Whether saved states name each cell's token.
    saves_tokens: bool,
    unified: bool,
    /// Whether a token has a height and width as well as a position.
    spatial: bool,
}

impl Memory {
    /// `None` if the model keeps nothing between batches.
    pub(crate) fn new(body: &Body, n_layers: usize, params: &MemoryParams) -> Result<Option<Self>> {
        let network = body.network(params.predicts);
        let (wanted, traits) = (&network.kv_layers, &network.traits);
        if wanted.is_empty() && network.recurrent_layers.is_empty() {
            return Ok(None);
        }
        let home = |layer| match params.offload {
            true => body.devices.home(Site::Layer(layer)).buffer_type(),
            false => BufferType::cpu(),
        };
        let recurrent: Vec<_> = network.recurrent_layers.iter().map(|layer| (layer, home(layer.layer))).collect();
        let summarized: Vec<_> = network.compressed_kv_layers.iter().map(|layer| (layer, home(layer.layer))).collect();
        let summaries = (!traits.memory.compressions.is_empty())
            .then(|| Summaries::new(&traits.memory.compressions, &summarized, params))
            .transpose()?;
        let states = (!recurrent.is_empty() || summaries.is_some())
            .then(|| States::new(&recurrent, n_layers, params))
            .transpose()?;
        let mut kinds = match traits.memory.swa {
            _ if wanted.is_empty() => Vec::new(),
            Some(_) if !traits.memory.all_layers_swa => {
                vec![(params.capacity, None), (params.window_capacity, traits.memory.swa)]
            }
            window => vec![(params.capacity, window)],
        };
        if wanted.iter().any(|layer| layer.is_indexer) {
            kinds.insert(1, kinds[0]);
        }
        let mut members = vec![Vec::new(); kinds.len()];
        let mut slots = Vec::new();
        for layer in wanted {
            let cache = if layer.is_swa { kinds.len() - 1 } else { usize::from(layer.is_indexer) };
            slots.push((cache, members[cache].len()));
            members[cache].push((layer, home(layer.layer)));
        }
        // Summaries are found by sequence, so each has a stream of its own.
        let n_streams = if summaries.is_some() { params.n_sequences } else { params.n_streams };
        let caches = members
            .iter()
            .zip(kinds)
            .map(|(layers, (capacity, window))| Cache::new(Cells::new(capacity, n_streams, window), layers, params));
        let spatial = traits.n_positions() > 1;
        Ok(Some(Self {
            caches: caches.collect::<Result<_>>()?,
            slots,
            states,
            summaries,
            recovery: Recovery::default(),
            stale: Stale::default(),
            span_rules: SpanRules {
                listable: params.listable,
                sequences_apart: traits.memory.separate_seqs,
                gathers_window: traits.memory.gathers_swa_keys,
            },
            exposed: false,
            saves_tokens: spatial || traits.memory.reads_past_tokens,
            unified: wanted.is_empty() || n_streams == 1,
            spatial,
        }))
    }

    /// For a change that may free cells.
    fn cells_mut(&mut self) -> impl Iterator<Item = &mut Cells> {
        self.stale.note_freed();
        self.caches.iter_mut().map(|cache| &mut cache.cells)
    }

    pub(crate) fn n_sequences(&self) -> usize {
        self.states.as_ref().map_or_else(|| self.caches[0].cells.n_sequences(), |states| states.ends.len())
    }

    /// Checks a caller's sequence id.
    pub fn sequence(&self, id: i32) -> Result<usize> {
        usize::try_from(id)
            .ok()
            .filter(|&id| id < self.n_sequences())
            .with_context(|| format!("there is no sequence {id}"))
    }

    /// The positions of a sequence that every layer has. A recurrent layer has only the last.
    pub fn positions(&self, sequence: usize) -> Option<RangeInclusive<i32>> {
        let cached = self.caches.last().map(|cache| cache.cells.positions(sequence));
        let Some(states) = &self.states else { return cached? };
        let end = states.ends[sequence]?;
        cached.map_or(Some(end..=end), |held| held.map(|held| end.max(*held.start())..=end.min(*held.end())))
    }

    /// Forgets everything. With `data`, the tensors are zeroed too, which gives host pages back.
    pub fn clear(&mut self, data: bool) {
        self.cells_mut().for_each(|cells| *cells = cells.emptied());
        self.states.iter_mut().for_each(|states| states.ends.fill(None));
        if data {
            storages(self.tensors()).into_iter().for_each(Storage::clear);
        }
    }

    /// Removes tokens from one sequence, or from all. If a recurrent state would have to go back too far, it changes
    /// nothing and returns false.
    pub fn seq_rm(&mut self, sequence: Option<usize>, positions: &Positions) -> bool {
        let sequences = sequence.map_or(0..self.n_sequences(), |only| only..only + 1);
        let in_summaries = |end: i32| self.summaries.is_some() && !positions.is_empty() && positions.end <= end.into();
        let possible = self.states.iter().all(|states| {
            sequences.clone().all(|it| states.can_remove(it, positions) && !states.ends[it].is_some_and(in_summaries))
        });
        sequences.filter(|_| possible).for_each(|sequence| self.forget(sequence, positions));
        possible
    }

    fn forget(&mut self, sequence: usize, positions: &Positions) {
        self.cells_mut().for_each(|cells| cells.remove(sequence, positions));
        self.states.iter_mut().for_each(|states| states.remove(sequence, positions));
    }

    /// Removes every other sequence.
    pub fn seq_keep(&mut self, sequence: usize) {
        (0..self.n_sequences()).filter(|&other| other != sequence).for_each(|other| self.forget(other, &EVERYWHERE));
    }

    /// A recurrent state is copied whole, whatever the positions. If it is lost, so is the copy.
    pub fn seq_cp(&mut self, source: usize, target: usize, positions: &Positions) -> Result<()> {
        let positions = if self.summaries.is_some() { &EVERYWHERE } else { positions };
        let fits = self.caches.iter().all(|cache| cache.can_copy(source, target, positions));
        ensure!(fits, "sequence {target} has no room for the copy");
        if source == target {
            return Ok(());
        }
        self.stale.note_copy(source, target);
        let outcome = self.copy_tensors(source, target, positions);
        if let (Err(_), Some(states)) = (&outcome, &mut self.states) {
            states.lose(target);
        }
        outcome.and_then(|()| self.check_intact(target))
    }

    fn copy_tensors(&mut self, source: usize, target: usize, positions: &Positions) -> Result<()> {
        if let Some((summaries, states)) = self.summaries.as_ref().zip(self.states.as_ref()) {
            summaries.copy(source, target, states.ends[source])?;
        }
        self.states.iter_mut().try_for_each(|states| states.copy(source, target))?;
        self.caches.iter_mut().try_for_each(|cache| cache.copy(source, target, positions))
    }

    /// Whether tokens can be moved and still be seen as they would have been.
    pub fn can_shift(&self) -> bool {
        !self.spatial
            && self.summaries.is_none()
            && self.caches.iter().all(|cache| cache.cells.capacity == self.caches[0].cells.capacity)
    }

    /// Gives tokens other positions. Their keys are turned before they are next read.
    pub fn seq_shift(&mut self, sequence: usize, positions: &Positions, to: impl Fn(i32) -> i32) -> Result<()> {
        ensure!(!self.spatial, "tokens cannot be moved under M-RoPE");
        ensure!(self.summaries.is_none(), "tokens cannot be moved once they are in summaries");
        self.cells_mut().for_each(|cells| cells.move_tokens(sequence, positions, &to));
        if let Some(states) = self.states.as_mut().filter(|states| states.ends_within(sequence, positions)) {
            states.ends[sequence] = states.ends[sequence].map(&to).filter(|&end| end >= 0);
        }
        Ok(())
    }

    /// The tensors for a caller to work on: all, or those of the caches that hold any token.
    pub fn expose(&mut self, only_in_use: bool) -> Vec<Stored> {
        self.exposed = true;
        if only_in_use { self.tensors_in_use().cloned().collect() } else { self.tensors().cloned().collect() }
    }

    fn tensors(&self) -> impl Iterator<Item = &Stored> {
        self.cache_tensors().chain(self.state_tensors())
    }

    pub(crate) fn cache_tensors(&self) -> impl Iterator<Item = &Stored> {
        self.caches.iter().flat_map(Cache::planes).map(|plane| &plane.tensor)
    }

    pub(crate) fn state_tensors(&self) -> impl Iterator<Item = &Stored> {
        self.states
            .iter()
            .flat_map(States::planes)
            .chain(self.summaries.iter().flat_map(Summaries::planes))
            .map(|plane| &plane.tensor)
    }

    fn tensors_in_use(&self) -> impl Iterator<Item = &Stored> {
        let in_use = |cache: &&Cache| (0..cache.cells.n_streams()).any(|stream| !cache.cells.stream(stream).is_empty());
        let has_states = self.states.iter().any(|states| states.ends.iter().any(Option::is_some));
        let planes = self.caches.iter().filter(in_use).flat_map(Cache::planes);
        planes.map(|plane| &plane.tensor).chain(self.state_tensors().filter(move |_| has_states))
    }

    pub(crate) fn storages(&self) -> Vec<&Storage> {
        let rotations =
            self.caches.iter().flat_map(|cache| &cache.layers).flat_map(|layer| layer.rotations.iter().flatten());
        storages(self.tensors().chain(rotations))
    }

    /// Waits until all that was written or copied to the tensors has arrived, and fails if a device has lost any of it.
    pub fn synchronize(&self) -> Result<()> {
        Ok(self.storages().into_iter().try_for_each(Storage::synchronize)?)
    }

    /// Fails if a backend has thrown while a tensor was written. It does not wait.
    pub fn status(&self) -> Result<()> {
        Ok(self.storages().into_iter().try_for_each(Storage::status)?)
    }

    /// Whether an entry can be in several sequences.
    pub(crate) fn is_unified(&self) -> bool {
        self.unified
    }

    pub(crate) fn is_recurrent(&self) -> bool {
        self.states.is_some()
    }

    pub(crate) fn has_room(&self, batches: &[Ubatch]) -> bool {
        let mut entries = batches.iter().flat_map(|batch| &batch.tokens);
        self.summaries.iter().all(|summaries| entries.all(|entry| (entry.positions[0] as usize) < summaries.capacity))
            && self.caches.iter().all(|cache| cache.has_room(batches))
    }

    /// Gives a micro-batch its cells, and returns each cache's attention nodes.
    pub(crate) fn admit(&mut self, batch: &Ubatch) -> Vec<Vec<Span>> {
        self.caches.iter_mut().for_each(|cache| cache.admit(batch));
        self.states.iter().filter(|_| self.exposed).for_each(|states| states.renew_start(batch));
        self.spans(batch)
    }

    /// Each cache's attention nodes, for queries that see what it holds now.
    pub(crate) fn spans(&self, batch: &Ubatch) -> Vec<Vec<Span>> {
        self.caches.iter().map(|cache| cache.cells.spans(batch, self.span_rules)).collect()
    }

    /// The attention nodes of one slice that sees a full stream.
    pub(crate) fn widest_spans(&self, queries: SeqGroup, columns: Columns) -> Vec<Vec<Span>> {
        self.caches.iter().map(|cache| vec![cache.cells.widest_span(queries, columns, self.span_rules)]).collect()
    }

    pub(crate) fn state(&self, slot: StateSlot) -> Option<&Stored> {
        self.states.as_ref()?.layers[slot.index][slot.part as usize].as_ref().map(|plane| &plane.tensor)
    }

    pub(crate) fn summary(&self, slot: CompressedKvLayerId) -> Option<CompressedKvView<'_>> {
        self.summaries.as_ref().map(|summaries| summaries.view(slot))
    }

    /// The slot of the last layer that has a window, or of the last that has none.
    pub(crate) fn last_slot(&self, windowed: bool) -> Option<KvLayerId> {
        self.slots.iter().rposition(|&(cache, _)| self.caches[cache].cells.window.is_some() == windowed).map(KvLayerId)
    }

    pub(crate) fn view(&self, slot: KvLayerId) -> KvView<'_> {
        let (cache, layer) = self.slots[slot.0];
        let (layer, transposed) = (&self.caches[cache].layers[layer], self.caches[cache].transposed);
        let (values, [key_rotation, value_rotation]) =
            (layer.values.as_ref().map(|plane| &plane.tensor), layer.rotations.each_ref().map(Option::as_ref));
        KvView { cache, keys: &layer.keys.tensor, values, transposed, key_rotation, value_rotation }
    }
}

impl MemoryView for Memory {
    fn cells(&self, cache: usize) -> &[usize] {
        &self.caches[cache].taken
    }

    fn history(&self, cache: usize, sequence: usize) -> History<'_> {
        self.caches[cache].cells.history(sequence)
    }

    fn token_before(&self, entry: &BatchToken, distance: usize) -> Option<Option<i32>> {
        let cells = &self.caches.last()?.cells;
        let history = cells.history(entry.seq_id());
        let cell = *history.cells.get(history.rank(entry.position()).checked_sub(distance)?)?;
        Some(cells.stream(cells.stream_of(entry.seq_id()))[cell as usize].token)
    }

    fn state_row(&self, sequence: usize) -> usize {
        self.states.as_ref().map_or(0, |states| states.row(sequence))
    }

    fn next_state_row(&self, sequence: usize) -> usize {
        self.states.as_ref().map_or(0, |states| states.next_row(sequence))
    }
}
