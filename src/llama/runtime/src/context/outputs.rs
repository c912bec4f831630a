//! The results of the last batch, where the caller can point at them.

use std::collections::HashMap;

use anyhow::{Context, Result};
use ggml_client::{Backing, BufferType, Port, Scheduler, Storage, Stored, TensorSpec, Type};
use llama_models::blocks::{Pooling, RowSum};
use llama_models::{Handover, Options, Ports, SeqSet, Ubatch};

use super::graphs::Loaded;
use super::sampling::SampledRow;
use crate::storage::log_size;

/// Rows of floats in host memory.
#[derive(Default)]
struct Table {
    width: usize,
    /// The last is in use. Those that it outgrew stay mapped, since a caller may still hold a pointer into one.
    buffers: Vec<Stored>,
    /// Whether the last batch gave such rows.
    present: bool,
}

impl Table {
    fn reserve(&mut self, width: usize, rows: usize, pinned: Option<BufferType>) -> Result<&Stored> {
        let (needed, room) = (width * rows.max(1), self.buffers.last().map_or(0, |buffer| buffer.shape()[0]));
        if needed > room || room == 0 {
            let backing = pinned.map_or(Backing::Zeroed(BufferType::cpu()), Backing::Unfilled);
            let buffer =
                Storage::single(TensorSpec::new("outputs", Type::F32, [needed.max(2 * room).max(1)]), backing)?;
            self.buffers.last().inspect(|outgrown| outgrown.storage().clear());
            self.buffers.push(buffer);
        }
        self.width = width;
        Ok(&self.buffers[self.buffers.len() - 1])
    }

    /// Starts to fetch an output's first `n_rows` rows, to the rows from `first` on. They must have been reserved.
    fn download(&mut self, scheduler: &mut Scheduler, port: Port, first: usize, n_rows: usize) {
        self.present = true;
        if let Some(buffer) = self.buffers.last().filter(|_| n_rows > 0) {
            scheduler.download(port, 0, buffer, 4 * self.width * first, 4 * self.width * n_rows);
        }
    }

    fn row(&self, row: usize) -> Option<*mut f32> {
        let start = self.buffers.last().filter(|_| self.present)?.host_address()?;
        Some(start.cast::<f32>().wrapping_add(row * self.width))
    }
}

pub struct Outputs {
    pinned: Option<BufferType>,
    n_tokens: usize,
    logits: Table,
    embeddings: Table,
    /// Those that are handed over to a draft.
    states: Table,
    /// For each entry of the batch, its row if it is an output that has been computed.
    rows: Vec<Option<usize>>,
    /// The rows that have been computed, and that the batch has in all.
    n_rows: usize,
    n_expected: usize,
    /// Those of the batch.
    pub(super) sequences: SeqSet,
    /// By sequence: the pooled embedding, and for a mean what has been added up.
    pooled: HashMap<usize, Vec<f32>>,
    pub(super) sums: HashMap<usize, RowSum>,
    /// By layer, a row for each entry.
    taps: HashMap<usize, Vec<f32>>,
    sampled: Vec<SampledRow>,
    pub(super) has_samplers: bool,
    /// Whether it is still unknown if the devices have delivered the last batch's results.
    pub(super) are_pending: bool,
    /// 0, 1, 2 and so on, made when first asked for.
    every_token: Vec<i32>,
}

impl Outputs {
    pub(super) fn new(pinned: Option<BufferType>, n_tokens: usize) -> Self {
        let (logits, embeddings, rows, pooled, taps, sampled, every_token) = Default::default();
        Self {
            pinned,
            n_tokens,
            logits,
            embeddings,
            states: Table::default(),
            rows,
            n_rows: 0,
            n_expected: 0,
            sequences: SeqSet::default(),
            pooled,
            sums: HashMap::new(),
            taps,
            sampled,
            has_samplers: false,
            are_pending: false,
            every_token,
        }
    }

    pub(super) fn reserve_logits(&mut self, rows: usize) -> Result<()> {
        let storage = self.logits.reserve(self.n_tokens, rows, self.pinned)?.storage();
        log_size(storage.buffer_type(), "output", storage.bytes());
        Ok(())
    }

