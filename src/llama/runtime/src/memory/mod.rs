//! A context's memory of its sequences: llama.cpp's `llama_memory_i`.
//!
//! It is composed of [parts](MemoryPart): [KV caches](kv_cache), a [recurrent state](recurrent_state) and
//! [compressed KV](compressed_kv). [`Memory`] applies each operation to all that the model has.

mod compressed_kv;
mod guesses;
mod kv_cache;
mod kv_tensor;
mod part;
mod recurrent_state;
mod stale_nan;
mod state;
mod state_io;
mod tail;

use std::ops::{Range, RangeInclusive};

use anyhow::{Context, Result, ensure};
use compressed_kv::CompressedKv;
use ggml_client::{Backing, BufferType, Storage, Stored, Type};
pub(crate) use guesses::GuessCells;
pub(crate) use kv_cache::PADDING;
use kv_cache::{KShift, KvCache, KvLocation};
use llama_models::{
    BatchToken, Columns, CompressedKvLayerId, CompressedKvView, History, KvLayerId, KvView, MemoryView, SeqGroup,
    SeqSet, Site, Span, StateSlot, Ubatch,
};
pub use part::Positions;
use part::{ALL_POSITIONS, MemoryPart};
use recurrent_state::RecurrentState;
use stale_nan::StaleNan;
pub(crate) use state_io::{Reader, Sink, Snapshot, StateScope, Writer};

use crate::model::Body;
use crate::storage::storages;

pub(crate) struct MemoryParams {
    /// Whether it is for the model's MTP (NextN) layers.
    pub is_mtp: bool,
    /// How many tokens a recurrent state can be rolled back by.
    pub n_rs_seq: usize,
    /// The cells of one stream of the KV cache, and of one stream of the SWA layers' cache.
    pub kv_size: usize,
    pub kv_size_swa: usize,
    pub n_streams: usize,
    pub n_seq_max: usize,
    pub type_k: Type,
    pub type_v: Type,
    /// Whether V is transposed, as attention by `mul_mat` wants it.
    pub v_trans: bool,
    /// Whether attention can take a list of cells.
    pub can_list_cells: bool,
    /// Whether quantized K and V are rotated by a Hadamard matrix.
    pub rotates_quantized: bool,
    /// Whether a layer's tensors are on its device, and not on the host.
    pub offload_kqv: bool,
    pub no_alloc: bool,
    /// Whether the context has an abort callback from the start.
    pub is_abortable: bool,
}

impl MemoryParams {
    fn buffer_type(&self, body: &Body, layer: usize) -> BufferType {
        if self.offload_kqv { body.devices.device_of(Site::Layer(layer)).buffer_type() } else { BufferType::cpu() }
    }

    fn backing(&self) -> fn(BufferType) -> Backing {
        if self.no_alloc { Backing::NoAlloc } else { Backing::Zeroed }
    }
}

pub struct Memory {
    /// One for the layers with full attention. If the model has them, one follows for indexers, and one for SWA layers.
    kv_caches: Vec<KvCache>,
    /// By [`KvLayerId`].
    kv_locations: Vec<KvLocation>,
    recurrent_state: Option<RecurrentState>,
    compressed_kv: Option<CompressedKv>,
    stale_nan: StaleNan,
    /// Sequence ids are below this.
    n_seqs: usize,
    /// Whether a token has a height and width as well as a position.
    is_mrope: bool,
    /// Counts the changes to the sequences.
    revision: u64,
    /// Whether a caller has been given the tensors.
    is_exposed: bool,
}

/// A K-shift of one of the KV caches.
pub(crate) struct PendingShift {
    pub cache: usize,
    pub k_shift: KShift,
}

impl Memory {
    /// `None` if the model keeps nothing between batches.
    pub(crate) fn new(body: &Body, n_layer: usize, params: &MemoryParams) -> Result<Option<Self>> {
        let network = body.network(params.is_mtp);
        if network.kv_layers.is_empty() && network.recurrent_layers.is_empty() {
            return Ok(None);
        }
        let compressed_kv = CompressedKv::new(body, params)?;
        let recurrent_state = RecurrentState::new(body, n_layer, params)?;
        // Compressed KV is addressed by sequence, so the KV cache beside it cannot be unified.
        let n_streams = if compressed_kv.is_some() { params.n_seq_max } else { params.n_streams };
        let (kv_caches, kv_locations) = kv_cache::for_layers(body, n_streams, params)?;
        let mut memory = Self {
            kv_caches,
            kv_locations,
            recurrent_state,
            compressed_kv,
            stale_nan: StaleNan::default(),
            n_seqs: params.n_seq_max,
            is_mrope: network.traits.n_positions() > 1,
            revision: 0,
            is_exposed: false,
        };
        if !memory.is_recurrent() {
            memory.n_seqs = memory.kv_caches[0].cells.n_seqs();
        }
        Ok(Some(memory))
    }

