//! The recurrent state of Mamba, RWKV, gated delta net and short convolution layers.
//!
//! In every tensor, each sequence has a buffer of `n_rs_seq + 1` rows: its state, and then the states after the tokens
//! before, to roll back to. One more row is never written, and empty sequences start from it.
//!
//! A graph updates a state in place, layer by layer, so one that stops halfway has destroyed it. Where graphs may be
//! aborted, the state is therefore double-buffered. A graph reads one buffer and writes the other, and they change
//! roles once it has finished.

use std::ops::{Range, RangeInclusive};

use anyhow::{Context, Result, ensure};
use ggml_client::{Backing, Stored, TensorSpec, Type};
use llama_models::{StateSlot, Ubatch};

use super::kv_tensor::{CellList, KvTensor};
use super::state_io::Payload;
use super::tail::Tail;
use super::{MemoryParams, MemoryPart, Positions, Reader, StateScope, Writer, selected_seqs};
use crate::model::Body;
use crate::storage::{allocate, synchronize};

pub struct RecurrentState {
    /// For each layer its tensors, by [`StatePart`](llama_models::StatePart): llama.cpp's R and S, and an extra one.
    layers: Vec<[Option<KvTensor>; 3]>,
    /// By sequence.
    tails: Vec<Tail>,
    n_rs_seq: usize,
    has_second_buffers: bool,
    /// For each sequence, whether its state is in its second buffer.
    in_second_buffer: Vec<bool>,
    /// Whether graphs write to the buffer that they do not read.
    alternates: bool,
    /// Whether a caller has been given the tensors.
    is_exposed: bool,
    /// Whether there was no memory for the second buffers.
    failed_to_grow: bool,
    /// The layers of the whole model, which saved states name.
    n_layer: usize,
}

pub struct SavedRecurrentState<'a> {
    seq_ids: Range<usize>,
    /// By sequence.
    last_pos: Vec<Option<i32>>,
    /// The row that each saved state goes to.
    rows: Vec<u32>,
    /// For the states that several sequences share.
    copies: Vec<SeqCopy>,
    /// One for each tensor, unless there are no rows.
    payloads: Vec<Payload<'a>>,
}

struct SeqCopy {
    src: usize,
    dst: usize,
}

/// An entry in the tensor data of a saved state. A layer that lacks R or S still has one for it.
struct StateEntry<'a> {
    tensor: Option<&'a KvTensor>,
    /// Whether the entry starts with its type.
    has_type: bool,
}

fn n_rows(n_seq_max: usize, n_rs_seq: usize, has_second_buffers: bool) -> usize {
    n_seq_max * (n_rs_seq + 1) * (1 + usize::from(has_second_buffers)) + 1
}

/// Some rows of a tensor, which has only one stream.
fn rows(rows: &[u32]) -> CellList<'_> {
    CellList { stream: 0, cells: rows }
}

impl RecurrentState {
    /// `None` if the model has no recurrent layers.
    pub(super) fn new(body: &Body, n_layer: usize, params: &MemoryParams) -> Result<Option<Self>> {
        let MemoryParams { n_seq_max, n_rs_seq, is_abortable, .. } = *params;
        let wanted = &body.network(params.is_mtp).recurrent_layers;
        let Some(last) = wanted.last() else { return Ok(None) };
        let n_rows = n_rows(n_seq_max, n_rs_seq, is_abortable);
        let mut specs = Vec::new();
        for layer in wanted {
            for (name, width) in ["r", "s", "p"].into_iter().zip(layer.widths).filter(|&(_, width)| width > 0) {
                let spec = TensorSpec::new(format!("cache_{name}_l{}", layer.layer), Type::F32, [width, n_rows]);
                specs.push((params.buffer_type(body, layer.layer), spec));
            }
        }
        let mut tensors = allocate(&specs, params.backing())?.into_iter().map(KvTensor::new);
        let mut next = |width: usize| if width > 0 { tensors.next() } else { None };
        Ok(Some(Self {
            layers: wanted.iter().map(|layer| layer.widths.map(&mut next)).collect(),
            tails: vec![Tail::default(); n_seq_max],
            n_rs_seq,
            has_second_buffers: is_abortable,
            in_second_buffer: vec![false; n_seq_max],
            alternates: false,
            is_exposed: false,
            failed_to_grow: false,
            // A model that repeats layers has more than its file counts.
            n_layer: n_layer.max(last.layer + 1),
        }))
    }

