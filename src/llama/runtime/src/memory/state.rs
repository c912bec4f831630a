//! The memory's share of a saved state, in llama.cpp's format: the order of its parts, and restoring all or none.

use anyhow::{Result, ensure};

use super::compressed_kv::{CompressedKv, SavedCompressedKv};
use super::kv_cache::SavedKvCache;
use super::recurrent_state::{RecurrentState, SavedRecurrentState};
use super::{ALL_POSITIONS, Memory, MemoryPart, Reader, StateScope, Writer, selected_seqs};

/// A state that has been read and checked in full, so that bad input cannot stop a restore halfway.
#[derive(Default)]
pub(crate) struct SavedMemory<'a> {
    seq_id: Option<usize>,
    /// Each with the index of its cache.
    kv_caches: Vec<(usize, SavedKvCache<'a>)>,
    recurrent_state: Option<SavedRecurrentState<'a>>,
    compressed_kv: Option<SavedCompressedKv<'a>>,
}

enum Section<'a> {
    /// Constant numbers.
    Header([u32; 3]),
    KvCache(usize),
    RecurrentState(&'a RecurrentState),
    CompressedKv(&'a CompressedKv),
}

impl Memory {
    /// What a state has, in order. A partial one has no KV cache but the SWA layers'.
    fn sections(&self, scope: StateScope) -> Vec<Section<'_>> {
        let mut sections = Vec::new();
        if self.compressed_kv.is_some() {
            sections.push(Section::Header(CompressedKv::state_header(scope)));
        }
        let mut after_recurrent = Vec::new();
        for (index, cache) in self.kv_caches.iter().enumerate() {
            if scope.is_partial && cache.cells.swa.is_none() {
                continue;
            }
            if cache.is_indexer && self.is_recurrent() {
                after_recurrent.push(Section::KvCache(index));
            } else {
                sections.push(Section::KvCache(index));
            }
        }
        sections.extend(self.recurrent_state.as_ref().map(Section::RecurrentState));
        sections.extend(self.compressed_kv.as_ref().map(Section::CompressedKv));
        sections.extend(after_recurrent);
        sections
    }

    pub(crate) fn state_write(&self, out: &mut Writer<'_>, scope: StateScope) -> Result<()> {
        for seq_id in selected_seqs(scope.seq_id, self.n_seqs) {
            self.check_intact(seq_id)?;
        }
        for section in self.sections(scope) {
            match section {
                Section::Header(numbers) => out.put(&numbers)?,
                Section::KvCache(index) => self.kv_caches[index].state_write(out, scope)?,
                Section::RecurrentState(part) => part.state_write(out, scope)?,
                Section::CompressedKv(part) => part.state_write(out, scope)?,
            }
        }
        Ok(())
    }

    /// Nothing changes until the result is passed to [`state_apply`](Self::state_apply).
    pub(crate) fn state_read<'a>(&self, input: &mut Reader<'a>, scope: StateScope) -> Result<SavedMemory<'a>> {
        let mut saved = SavedMemory { seq_id: scope.seq_id, ..SavedMemory::default() };
        for section in self.sections(scope) {
            match section {
                Section::Header(numbers) => input.expect_all(numbers, "the header")?,
                Section::KvCache(index) => {
                    saved.kv_caches.push((index, self.kv_caches[index].state_read(input, scope)?))
                }
                Section::RecurrentState(part) => saved.recurrent_state = Some(part.state_read(input, scope)?),
                Section::CompressedKv(part) => saved.compressed_kv = Some(part.state_read(input, scope)?),
            }
        }
        // An indexer's mask serves the attention, so both must have each token in the same cell.
        let find =
            |is_indexer| saved.kv_caches.iter().find(|(index, _)| self.kv_caches[*index].is_indexer == is_indexer);
        if let (Some((_, attention)), Some((_, indexer))) = (find(false), find(true)) {
            ensure!(attention.has_same_cells(indexer), "the state's indexers have other tokens than its attention");
        }
        Ok(saved)
    }

    /// If a device fails to take the data, the sequences are half written, so they are removed.
    pub(crate) fn state_apply(&mut self, saved: SavedMemory<'_>) -> Result<()> {
        let seq_ids = selected_seqs(saved.seq_id, self.n_seqs);
        self.revision += 1;
        self.stale_nan.note_freed();
        let result = self.apply_parts(saved).and_then(|()| self.synchronize());
        if result.is_err() {
            for seq_id in seq_ids {
                self.seq_rm_unchecked(seq_id, &ALL_POSITIONS);
            }
        }
        result
    }

    fn apply_parts(&mut self, saved: SavedMemory<'_>) -> Result<()> {
        for (index, cache) in saved.kv_caches {
            self.kv_caches[index].state_apply(cache)?;
        }
        if let (Some(part), Some(rows)) = (&mut self.compressed_kv, saved.compressed_kv) {
            // Its section has no positions. They are those of the last KV cache, which even a partial state has.
            let cache = &self.kv_caches[self.kv_caches.len() - 1];
            for seq_id in selected_seqs(saved.seq_id, self.n_seqs) {
                part.set_last_pos(seq_id, cache.seq_pos_range(seq_id).map(|range| *range.end()));
            }
            part.state_apply(rows)?;
        }
        if let (Some(part), Some(rows)) = (&mut self.recurrent_state, saved.recurrent_state) {
            part.state_apply(rows)?;
        }
        Ok(())
    }
}