    /// The parts that have one state for each sequence, and no cell for each token.
    fn recurrent_parts(&self) -> impl Iterator<Item = &dyn MemoryPart> {
        let recurrent_state = self.recurrent_state.iter().map(|part| part as &dyn MemoryPart);
        recurrent_state.chain(self.compressed_kv.iter().map(|part| part as &dyn MemoryPart))
    }

    fn kv_parts(&self) -> impl Iterator<Item = &dyn MemoryPart> {
        self.kv_caches.iter().map(|part| part as &dyn MemoryPart)
    }

    fn parts(&self) -> impl Iterator<Item = &dyn MemoryPart> {
        self.recurrent_parts().chain(self.kv_parts())
    }

    fn parts_mut(&mut self) -> impl Iterator<Item = &mut dyn MemoryPart> {
        let recurrent_state = self.recurrent_state.iter_mut().map(|part| part as &mut dyn MemoryPart);
        let compressed_kv = self.compressed_kv.iter_mut().map(|part| part as &mut dyn MemoryPart);
        recurrent_state.chain(compressed_kv).chain(self.kv_caches.iter_mut().map(|part| part as &mut dyn MemoryPart))
    }

    /// The parts, for an operation that may change a sequence.
    fn parts_to_edit(&mut self) -> impl Iterator<Item = &mut dyn MemoryPart> {
        self.revision += 1;
        self.parts_mut()
    }

    pub(crate) fn n_seqs(&self) -> usize {
        self.n_seqs
    }

    /// Whether a token can be in several sequences.
    pub(crate) fn is_unified(&self) -> bool {
        self.kv_caches.iter().all(|cache| cache.cells.n_streams() == 1)
    }

    /// Whether a graph updates a state of each sequence, so that a ubatch must not branch.
    pub(crate) fn is_recurrent(&self) -> bool {
        self.recurrent_parts().next().is_some()
    }
}

/// One sequence, or all that are below `n_seqs`.
fn selected_seqs(seq_id: Option<usize>, n_seqs: usize) -> Range<usize> {
    seq_id.map_or(0..n_seqs, |seq_id| seq_id..seq_id + 1)
}

/// Editing sequences.
impl Memory {
    /// Checks a caller's sequence id.
    pub fn check_seq_id(&self, id: i32) -> Result<usize> {
        usize::try_from(id).ok().filter(|&id| id < self.n_seqs).with_context(|| format!("there is no sequence {id}"))
    }

    /// The positions of a sequence that every layer has. A recurrent layer has only the last.
    pub fn seq_pos_range(&self, seq_id: usize) -> Option<RangeInclusive<i32>> {
        // The last KV cache is the SWA layers', if there is one, which has the fewest tokens.
        let mut ranges = self.recurrent_parts().chain(self.kv_parts().last()).map(|part| part.seq_pos_range(seq_id));
        let mut common = ranges.next()??;
        for range in ranges {
            let range = range?;
            common = *common.start().max(range.start())..=*common.end().min(range.end());
        }
        Some(common)
    }

    /// Fails if the sequence's recurrent state is lost, or any of its keys.
    pub(crate) fn check_intact(&self, seq_id: usize) -> Result<()> {
        self.parts().try_for_each(|part| part.check_intact(seq_id))
    }

    /// Removes all sequences. With `data`, the tensors are zeroed too, which gives host pages back.
    pub fn clear(&mut self, data: bool) {
        self.stale_nan.note_freed();
        for part in self.parts_to_edit() {
            part.clear();
        }
        if data {
            for storage in storages(self.tensors()) {
                storage.clear();
            }
        }
    }

    /// Removes tokens from one sequence, or from all. If a recurrent state would have to be rolled back too far, it
    /// changes nothing and returns false.
    pub fn seq_rm(&mut self, seq_id: Option<usize>, positions: &Positions) -> bool {
        let seq_ids = selected_seqs(seq_id, self.n_seqs);
        if !self.parts().all(|part| seq_ids.clone().all(|seq_id| part.can_seq_rm(seq_id, positions))) {
            return false;
        }
        for seq_id in seq_ids {
            self.seq_rm_unchecked(seq_id, positions);
        }
        true
    }

    fn seq_rm_unchecked(&mut self, seq_id: usize, positions: &Positions) {
        // Some programs remove what follows their last token before every decode, which must not void the guesses.
        let has_none = |cache: &KvCache| cache.cells.cells_within(seq_id, positions).is_empty();
        if !self.is_recurrent() && self.kv_caches.iter().all(has_none) {
            return;
        }
        self.stale_nan.note_freed();
        for part in self.parts_to_edit() {
            part.seq_rm(seq_id, positions);
        }
    }

