//! What a context remembers of its sequences.

mod cache;
mod cells;
mod plane;
mod shift;
mod spans;
mod state;
mod stream;

use std::ops::RangeInclusive;

use anyhow::{Context, Result, ensure};
use cache::Cache;
use cells::Cells;
pub use cells::Positions;
use ggml_client::{BufferType, Storage, Stored, Type};
use llama_models::{CacheSlot, CacheView, Columns, Group, History, MicroBatch, Recall, Site, Span};
pub(crate) use spans::PADDING;
pub(crate) use stream::{Reader, Sink, Snapshot, Writer};

use crate::model::Body;
use crate::storage::storages;

const EVERYWHERE: Positions = 0..i64::MAX;

pub(crate) struct MemoryParams {
    /// The cells of one stream, and of one in the cache for layers with a window.
    pub capacity: usize,
    pub window_capacity: usize,
    pub n_streams: usize,
    pub key_type: Type,
    pub value_type: Type,
    /// Whether values are laid out for attention by separate products.
    pub transposed: bool,
    /// Whether attention can take a list of rows.
    pub listable: bool,
    pub rotate: bool,
    /// Whether a layer's cache lies on its device, and not on the host.
    pub offload: bool,
    pub imaginary: bool,
}

pub struct Memory {
    /// One for the layers that see everything, and if the model has a window one for those that do not.
    caches: Vec<Cache>,
    /// For each of the definition's slots, its cache and its layer there.
    slots: Vec<(usize, usize)>,
    listable: bool,
    /// Whether a token has a height and width as well as a position.
    spatial: bool,
}

impl Memory {
    /// `None` if the model keeps nothing between batches.
    pub(crate) fn new(body: &Body, params: &MemoryParams) -> Result<Option<Self>> {
        let (wanted, traits) = (&body.definition.caches, &body.definition.traits);
        if wanted.is_empty() {
            return Ok(None);
        }
        let mut members = vec![Vec::new(); 1 + usize::from(traits.window.is_some())];
        let mut slots = Vec::new();
        for layer in wanted {
            let cache = usize::from(layer.windowed && traits.window.is_some());
            let home = if params.offload {
                body.devices.home(Site::Layer(layer.layer)).buffer_type()
            } else {
                BufferType::cpu()
            };
            slots.push((cache, members[cache].len()));
            members[cache].push((layer, home));
        }
        let kinds = [(params.capacity, None), (params.window_capacity, traits.window)];
        let caches = members.iter().zip(kinds).map(|(layers, (capacity, window))| {
            Cache::new(Cells::new(capacity, params.n_streams, window), layers, params)
        });
        let (listable, spatial) = (params.listable, traits.n_positions() > 1);
        Ok(Some(Self { caches: caches.collect::<Result<_>>()?, slots, listable, spatial }))
    }

    fn cells_mut(&mut self) -> impl Iterator<Item = &mut Cells> {
        self.caches.iter_mut().map(|cache| &mut cache.cells)
    }

    fn n_sequences(&self) -> usize {
        self.caches[0].cells.n_sequences()
    }

    /// Checks a caller's sequence id.
    pub fn sequence(&self, id: i32) -> Result<usize> {
        usize::try_from(id)
            .ok()
            .filter(|&id| id < self.n_sequences())
            .with_context(|| format!("there is no sequence {id}"))
    }

    /// The positions of a sequence that every layer has.
    pub fn positions(&self, sequence: usize) -> Option<RangeInclusive<i32>> {
        self.caches.last()?.cells.positions(sequence)
    }

    /// Forgets everything. With `data`, the tensors are zeroed too, which gives host pages back.
    pub fn clear(&mut self, data: bool) {
        self.cells_mut().for_each(|cells| *cells = cells.emptied());
        if data {
            storages(self.tensors()).into_iter().for_each(Storage::clear);
        }
    }

    /// Removes tokens from one sequence, or from all.
    pub fn remove(&mut self, sequence: Option<usize>, positions: &Positions) {
        for sequence in sequence.map_or(0..self.n_sequences(), |only| only..only + 1) {
            self.cells_mut().for_each(|cells| cells.remove(sequence, positions));
        }
    }