    pub(super) fn view(&self, slot: StateSlot) -> Option<&Stored> {
        self.layers[slot.index][slot.part as usize].as_ref().map(|it| &it.tensor)
    }

    /// Tensors that a caller has been given cannot be replaced.
    pub(super) fn can_add_second_buffers(&self) -> bool {
        !self.has_second_buffers && !self.is_exposed && !self.failed_to_grow
    }

    /// Replaces the tensors with double-buffered ones, if there is memory for them. The devices must be idle.
    pub fn add_second_buffers(&mut self) {
        if let Err(error) = self.try_add_second_buffers() {
            log::warn!("llama: an aborted batch will lose its recurrent states: {error:#}");
            self.failed_to_grow = true;
        }
    }

    /// On failure nothing changes.
    fn try_add_second_buffers(&mut self) -> Result<()> {
        let n_rows = n_rows(self.tails.len(), self.n_rs_seq, true);
        let old: Vec<&KvTensor> = self.layers.iter().flatten().flatten().collect();
        let mut specs = Vec::new();
        for old in &old {
            let spec = TensorSpec::new(old.tensor.name().to_string(), Type::F32, [old.width(), n_rows]);
            specs.push((old.tensor.storage().buffer_type(), spec));
        }
        let new: Vec<KvTensor> = allocate(&specs, Backing::Zeroed)?.into_iter().map(KvTensor::new).collect();
        let mut used = Vec::new();
        for seq_id in (0..self.tails.len()).filter(|&seq_id| self.tails[seq_id].pos.is_some()) {
            let first = self.first_row(seq_id) as u32;
            used.extend(first..=first + self.n_rs_seq as u32);
        }
        for (from, to) in old.into_iter().zip(&new) {
            from.copy_to(rows(&used), to, rows(&used))?;
        }
        synchronize(new.iter().map(|it| &it.tensor))?;
        for (tensor, larger) in self.layers.iter_mut().flatten().flatten().zip(new) {
            *tensor = larger;
        }
        self.has_second_buffers = true;
        Ok(())
    }

    /// In the order in which they are saved: every layer's R and extra tensor, and then every layer's S.
    fn state_entries(&self) -> impl Iterator<Item = StateEntry<'_>> {
        let convolutions = self.layers.iter().flat_map(|[r, _, extra]| {
            let extra = extra.as_ref().map(|tensor| StateEntry { tensor: Some(tensor), has_type: false });
            [StateEntry { tensor: r.as_ref(), has_type: true }].into_iter().chain(extra)
        });
        convolutions.chain(self.layers.iter().map(|[_, s, _]| StateEntry { tensor: s.as_ref(), has_type: true }))
    }

    fn kv_tensors(&self) -> impl Iterator<Item = &KvTensor> {
        self.state_entries().filter_map(|entry| entry.tensor)
    }

    /// The row that is never written. It lies between the first buffers and the second.
    fn zero_row(&self) -> usize {
        self.tails.len() * (self.n_rs_seq + 1)
    }

    fn buffer_start(&self, seq_id: usize, is_second: bool) -> usize {
        seq_id * (self.n_rs_seq + 1) + if is_second { self.zero_row() + 1 } else { 0 }
    }

    /// The first row of the buffer that has the sequence's state.
    fn first_row(&self, seq_id: usize) -> usize {
        self.buffer_start(seq_id, self.in_second_buffer[seq_id])
    }

    /// The row that a graph starts from.
    pub(super) fn read_row(&self, seq_id: usize) -> usize {
        let tail = self.tails[seq_id];
        if tail.pos.is_some() { self.first_row(seq_id) + tail.n_rolled_back } else { self.zero_row() }
    }

    /// The first row of the buffer that a graph writes.
    pub(super) fn write_row(&self, seq_id: usize) -> usize {
        self.buffer_start(seq_id, self.in_second_buffer[seq_id] != self.alternates)
    }

    /// If it fails, `dst` is lost.
    fn copy(&mut self, src: usize, dst: usize) -> Result<()> {
        let tail = self.tails[src].copied();
        self.tails[dst] = Tail { is_overwritten: true, ..tail };
        if tail.pos.is_some() {
            let from = [self.read_row(src) as u32];
            let to = [self.first_row(dst) as u32];
            for tensor in self.kv_tensors() {
                tensor.copy_to(rows(&from), tensor, rows(&to))?;
            }
        }
        self.tails[dst] = tail;
        Ok(())
    }
}