    /// Removes every other sequence.
    pub fn seq_keep(&mut self, seq_id: usize) {
        for other in (0..self.n_seqs).filter(|&other| other != seq_id) {
            self.seq_rm_unchecked(other, &ALL_POSITIONS);
        }
    }

    /// A recurrent state is copied whole, whatever the positions. If it is lost, so is the copy.
    pub fn seq_cp(&mut self, src: usize, dst: usize, positions: &Positions) -> Result<()> {
        let positions = if self.parts().any(|part| part.requires_whole_copies()) { &ALL_POSITIONS } else { positions };
        ensure!(
            self.parts().all(|part| part.can_seq_cp(src, dst, positions)),
            "sequence {dst} has no room for the copy"
        );
        if src == dst {
            return Ok(());
        }
        self.stale_nan.note_copy(src, dst);
        let copied = self.parts_to_edit().try_for_each(|part| part.seq_cp(src, dst, positions));
        if copied.is_err() {
            for part in self.parts_mut() {
                part.mark_lost(dst);
            }
        }
        copied?;
        self.check_intact(dst)
    }

    fn check_seq_shift(&self) -> Result<()> {
        ensure!(!self.is_mrope, "tokens cannot be moved under M-RoPE");
        self.parts().try_for_each(|part| part.check_seq_shift())
    }

    /// Whether a context shift gives the right results. It does not if the SWA cache may have dropped tokens.
    pub fn can_shift(&self) -> bool {
        let has_one_size = self.kv_caches.iter().all(|cache| cache.cells.size == self.kv_caches[0].cells.size);
        has_one_size && self.check_seq_shift().is_ok()
    }

    /// `seq_add` and `seq_div`: gives tokens new positions. A K-shift rotates their keys before they are next read.
    pub fn seq_shift(&mut self, seq_id: usize, positions: &Positions, new_pos: impl Fn(i32) -> i32) -> Result<()> {
        self.check_seq_shift()?;
        self.stale_nan.note_freed();
        for part in self.parts_to_edit() {
            part.seq_shift(seq_id, positions, &new_pos);
        }
        Ok(())
    }

    pub(crate) fn pending_shifts(&mut self) -> Vec<PendingShift> {
        let mut pending = Vec::new();
        for (index, cache) in self.kv_caches.iter_mut().enumerate() {
            pending.extend(cache.pending_k_shifts().into_iter().map(|k_shift| PendingShift { cache: index, k_shift }));
        }
        pending
    }

    pub(crate) fn kv_cache(&self, index: usize) -> &KvCache {
        &self.kv_caches[index]
    }

    pub(crate) fn kv_cache_mut(&mut self, index: usize) -> &mut KvCache {
        &mut self.kv_caches[index]
    }
}

/// The steps of a ubatch, which [`MemoryPart`] describes.
impl Memory {
    pub(crate) fn has_room(&self, ubatches: &[Ubatch]) -> bool {
        self.parts().all(|part| part.has_room(ubatches))
    }

    /// The recurrent state, if it must be reallocated before it can survive an abort.
    pub(crate) fn single_buffered_state(&mut self) -> Option<&mut RecurrentState> {
        self.recurrent_state.as_mut().filter(|state| state.can_add_second_buffers())
    }

    pub(crate) fn set_abortable(&mut self, is_abortable: bool) {
        for part in self.parts_mut() {
            part.set_abortable(is_abortable);
        }
    }

    /// Gives a ubatch its cells, and returns each KV cache's attention nodes.
    pub(crate) fn admit(&mut self, ubatch: &Ubatch) -> Vec<Vec<Span>> {
        for part in self.parts_to_edit() {
            part.admit(ubatch);
        }
        self.spans(ubatch)
    }

    pub(crate) fn needs_backup(&self, ubatch: &Ubatch) -> bool {
        self.parts().any(|part| part.needs_backup(ubatch))
    }

    pub(crate) fn back_up(&mut self, ubatch: &Ubatch) -> Result<()> {
        self.parts_mut().try_for_each(|part| part.back_up(ubatch))
    }

    pub(crate) fn commit(&mut self, ubatch: &Ubatch) -> Result<()> {
        self.parts_mut().try_for_each(|part| part.commit(ubatch))
    }

    /// Takes back the last ubatch, whose graph did not start.
    pub(crate) fn retract(&mut self, ubatch: &Ubatch) {
        self.stale_nan.note_freed();
        for part in self.parts_to_edit() {
            part.retract(ubatch);
        }
    }

    /// Takes back the last ubatch, whose graph may have run in part. The devices must be idle.
    pub(crate) fn recover(&mut self, ubatch: &Ubatch) {
        self.retract(ubatch);
        for part in self.parts_mut() {
            part.recover(ubatch);
        }
    }