    /// Removes every other sequence.
    pub fn keep(&mut self, sequence: usize) {
        (0..self.n_sequences())
            .filter(|&other| other != sequence)
            .for_each(|other| self.remove(Some(other), &EVERYWHERE));
    }

    pub fn copy(&mut self, source: usize, target: usize, positions: &Positions) -> Result<()> {
        let fits = self.caches.iter().all(|cache| cache.can_copy(source, target, positions));
        ensure!(fits, "sequence {target} has no room for the copy");
        self.caches.iter_mut().filter(|_| source != target).try_for_each(|cache| cache.copy(source, target, positions))
    }

    /// Whether tokens can be moved and still be seen as they would have been.
    pub fn can_shift(&self) -> bool {
        !self.spatial && self.caches.iter().all(|cache| cache.cells.capacity == self.caches[0].cells.capacity)
    }

    /// Gives tokens other positions. Their keys are turned before they are next read.
    pub fn move_tokens(&mut self, sequence: usize, positions: &Positions, to: impl Fn(i32) -> i32) -> Result<()> {
        ensure!(!self.spatial, "tokens cannot be moved under M-RoPE");
        self.cells_mut().for_each(|cells| cells.move_tokens(sequence, positions, &to));
        Ok(())
    }

    pub fn tensors(&self) -> impl Iterator<Item = &Stored> {
        self.caches.iter().flat_map(Cache::planes).map(|plane| &plane.tensor)
    }

    /// The tensors of the caches that hold any token.
    pub fn tensors_in_use(&self) -> impl Iterator<Item = &Stored> {
        let in_use = |cache: &&Cache| (0..cache.cells.n_streams()).any(|stream| !cache.cells.stream(stream).is_empty());
        self.caches.iter().filter(in_use).flat_map(Cache::planes).map(|plane| &plane.tensor)
    }

    pub(crate) fn storages(&self) -> Vec<&Storage> {
        let rotations =
            self.caches.iter().flat_map(|cache| &cache.layers).flat_map(|layer| layer.rotations.iter().flatten());
        storages(self.tensors().chain(rotations))
    }

    /// Whether an entry can be in several sequences.
    pub(crate) fn is_unified(&self) -> bool {
        self.caches[0].cells.n_streams() == 1
    }

    pub(crate) fn has_room(&self, batches: &[MicroBatch]) -> bool {
        self.caches.iter().all(|cache| cache.has_room(batches))
    }

    /// Gives a micro-batch its cells, and returns each cache's attention nodes.
    pub(crate) fn admit(&mut self, batch: &MicroBatch) -> Vec<Vec<Span>> {
        self.caches.iter_mut().for_each(|cache| cache.admit(batch));
        self.caches.iter().map(|cache| cache.cells.spans(batch, self.listable)).collect()
    }

    /// Takes back the cells of the last micro-batch, which was not computed.
    pub(crate) fn retract(&mut self, batch: &MicroBatch) {
        self.caches.iter_mut().for_each(|cache| cache.retract(batch));
    }

    /// The attention nodes of one slice that sees a full stream.
    pub(crate) fn widest_spans(&self, queries: Group, columns: Columns) -> Vec<Vec<Span>> {
        self.caches.iter().map(|cache| vec![Span { queries, columns, n_columns: cache.cells.capacity }]).collect()
    }

    pub(crate) fn view(&self, slot: CacheSlot) -> CacheView<'_> {
        let (cache, layer) = self.slots[slot.0];
        let (layer, transposed) = (&self.caches[cache].layers[layer], self.caches[cache].transposed);
        let (values, [key_rotation, value_rotation]) =
            (layer.values.as_ref().map(|plane| &plane.tensor), layer.rotations.each_ref().map(Option::as_ref));
        CacheView { cache, keys: &layer.keys.tensor, values, transposed, key_rotation, value_rotation }
    }
}

impl Recall for Memory {
    fn cells(&self, cache: usize) -> &[usize] {
        &self.caches[cache].taken
    }

    fn history(&self, cache: usize, sequence: usize) -> History<'_> {
        self.caches[cache].cells.history(sequence)
    }
}
