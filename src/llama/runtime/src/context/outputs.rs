//! The outputs of the last batch, in host memory that the caller can point into.

use std::collections::HashMap;

use anyhow::{Context, Result};
use ggml_client::{Backing, BufferType, Port, Scheduler, Storage, Stored, TensorSpec, Type};
use llama_models::blocks::{Pooling, RowSum};
use llama_models::{KeptStates, Options, Ports, SeqSet, Ubatch};

use super::graphs::LoadedGraph;
use super::sampling::SampledRow;
use crate::lookahead::MAX_TOKENS;
use crate::storage::log_size;

/// Rows of floats in host memory.
#[derive(Default)]
struct OutputBuffer {
    width: usize,
    /// The last is in use. Those that it outgrew stay mapped, since a caller may still hold a pointer into one.
    buffers: Vec<Stored>,
    /// Whether the last batch gave such rows.
    present: bool,
}

impl OutputBuffer {
    fn reserve(&mut self, width: usize, rows: usize, pinned: Option<BufferType>) -> Result<&Stored> {
        let needed = width * rows.max(1);
        let capacity = self.buffers.last().map_or(0, |buffer| buffer.shape()[0]);
        if needed > capacity || capacity == 0 {
            let backing = pinned.map_or(Backing::Zeroed(BufferType::cpu()), Backing::Unfilled);
            let buffer =
                Storage::single(TensorSpec::new("outputs", Type::F32, [needed.max(2 * capacity).max(1)]), backing)?;
            if let Some(outgrown) = self.buffers.last() {
                outgrown.storage().clear();
            }
            self.buffers.push(buffer);
        }
        self.width = width;
        Ok(&self.buffers[self.buffers.len() - 1])
    }

    /// Starts to fetch an output's first `n_rows` rows, to the rows from `first` on. They must have been reserved.
    fn download(&mut self, scheduler: &mut Scheduler, port: Port, first: usize, n_rows: usize) {
        self.present = true;
        if let Some(buffer) = self.buffers.last()
            && n_rows > 0
        {
            scheduler.download(port, 0, buffer, 4 * self.width * first, 4 * self.width * n_rows);
        }
    }

    fn row(&self, row: usize) -> Option<*mut f32> {
        if !self.present {
            return None;
        }
        let start = self.buffers.last()?.host_address()?;
        Some(start.cast::<f32>().wrapping_add(row * self.width))
    }

    /// Makes a row of another buffer this one's first. That row must have arrived, and this one been reserved.
    fn copy_row_from(&mut self, source: &Self, row: usize) {
        let Some(from) = source.row(row) else { return };
        self.present = true;
        let to = self.row(0).expect("the row was reserved");
        let has_rows =
            |it: &Self, n_rows: usize| it.buffers.last().is_some_and(|it| it.shape()[0] >= n_rows * self.width);
        assert!(self.width == source.width && has_rows(self, 1) && has_rows(source, row + 1));
        // SAFETY: both rows lie inside their buffers, which differ, and no transfer to either is under way.
        unsafe { to.copy_from_nonoverlapping(from, self.width) };
    }
}

#[derive(Default)]
pub struct Outputs {
    pinned: Option<BufferType>,
    n_vocab: usize,
    logits: OutputBuffer,
    embeddings: OutputBuffer,
    /// The rows of the last ubatch with guesses. The caller sees only copies, so its pointers stay the same.
    lookahead_logits: OutputBuffer,
    lookahead_embeddings: OutputBuffer,
    /// The hidden states that are kept for a draft.
    states: OutputBuffer,
    /// For each entry of the batch, its row if it is an output that has been computed.
    rows: Vec<Option<usize>>,
    /// The rows that have been computed, and that the batch has in all.
    n_rows: usize,
    n_expected: usize,
    /// The sequences of the batch.
    pub(super) seq_ids: SeqSet,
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
    all_token_ids: Vec<i32>,
}

impl Outputs {
    pub(super) fn new(pinned: Option<BufferType>, n_vocab: usize) -> Self {
        Self { pinned, n_vocab, ..Self::default() }
    }

    pub(super) fn reserve_logits(&mut self, rows: usize) -> Result<()> {
        let storage = self.logits.reserve(self.n_vocab, rows, self.pinned)?.storage();
        log_size(storage.buffer_type(), "output", storage.bytes());
        Ok(())
    }