    pub(super) fn begin(&mut self, parts: &[Ubatch]) {
        self.rows.clear();
        self.rows.resize(parts.iter().map(|part| part.tokens.len()).sum(), None);
        (self.n_rows, self.n_expected) = (0, parts.iter().map(|part| part.outputs.len()).sum());
        let slices = parts.iter().flat_map(|part| part.tokens.chunk_by(|a, b| a.seq_ids == b.seq_ids));
        self.sequences = slices.flat_map(|entries| entries[0].seq_ids.iter()).collect();
        self.pooled.clear();
        self.sums.clear();
        self.sampled.clear();
        for table in [&mut self.logits, &mut self.embeddings, &mut self.states] {
            table.present = false;
        }
        self.are_pending = true;
    }

    /// Makes room for the batch's results. It comes before the graph, since a recurrent state cannot be taken back after.
    pub(super) fn reserve(&mut self, ports: &Ports, options: &Options) -> Result<()> {
        let n_states = if options.drafting.handover == Some(Handover::All) { self.rows.len() } else { self.n_expected };
        for (table, port, n_rows) in [
            (&mut self.logits, ports.logits, self.n_expected),
            (&mut self.embeddings, ports.embeddings.filter(|_| !options.pools()), self.n_expected),
            (&mut self.states, ports.states, n_states),
        ] {
            if let Some(port) = port {
                table.reserve(port.shape[0], n_rows, self.pinned)?;
            }
        }
        Ok(())
    }

    /// Fetches the results of a micro-batch. Logits and embeddings may still be on their way afterwards.
    pub(super) fn collect(
        &mut self,
        scheduler: &mut Scheduler,
        loaded: &Loaded,
        batch: &Ubatch,
        options: &Options,
    ) -> Result<()> {
        let all_sampled = !loaded.sampled.is_empty() && loaded.sampled.iter().all(|ports| ports.logits.is_some());
        if let Some(port) = loaded.ports.logits {
            self.logits.download(scheduler, port, self.n_rows, if all_sampled { 0 } else { batch.outputs.len() });
        }
        match loaded.ports.embeddings {
            Some(port) if options.pools() => self.pool(&scheduler.read(port)?, port.shape[0], batch, options.pooling),
            Some(port) => self.embeddings.download(scheduler, port, self.n_rows, batch.outputs.len()),
            None => {}
        }
        if let Some(port) = loaded.ports.sums {
            self.keep_sums(&scheduler.read(port)?, port.shape[0], batch);
        }
        if let Some(port) = loaded.ports.states {
            let first =
                if options.drafting.handover == Some(Handover::All) { batch.first_index() } else { self.n_rows };
            self.states.download(scheduler, port, first, port.shape[1]);
        }
        for &(layer, port) in &loaded.ports.taps {
            let (width, all) = (port.shape[0], self.room_for_tap(layer, port.shape[0]));
            for (entry, row) in batch.tokens.iter().zip(scheduler.read::<f32>(port)?.chunks_exact(width)) {
                all[entry.index * width..][..width].copy_from_slice(row);
            }
        }
        if !loaded.sampled.is_empty() {
            self.sampled.resize_with(self.n_rows, SampledRow::default);
            for ports in &loaded.sampled {
                self.sampled.push(ports.read(scheduler)?);
            }
        }
        for &entry in &batch.outputs {
            self.rows[batch.tokens[entry].index] = Some(self.n_rows);
            self.n_rows += 1;
        }
        Ok(())
    }

    fn pool(&mut self, values: &[f32], width: usize, batch: &Ubatch, pooling: Pooling) {
        for (slice, values) in batch.seq_ranges().zip(values.chunks_exact(width)) {
            for sequence in batch.tokens[slice.end - 1].seq_ids.iter() {
                if pooling != Pooling::First || !self.pooled.contains_key(&sequence) {
                    self.pooled.insert(sequence, values.to_vec());
                }
            }
        }
    }

    fn keep_sums(&mut self, values: &[f32], width: usize, batch: &Ubatch) {
        for (slice, values) in batch.seq_ranges().zip(values.chunks_exact(width)) {
            let last = &batch.tokens[slice.end - 1];
            let n_rows = slice.len() + self.sums.get(&last.seq_id()).map_or(0, |earlier| earlier.n_rows);
            for sequence in last.seq_ids.iter() {
                self.sums.insert(sequence, RowSum { values: values.to_vec(), n_rows });
            }
        }
    }