impl MemoryPart for RecurrentState {
    type Saved<'a> = SavedRecurrentState<'a>;

    fn tensors(&self) -> Vec<&Stored> {
        self.kv_tensors().map(|it| &it.tensor).collect()
    }

    fn is_empty(&self) -> bool {
        self.tails.iter().all(|tail| tail.pos.is_none())
    }

    fn mark_exposed(&mut self) {
        self.is_exposed = true;
    }

    fn clear(&mut self) {
        self.tails.fill(Tail::default());
    }

    fn seq_pos_range(&self, seq_id: usize) -> Option<RangeInclusive<i32>> {
        self.tails[seq_id].pos_range()
    }

    fn check_intact(&self, seq_id: usize) -> Result<()> {
        self.tails[seq_id].check_intact(seq_id)
    }

    fn mark_lost(&mut self, seq_id: usize) {
        self.tails[seq_id].is_overwritten = true;
    }

    fn can_seq_rm(&self, seq_id: usize, positions: &Positions) -> bool {
        self.tails[seq_id].can_remove(positions)
    }

    fn seq_rm(&mut self, seq_id: usize, positions: &Positions) {
        self.tails[seq_id].remove(positions);
    }

    fn seq_cp(&mut self, src: usize, dst: usize, _: &Positions) -> Result<()> {
        self.copy(src, dst)
    }

    fn seq_shift(&mut self, seq_id: usize, positions: &Positions, new_pos: &dyn Fn(i32) -> i32) {
        self.tails[seq_id].shift(positions, new_pos);
    }

    fn set_abortable(&mut self, is_abortable: bool) {
        self.alternates = is_abortable && self.has_second_buffers;
    }

    /// A caller may have written to the row that empty sequences start from, so it is zeroed again.
    fn admit(&mut self, ubatch: &Ubatch) {
        if self.is_exposed && ubatch.tokens.iter().any(|token| self.tails[token.seq_id()].pos.is_none()) {
            for tensor in self.kv_tensors() {
                tensor.write(0, &[self.zero_row() as u32], &vec![0; tensor.cell_bytes()]);
            }
        }
    }

    /// Sequences that shared the tokens get a copy of the first one's state.
    fn commit(&mut self, ubatch: &Ubatch) -> Result<()> {
        let mut result = Ok(());
        for range in ubatch.seq_ranges() {
            let last = &ubatch.tokens[range.end - 1];
            let seq_id = last.seq_id();
            // A graph keeps the state after each token only if all of them fit in the buffer.
            let max_rollback = if range.len() <= self.n_rs_seq + 1 { range.len() - 1 } else { 0 };
            self.tails[seq_id] = Tail { max_rollback, ..Tail::at(Some(last.positions[0])) };
            self.in_second_buffer[seq_id] ^= self.alternates;
            for other in last.seq_ids.iter().skip(1) {
                result = result.and(self.copy(seq_id, other));
            }
        }
        result
    }