    pub(crate) fn stale_nan(&mut self) -> &mut StaleNan {
        &mut self.stale_nan
    }

    /// Zeroes the NaN that removed tokens may have left. The devices must be idle.
    pub(crate) fn zero_unused(&mut self) -> Result<()> {
        let suspects = self.stale_nan.suspects();
        for part in self.parts_to_edit() {
            part.zero_unused(suspects)?;
        }
        let has_cells = |&seq_id: &usize| self.kv_parts().any(|cache| cache.seq_pos_range(seq_id).is_some());
        let remaining: SeqSet = suspects.iter().filter(has_cells).collect();
        self.stale_nan.note_zeroed(remaining);
        Ok(())
    }
}

/// The tensors.
impl Memory {
    /// The tensors for a caller to work on: all, or those of the parts that hold any token.
    pub fn expose(&mut self, only_in_use: bool) -> Vec<Stored> {
        self.is_exposed = true;
        for part in self.parts_mut() {
            part.mark_exposed();
        }
        let parts = self.kv_parts().chain(self.recurrent_parts()).filter(|part| !only_in_use || !part.is_empty());
        parts.flat_map(|part| part.tensors()).cloned().collect()
    }

    fn tensors(&self) -> impl Iterator<Item = &Stored> {
        self.kv_tensors().chain(self.recurrent_tensors())
    }

    pub(crate) fn kv_tensors(&self) -> impl Iterator<Item = &Stored> {
        self.kv_parts().flat_map(|part| part.tensors())
    }

    pub(crate) fn recurrent_tensors(&self) -> impl Iterator<Item = &Stored> {
        self.recurrent_parts().flat_map(|part| part.tensors())
    }

    pub(crate) fn storages(&self) -> Vec<&Storage> {
        storages(self.tensors().chain(self.kv_caches.iter().flat_map(KvCache::rotations)))
    }

    /// Waits until all that was written or copied to the tensors has arrived, and fails if a device has lost any of it.
    pub fn synchronize(&self) -> Result<()> {
        Ok(self.storages().into_iter().try_for_each(Storage::synchronize)?)
    }

    /// Fails if a backend has thrown while a tensor was written. It does not wait.
    pub fn status(&self) -> Result<()> {
        Ok(self.storages().into_iter().try_for_each(Storage::status)?)
    }
}

/// What a graph is built from.
impl Memory {
    /// Each KV cache's attention nodes, for queries that see what it holds now.
    pub(crate) fn spans(&self, ubatch: &Ubatch) -> Vec<Vec<Span>> {
        self.kv_caches.iter().map(|cache| cache.cells.spans(ubatch, cache.span_rules)).collect()
    }

    /// The attention nodes of one sequence that sees a full stream.
    pub(crate) fn worst_case_spans(&self, queries: SeqGroup, columns: Columns) -> Vec<Vec<Span>> {
        let span = |cache: &KvCache| vec![cache.cells.worst_case_span(queries, columns, cache.span_rules)];
        self.kv_caches.iter().map(span).collect()
    }

    pub(crate) fn kv_layer(&self, id: KvLayerId) -> KvView<'_> {
        let location = self.kv_locations[id.0];
        self.kv_caches[location.cache].view(location)
    }

    /// The last SWA layer, or the last layer with full attention.
    pub(crate) fn last_kv_layer(&self, is_swa: bool) -> Option<KvLayerId> {
        let matches = |location: &KvLocation| self.kv_caches[location.cache].cells.swa.is_some() == is_swa;
        self.kv_locations.iter().rposition(matches).map(KvLayerId)
    }

    pub(crate) fn recurrent_state(&self, slot: StateSlot) -> Option<&Stored> {
        self.recurrent_state.as_ref()?.view(slot)
    }

    pub(crate) fn compressed_kv(&self, id: CompressedKvLayerId) -> Option<CompressedKvView<'_>> {
        Some(self.compressed_kv.as_ref()?.view(id))
    }
}

impl MemoryView for Memory {
    fn cells(&self, cache: usize) -> &[usize] {
        &self.kv_caches[cache].slot
    }

    fn history(&self, cache: usize, seq_id: usize) -> History<'_> {
        self.kv_caches[cache].cells.history(seq_id)
    }

    fn token_before(&self, token: &BatchToken, distance: usize) -> Option<Option<i32>> {
        Some(self.kv_caches.last()?.cells.cell_before(token, distance)?.token)
    }

    fn state_row(&self, seq_id: usize) -> usize {
        self.recurrent_state.as_ref().map_or(0, |state| state.read_row(seq_id))
    }

    fn next_state_row(&self, seq_id: usize) -> usize {
        self.recurrent_state.as_ref().map_or(0, |state| state.write_row(seq_id))
    }
}