    pub(super) fn is_empty(&self) -> bool {
        self.n_rows == 0
    }

    /// A NaN in the hidden state spreads over its whole row, so only first values are looked at. They must have arrived.
    pub(super) fn has_nan(&self) -> bool {
        let first_value = |row: usize| {
            let sampled = self.sampled.get(row).and_then(|sampled| sampled.logits.first().copied());
            // SAFETY: the tables have `n_rows` rows, to which no transfer is under way.
            sampled.or_else(|| self.logits(row).or(self.embedding(row)).map(|row| unsafe { row.read() }))
        };
        let pooled = self.pooled.values().filter_map(|values| values.first().copied());
        (0..self.n_rows).filter_map(first_value).chain(pooled).any(f32::is_nan)
    }

    /// The row of an entry of the batch. A negative index counts back from the last output.
    pub fn row(&self, index: i32) -> Result<usize> {
        match usize::try_from(index) {
            Ok(entry) => self
                .rows
                .get(entry)
                .copied()
                .flatten()
                .with_context(|| format!("entry {entry} of the last batch is no output")),
            Err(_) => self
                .n_rows
                .checked_add_signed(index as isize)
                .with_context(|| format!("the last batch has {} outputs, so none is at {index}", self.n_rows)),
        }
    }

    /// The logits of token `index` of the batch, counted as for [`row`](Self::row).
    pub fn logits_ith(&self, index: i32) -> Result<&[f32]> {
        self.values(&self.logits, index)?.context("the last batch gave no logits")
    }

    pub fn embedding_ith(&self, index: i32) -> Result<&[f32]> {
        self.values(&self.embeddings, index)?.context("the last batch gave no embeddings of single tokens")
    }

    fn values<'a>(&'a self, table: &'a Table, index: i32) -> Result<Option<&'a [f32]>> {
        let start = table.row(self.row(index)?);
        // SAFETY: the table has a row for each output. A context lends its outputs only once they have arrived, and
        // cannot start another batch while they are borrowed.
        Ok(start.map(|start| unsafe { std::slice::from_raw_parts(start, table.width) }))
    }

    pub fn logits(&self, row: usize) -> Option<*mut f32> {
        self.logits.row(row)
    }

    pub fn embedding(&self, row: usize) -> Option<*mut f32> {
        self.embeddings.row(row)
    }

    pub fn pooled(&mut self, sequence: usize) -> Option<&mut [f32]> {
        self.pooled.get_mut(&sequence).map(Vec::as_mut_slice)
    }

    /// The states that were handed over.
    pub fn states(&self) -> Option<*mut f32> {
        self.states.row(0)
    }

    /// An entry's state, where there is one `of_all` entries or only of the outputs.
    pub(super) fn state(&self, index: i32, of_all: bool) -> Result<Option<*mut f32>> {
        let entry = || {
            usize::try_from(index).ok().filter(|&it| it < self.rows.len()).context("the last batch has no such entry")
        };
        Ok(self.states.row(if of_all { entry()? } else { self.row(index)? }))
    }

    /// A row for each entry of the batch.
    pub(super) fn room_for_tap(&mut self, layer: usize, width: usize) -> &mut [f32] {
        let (all, len) = (self.taps.entry(layer).or_default(), width * self.rows.len());
        all.resize(all.len().max(len), 0.0);
        &mut all[..len]
    }

    pub(super) fn tap(&mut self, layer: usize) -> Option<&mut [f32]> {
        self.taps.get_mut(&layer).map(Vec::as_mut_slice)
    }

    /// What a sampler in the graph made of an entry. `None` if the context has no such samplers.
    pub fn sampled(&mut self, index: i32) -> Result<Option<&mut SampledRow>> {
        if !self.has_samplers && self.sampled.is_empty() {
            return Ok(None);
        }
        let row = self.row(index)?;
        self.sampled.resize_with(self.n_rows, SampledRow::default);
        Ok(self.sampled.get_mut(row))
    }

    pub fn every_token(&mut self) -> &mut [i32] {
        self.every_token.extend(self.every_token.len() as i32..self.n_tokens as i32);
        &mut self.every_token
    }
}