    fn recover(&mut self, ubatch: &Ubatch) {
        if !self.alternates {
            for range in ubatch.seq_ranges() {
                self.mark_lost(ubatch.tokens[range.start].seq_id());
            }
        }
    }

    /// Writes the number of states, each one's position and sequences, and then the tensors' rows.
    fn state_write(&self, out: &mut Writer<'_>, scope: StateScope) -> Result<()> {
        let seq_ids = selected_seqs(scope.seq_id, self.tails.len());
        let saved: Vec<(usize, i32)> = seq_ids.filter_map(|seq_id| Some((seq_id, self.tails[seq_id].pos?))).collect();
        out.put(&[saved.len() as u32])?;
        for &(seq_id, pos) in &saved {
            if scope.seq_id.is_some() {
                out.put(&[pos, 0])?;
            } else {
                out.put(&[pos, 1, seq_id as i32])?;
            }
        }
        let rows: Vec<u32> = saved.iter().map(|&(seq_id, _)| self.read_row(seq_id) as u32).collect();
        out.put(&[0, self.n_layer as u32])?;
        for StateEntry { tensor, has_type } in self.state_entries() {
            if has_type {
                out.put(&[Type::F32 as i32])?;
            }
            out.put(&[tensor.map_or(0, KvTensor::cell_bytes) as u64])?;
            if let Some(tensor) = tensor
                && !rows.is_empty()
            {
                out.put_cells(tensor, 0, &rows)?;
            }
        }
        Ok(())
    }

    fn state_read<'a>(&self, input: &mut Reader<'a>, scope: StateScope) -> Result<SavedRecurrentState<'a>> {
        let mut saved = SavedRecurrentState {
            seq_ids: selected_seqs(scope.seq_id, self.tails.len()),
            last_pos: vec![None; self.tails.len()],
            rows: Vec::new(),
            copies: Vec::new(),
            payloads: Vec::new(),
        };
        let n_states = input.get::<u32>()? as usize;
        for _ in 0..n_states {
            let [pos, n_seq_id] = input.get::<[i32; 2]>()?;
            ensure!(
                pos >= 0 && scope.seq_id.is_some() == (n_seq_id == 0),
                "the state has a sequence that ends at {pos}"
            );
            let mut seq_ids = Vec::from_iter(scope.seq_id);
            for _ in 0..n_seq_id {
                seq_ids.push(input.get::<u32>()? as usize);
            }
            for &seq_id in &seq_ids {
                let is_free = saved.last_pos.get(seq_id) == Some(&None);
                ensure!(is_free, "the state's sequence {seq_id} has no place in this context");
                saved.last_pos[seq_id] = Some(pos);
            }
            let (&src, others) = seq_ids.split_first().context("the state has a part that is in no sequence")?;
            saved.rows.push(self.first_row(src) as u32);
            saved.copies.extend(others.iter().map(|&dst| SeqCopy { src, dst }));
        }
        input.expect(0_u32, "the transposition of recurrent states")?;
        input.expect(self.n_layer as u32, "the number of layers")?;
        for StateEntry { tensor, has_type } in self.state_entries() {
            if has_type {
                input.expect(Type::F32 as i32, "the type of recurrent states")?;
            }
            input.expect(tensor.map_or(0, KvTensor::cell_bytes) as u64, "the size of a recurrent state")?;
            if let Some(tensor) = tensor
                && n_states > 0
            {
                saved.payloads.push(input.cells(tensor, n_states)?);
            }
        }
        Ok(saved)
    }

    fn state_apply(&mut self, saved: SavedRecurrentState<'_>) -> Result<()> {
        for (tensor, payload) in self.kv_tensors().zip(saved.payloads) {
            payload.write(tensor, 0, &saved.rows)?;
        }
        for seq_id in saved.seq_ids {
            self.tails[seq_id] = Tail::at(saved.last_pos[seq_id]);
        }
        for SeqCopy { src, dst } in saved.copies {
            self.copy(src, dst)?;
        }
        Ok(())
    }
}