    pub(super) fn begin(&mut self, ubatches: &[Ubatch]) {
        self.rows.clear();
        self.rows.resize(ubatches.iter().map(|ubatch| ubatch.tokens.len()).sum(), None);
        self.n_rows = 0;
        self.n_expected = ubatches.iter().map(|ubatch| ubatch.outputs.len()).sum();
        let runs = ubatches.iter().flat_map(|ubatch| ubatch.tokens.chunk_by(|a, b| a.seq_ids == b.seq_ids));
        self.seq_ids = runs.flat_map(|entries| entries[0].seq_ids.iter()).collect();
        self.pooled.clear();
        self.sums.clear();
        self.sampled.clear();
        for buffer in [&mut self.logits, &mut self.embeddings, &mut self.states] {
            buffer.present = false;
        }
        self.are_pending = true;
    }

    /// Makes room for the batch's results. It comes before the graph, since a recurrent state cannot be rolled back
    /// after.
    pub(super) fn reserve(&mut self, ports: &Ports, options: &Options) -> Result<()> {
        let n_states =
            if options.drafting.kept_states == Some(KeptStates::All) { self.rows.len() } else { self.n_expected };
        for (buffer, port, n_rows) in [
            (&mut self.logits, ports.logits, self.n_expected),
            (&mut self.embeddings, if options.pools() { None } else { ports.embeddings }, self.n_expected),
            (&mut self.states, ports.states, n_states),
        ] {
            if let Some(port) = port {
                buffer.reserve(port.shape[0], n_rows, self.pinned)?;
            }
        }
        Ok(())
    }

    /// Fetches the results of a ubatch. Logits and embeddings may still be on their way afterwards.
    pub(super) fn collect(
        &mut self,
        scheduler: &mut Scheduler,
        loaded: &LoadedGraph,
        ubatch: &Ubatch,
        options: &Options,
    ) -> Result<()> {
        let all_sampled = !loaded.sampled.is_empty() && loaded.sampled.iter().all(|ports| ports.logits.is_some());
        if let Some(port) = loaded.ports.logits {
            self.logits.download(scheduler, port, self.n_rows, if all_sampled { 0 } else { ubatch.outputs.len() });
        }
        match loaded.ports.embeddings {
            Some(port) if options.pools() => self.pool(&scheduler.read(port)?, port.shape[0], ubatch, options.pooling),
            Some(port) => self.embeddings.download(scheduler, port, self.n_rows, ubatch.outputs.len()),
            None => {}
        }
        if let Some(port) = loaded.ports.sums {
            self.keep_sums(&scheduler.read(port)?, port.shape[0], ubatch);
        }
        if let Some(port) = loaded.ports.states {
            let first =
                if options.drafting.kept_states == Some(KeptStates::All) { ubatch.first_index() } else { self.n_rows };
            self.states.download(scheduler, port, first, port.shape[1]);
        }
        for &(layer, port) in &loaded.ports.taps {
            let width = port.shape[0];
            let all = self.tap_rows_mut(layer, port.shape[0]);
            for (entry, row) in ubatch.tokens.iter().zip(scheduler.read::<f32>(port)?.chunks_exact(width)) {
                all[entry.index * width..][..width].copy_from_slice(row);
            }
        }
        if !loaded.sampled.is_empty() {
            self.sampled.resize_with(self.n_rows, SampledRow::default);
            for ports in &loaded.sampled {
                self.sampled.push(ports.read(scheduler)?);
            }
        }
        for &entry in &ubatch.outputs {
            self.rows[ubatch.tokens[entry].index] = Some(self.n_rows);
            self.n_rows += 1;
        }
        Ok(())
    }

    fn pool(&mut self, values: &[f32], width: usize, ubatch: &Ubatch, pooling: Pooling) {
        for (range, values) in ubatch.seq_ranges().zip(values.chunks_exact(width)) {
            for seq_id in ubatch.tokens[range.end - 1].seq_ids.iter() {
                if pooling != Pooling::First || !self.pooled.contains_key(&seq_id) {
                    self.pooled.insert(seq_id, values.to_vec());
                }
            }
        }
    }

    fn keep_sums(&mut self, values: &[f32], width: usize, ubatch: &Ubatch) {
        for (range, values) in ubatch.seq_ranges().zip(values.chunks_exact(width)) {
            let last = &ubatch.tokens[range.end - 1];
            let n_rows = range.len() + self.sums.get(&last.seq_id()).map_or(0, |earlier| earlier.n_rows);
            for seq_id in last.seq_ids.iter() {
                self.sums.insert(seq_id, RowSum { values: values.to_vec(), n_rows });
            }
        }
    }

    pub(super) fn is_empty(&self) -> bool {
        self.n_rows == 0
    }

    /// A NaN in the hidden state spreads over its whole row, so only first values are looked at. They must have
    /// arrived.
    pub(super) fn has_nan(&self) -> bool {
        let first_value = |row: usize| {
            let sampled = self.sampled.get(row).and_then(|sampled| sampled.logits.first().copied());
            // SAFETY: the buffers have `n_rows` rows, to which no transfer is under way.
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

    fn values<'a>(&'a self, buffer: &'a OutputBuffer, index: i32) -> Result<Option<&'a [f32]>> {
        let start = buffer.row(self.row(index)?);
        // SAFETY: the buffer has a row for each output. A context lends its outputs only once they have arrived, and
        // cannot start another batch while they are borrowed.
        Ok(start.map(|start| unsafe { std::slice::from_raw_parts(start, buffer.width) }))
    }

    pub fn logits(&self, row: usize) -> Option<*mut f32> {
        self.logits.row(row)
    }

    pub fn embedding(&self, row: usize) -> Option<*mut f32> {
        self.embeddings.row(row)
    }

    pub fn pooled(&mut self, seq_id: usize) -> Option<&mut [f32]> {
        self.pooled.get_mut(&seq_id).map(Vec::as_mut_slice)
    }

    /// The hidden states that were kept for a draft.
    pub fn states(&self) -> Option<*mut f32> {
        self.states.row(0)
    }

    /// An entry's hidden state. There is one for every entry if `has_all_tokens`, and else one for each output.
    pub(super) fn state(&self, index: i32, has_all_tokens: bool) -> Result<Option<*mut f32>> {
        let entry = || {
            usize::try_from(index).ok().filter(|&it| it < self.rows.len()).context("the last batch has no such entry")
        };
        Ok(self.states.row(if has_all_tokens { entry()? } else { self.row(index)? }))
    }

    /// A row for each entry of the batch.
    pub(super) fn tap_rows_mut(&mut self, layer: usize, width: usize) -> &mut [f32] {
        let all = self.taps.entry(layer).or_default();
        let len = width * self.rows.len();
        all.resize(all.len().max(len), 0.0);
        &mut all[..len]
    }

    pub(super) fn tap(&mut self, layer: usize) -> Option<&mut [f32]> {
        self.taps.get_mut(&layer).map(Vec::as_mut_slice)
    }

    /// What backend sampling made of an entry. `None` if the context has no such samplers.
    pub fn sampled(&mut self, index: i32) -> Result<Option<&mut SampledRow>> {
        if !self.has_samplers && self.sampled.is_empty() {
            return Ok(None);
        }
        let row = self.row(index)?;
        self.sampled.resize_with(self.n_rows, SampledRow::default);
        Ok(self.sampled.get_mut(row))
    }

    pub fn all_token_ids(&mut self) -> &mut [i32] {
        self.all_token_ids.extend(self.all_token_ids.len() as i32..self.n_vocab as i32);
        &mut self.all_token_ids
    }
}

/// The results of a token and the guesses after it.
impl Outputs {
    pub(super) fn reserve_lookahead_rows(&mut self, ports: &Ports) -> Result<()> {
        for (buffer, port) in
            [(&mut self.lookahead_logits, ports.logits), (&mut self.lookahead_embeddings, ports.embeddings)]
        {
            buffer.present = false;
            if let Some(port) = port {
                buffer.reserve(port.shape[0], MAX_TOKENS, self.pinned)?;
            }
        }
        Ok(())
    }

    /// Starts to fetch them.
    pub(super) fn collect_lookahead_rows(&mut self, scheduler: &mut Scheduler, ports: &Ports, n_rows: usize) {
        for (buffer, port) in
            [(&mut self.lookahead_logits, ports.logits), (&mut self.lookahead_embeddings, ports.embeddings)]
        {
            if let Some(port) = port {
                buffer.download(scheduler, port, 0, n_rows);
            }
        }
    }

    /// Like [`has_nan`](Self::has_nan), for the `n_rows` that were collected. They must have arrived.
    pub(super) fn has_nan_in_lookahead_rows(&self, n_rows: usize) -> bool {
        assert!(n_rows <= MAX_TOKENS);
        let mut rows =
            (0..n_rows).filter_map(|row| self.lookahead_logits.row(row).or(self.lookahead_embeddings.row(row)));
        // SAFETY: the buffers have `MAX_TOKENS` rows, to which no transfer is under way.
        rows.any(|row| unsafe { row.read() }.is_nan())
    }

    /// Makes one of them the output of a batch of one token. It must have arrived.
    pub(super) fn present_lookahead_row(&mut self, row: usize) {
        self.logits.copy_row_from(&self.lookahead_logits, row);
        self.embeddings.copy_row_from(&self.lookahead_embeddings, row);
        self.rows[0] = Some(0);
        self.n_rows = 1;
    }
}
