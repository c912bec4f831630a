//! DeepSeek 4's compressed KV: one row for each run of `ratio` tokens, and the compressor state that the next is made
//! from.
//!
//! Rows are addressed by sequence and position, so there is no cell metadata. The compressor state is two ring buffers,
//! of values and of logits. They are longer than a row's sources by `n_rs_seq` tokens, so a rollback undoes nothing.

use std::ops::RangeInclusive;

use anyhow::{Result, bail, ensure};
use ggml_client::{Stored, TensorSpec, Type};
use llama_models::{
    BatchToken, CompressedKvLayer, CompressedKvLayerId, CompressedKvView, Compression, Rotation, SeqSet, Ubatch,
};

use super::kv_tensor::{CellList, KvTensor, MIN_HADAMARD_SIZE, hadamard};
use super::state_io::Payload;
use super::tail::Tail;
use super::{MemoryParams, MemoryPart, PADDING, Positions, Reader, StateScope, Writer, selected_seqs};
use crate::model::Body;
use crate::storage::{allocate, zeroed};

/// The versions of the sections of a saved state.
const ROWS_VERSION: u32 = 2;
const RINGS_VERSION: u32 = 1;

/// Each tensor has a stream for each sequence.
struct Layer {
    /// Among the model's layers.
    index: usize,
    /// An index into `compressions`.
    kind: usize,
    rows: KvTensor,
    rings: [KvTensor; 2],
    rotation: Option<Stored>,
}

pub struct CompressedKv {
    compressions: Vec<Compression>,
    layers: Vec<Layer>,
    /// By sequence.
    tails: Vec<Tail>,
    n_ctx_seq: usize,
    n_rs_seq: usize,
    is_abortable: bool,
    /// For the ubatch that is running.
    backups: Vec<RingBackup>,
}

/// Rows of a ring, as they were before a graph that overwrites them.
struct RingBackup {
    ring: KvTensor,
    seq_id: usize,
    rows: Vec<u32>,
    bytes: Vec<u8>,
}

/// A saved state has each kind's rows, unless it is partial, and then each kind's rings.
#[derive(Clone, Copy, PartialEq)]
enum Section {
    Rows,
    Rings,
}

pub struct SavedCompressedKv<'a>(Vec<SavedRows<'a>>);

/// One sequence's data for one tensor.
struct SavedRows<'a> {
    section: Section,
    tensor: KvTensor,
    seq_id: usize,
    n_rows: usize,
    payload: Payload<'a>,
}

impl Section {
    fn in_scope(scope: StateScope) -> &'static [Self] {
        if scope.is_partial { &[Self::Rings] } else { &[Self::Rows, Self::Rings] }
    }

    fn tensors(self, layer: &Layer) -> &[KvTensor] {
        match self {
            Self::Rows => std::slice::from_ref(&layer.rows),
            Self::Rings => &layer.rings,
        }
    }

    /// The rows of a tensor that a state has. A ring is saved as if it had no room for a rollback.
    fn saved_rows(self, tensor: &KvTensor, n_rows: usize, tail: Tail) -> Vec<u32> {
        if self == Self::Rows {
            return (0..n_rows as u32).collect();
        }
        let pos = tail.pos.map_or(-1, i64::from);
        let n_rows = n_rows as i64;
        let ring_len = tensor.n_cells() as i64;
        (0..n_rows).map(|row| (pos - (pos - row).rem_euclid(n_rows)).rem_euclid(ring_len) as u32).collect()
    }
}

/// What stands before a tensor's data in a saved state, after its type.
fn size_fields(tensor: &KvTensor, n_rows: usize) -> [u64; 3] {
    [tensor.width(), n_rows, tensor.cell_bytes()].map(|size| size as u64)
}

fn rings_header(compression: Compression) -> [u32; 4] {
    [RINGS_VERSION, compression.ratio as u32, compression.n_sources as u32, compression.state_width as u32]
}

fn max_rows(n_ctx_seq: usize, compression: Compression) -> usize {
    n_ctx_seq.div_ceil(compression.ratio).next_multiple_of(PADDING)
}

impl CompressedKv {
    /// `None` if the model has none.
    pub(super) fn new(body: &Body, params: &MemoryParams) -> Result<Option<Self>> {
        let MemoryParams { kv_size: n_ctx_seq, n_seq_max, n_rs_seq, type_k, .. } = *params;
        let network = body.network(params.is_mtp);
        let compressions = &network.traits.memory.compressions;
        if compressions.is_empty() {
            return Ok(None);
        }
        let mut specs = Vec::new();
        for &CompressedKvLayer { layer, kind, width, .. } in &network.compressed_kv_layers {
            ensure!(width.is_multiple_of(type_k.block_len()), "rows of {width} cannot be cached as {type_k}");
            let compression = compressions[kind];
            let rows = (type_k, [width, max_rows(n_ctx_seq, compression), n_seq_max]);
            let ring = (Type::F32, [compression.state_width, compression.n_sources + n_rs_seq, n_seq_max]);
            // Tools take `_state_` to mean that a tensor is not read before it is written.
            for (name, (ty, shape)) in [("rows", rows), ("state_values", ring), ("state_logits", ring)] {
                let spec = TensorSpec::new(format!("cache_summary{kind}_{name}_l{layer}"), ty, shape);
                specs.push((params.buffer_type(body, layer), spec));
            }
        }
        let tensors = allocate(&specs, params.backing())?;
        let mut layers = Vec::new();
        for (layer, tensors) in network.compressed_kv_layers.iter().zip(tensors.as_chunks::<3>().0) {
            let is_rotated = match layer.rotation {
                Rotation::Never => false,
                Rotation::IfQuantized => params.rotates_quantized && type_k.is_quantized(),
                Rotation::Always => true,
            };
            let size = 1 << layer.width.trailing_zeros();
            let rotation = if is_rotated && size >= MIN_HADAMARD_SIZE {
                Some(hadamard(size, params.buffer_type(body, layer.layer), params.no_alloc)?)
            } else {
                None
            };
            let [rows, values, logits] = tensors.clone().map(KvTensor::new);
            layers.push(Layer { index: layer.layer, kind: layer.kind, rows, rings: [values, logits], rotation });
        }
        Ok(Some(Self {
            compressions: compressions.clone(),
            layers,
            tails: vec![Tail::default(); n_seq_max],
            n_ctx_seq,
            n_rs_seq,
            is_abortable: false,
            backups: Vec::new(),
        }))
    }

    pub(super) fn view(&self, id: CompressedKvLayerId) -> CompressedKvView<'_> {
        let Layer { rows, rings, rotation, .. } = &self.layers[id.0];
        let compressor_states = rings.each_ref().map(|ring| &ring.tensor);
        CompressedKvView { rows: &rows.tensor, compressor_states, rotation: rotation.as_ref() }
    }

    /// What a saved state with compressed KV starts with, before its KV caches.
    pub(super) fn state_header(scope: StateScope) -> [u32; 3] {
        [u32::from_le_bytes(*b"DSV4"), 1, scope.is_partial.into()]
    }

    /// Must come before [`state_apply`](MemoryPart::state_apply), for each sequence that is restored.
    pub(super) fn set_last_pos(&mut self, seq_id: usize, pos: Option<i32>) {
        self.tails[seq_id] = Tail::at(pos);
    }

    /// The finished rows of a sequence.
    fn n_rows(&self, kind: usize, seq_id: usize) -> usize {
        self.tails[seq_id].pos.map_or(0, |pos| (pos as usize + 1).min(self.n_ctx_seq) / self.compressions[kind].ratio)
    }

    fn layers_of_kind(&self, kind: usize) -> Vec<&Layer> {
        self.layers.iter().filter(|layer| layer.kind == kind).collect()
    }

    /// The tokens of each sequence that overwrites rows of a ring which it also reads. A single token overwrites only a
    /// row that is no longer needed.
    fn seqs_that_overwrite_rings<'a>(&self, ubatch: &'a Ubatch) -> Vec<&'a [BatchToken]> {
        let seqs = ubatch.seq_ranges().map(|range| &ubatch.tokens[range]);
        seqs.filter(|tokens| tokens.len() > 1 && self.tails[tokens[0].seq_id()].pos.is_some()).collect()
    }
}

impl MemoryPart for CompressedKv {
    type Saved<'a> = SavedCompressedKv<'a>;

    fn tensors(&self) -> Vec<&Stored> {
        let tensors = self.layers.iter().flat_map(|layer| [&layer.rows].into_iter().chain(&layer.rings));
        tensors.map(|it| &it.tensor).collect()
    }

    fn is_empty(&self) -> bool {
        self.tails.iter().all(|tail| tail.pos.is_none())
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

    /// Tokens cannot be taken out of a row, so only the end of a sequence can go.
    fn can_seq_rm(&self, seq_id: usize, positions: &Positions) -> bool {
        let tail = self.tails[seq_id];
        let leaves_later_tokens = !positions.is_empty() && tail.pos.is_some_and(|pos| positions.end <= pos.into());
        !leaves_later_tokens && tail.can_remove(positions)
    }

    fn seq_rm(&mut self, seq_id: usize, positions: &Positions) {
        self.tails[seq_id].remove(positions);
    }

    fn requires_whole_copies(&self) -> bool {
        true
    }

    fn seq_cp(&mut self, src: usize, dst: usize, _: &Positions) -> Result<()> {
        let copy = |tensor: &KvTensor, n_rows: usize| {
            let cells = &(0..n_rows as u32).collect::<Vec<_>>();
            tensor.copy_to(CellList { stream: src, cells }, tensor, CellList { stream: dst, cells })
        };
        for layer in &self.layers {
            copy(&layer.rows, self.n_rows(layer.kind, src))?;
            for ring in &layer.rings {
                copy(ring, ring.n_cells())?;
            }
        }
        self.tails[dst] = self.tails[src].copied();
        Ok(())
    }

    fn check_seq_shift(&self) -> Result<()> {
        bail!("tokens cannot be moved once they are in compressed KV")
    }

    fn seq_shift(&mut self, _: usize, _: &Positions, _: &dyn Fn(i32) -> i32) {
        unreachable!("check_seq_shift refuses it")
    }

    fn has_room(&self, ubatches: &[Ubatch]) -> bool {
        ubatches.iter().flat_map(|ubatch| &ubatch.tokens).all(|token| (token.positions[0] as usize) < self.n_ctx_seq)
    }

    fn set_abortable(&mut self, is_abortable: bool) {
        self.is_abortable = is_abortable;
    }

    fn needs_backup(&self, ubatch: &Ubatch) -> bool {
        self.is_abortable && !self.seqs_that_overwrite_rings(ubatch).is_empty()
    }

    fn back_up(&mut self, ubatch: &Ubatch) -> Result<()> {
        let mut backups = Vec::new();
        for tokens in self.seqs_that_overwrite_rings(ubatch) {
            let seq_id = tokens[0].seq_id();
            let first = tokens[0].positions[0] as usize;
            for ring in self.layers.iter().flat_map(|layer| &layer.rings) {
                let positions = first..first + tokens.len().min(ring.n_cells());
                let rows: Vec<u32> = positions.map(|pos| (pos % ring.n_cells()) as u32).collect();
                let mut bytes = zeroed(rows.len() * ring.cell_bytes())?;
                ring.read(seq_id, &rows, &mut bytes)?;
                backups.push(RingBackup { ring: ring.clone(), seq_id, rows, bytes });
            }
        }
        self.backups = backups;
        Ok(())
    }

    /// No token is in several sequences, since the KV cache is not unified.
    fn commit(&mut self, ubatch: &Ubatch) -> Result<()> {
        self.backups.clear();
        for range in ubatch.seq_ranges() {
            let last = &ubatch.tokens[range.end - 1];
            let max_rollback = range.len().min(self.n_rs_seq);
            self.tails[last.seq_id()] = Tail { max_rollback, ..Tail::at(Some(last.positions[0])) };
        }
        Ok(())
    }

    fn recover(&mut self, ubatch: &Ubatch) {
        for RingBackup { ring, seq_id, rows, bytes } in self.backups.drain(..) {
            ring.write(seq_id, &rows, &bytes);
        }
        if !self.is_abortable {
            for tokens in self.seqs_that_overwrite_rings(ubatch) {
                self.mark_lost(tokens[0].seq_id());
            }
        }
    }

    fn zero_unused(&mut self, suspects: SeqSet) -> Result<()> {
        for seq_id in suspects.iter() {
            for layer in &self.layers {
                let unused: Vec<u32> = (self.n_rows(layer.kind, seq_id) as u32..layer.rows.n_cells() as u32).collect();
                layer.rows.zero(seq_id, &unused)?;
            }
        }
        Ok(())
    }

    fn state_write(&self, out: &mut Writer<'_>, scope: StateScope) -> Result<()> {
        let seq_ids = selected_seqs(scope.seq_id, self.tails.len());
        for &section in Section::in_scope(scope) {
            for (kind, &compression) in self.compressions.iter().enumerate() {
                let n_rows = match section {
                    Section::Rows => seq_ids.clone().map(|seq_id| self.n_rows(kind, seq_id)).max().unwrap_or(0),
                    Section::Rings => compression.n_sources,
                };
                match section {
                    Section::Rows => out.put(&[ROWS_VERSION, n_rows as u32])?,
                    Section::Rings => out.put(&rings_header(compression))?,
                }
                let layers = self.layers_of_kind(kind);
                out.put(&[seq_ids.len() as u32, layers.len() as u32])?;
                for layer in layers {
                    out.put(&[layer.index as u32])?;
                    for tensor in section.tensors(layer) {
                        out.put(&[tensor.tensor.ty() as i32])?;
                        out.put(&size_fields(tensor, n_rows))?;
                        if n_rows == 0 {
                            continue;
                        }
                        for seq_id in seq_ids.clone() {
                            out.put_cells(tensor, seq_id, &section.saved_rows(tensor, n_rows, self.tails[seq_id]))?;
                        }
                    }
                }
            }
        }
        Ok(())
    }

    fn state_read<'a>(&self, input: &mut Reader<'a>, scope: StateScope) -> Result<SavedCompressedKv<'a>> {
        let seq_ids = selected_seqs(scope.seq_id, self.tails.len());
        let mut saved = Vec::new();
        for &section in Section::in_scope(scope) {
            for (kind, &compression) in self.compressions.iter().enumerate() {
                let n_rows = read_section_header(input, section, compression, self.n_ctx_seq)?;
                let layers = self.layers_of_kind(kind);
                input.expect(seq_ids.len() as u32, "the number of sequences")?;
                input.expect(layers.len() as u32, "the number of layers with compressed KV")?;
                for layer in layers {
                    input.expect(layer.index as u32, "a layer with compressed KV")?;
                    for tensor in section.tensors(layer) {
                        input.expect(tensor.tensor.ty() as i32, "the cache's type")?;
                        input.expect_all(size_fields(tensor, n_rows), "a size of the compressed KV")?;
                        if n_rows == 0 {
                            continue;
                        }
                        for seq_id in seq_ids.clone() {
                            let payload = input.cells(tensor, n_rows)?;
                            saved.push(SavedRows { section, tensor: tensor.clone(), seq_id, n_rows, payload });
                        }
                    }
                }
            }
        }
        Ok(SavedCompressedKv(saved))
    }

    fn state_apply(&mut self, saved: SavedCompressedKv<'_>) -> Result<()> {
        for SavedRows { section, tensor, seq_id, n_rows, payload } in saved.0 {
            payload.write(&tensor, seq_id, &section.saved_rows(&tensor, n_rows, self.tails[seq_id]))?;
        }
        Ok(())
    }
}

/// Returns the rows that the section has for each tensor and sequence.
fn read_section_header(
    input: &mut Reader<'_>,
    section: Section,
    compression: Compression,
    n_ctx_seq: usize,
) -> Result<usize> {
    if section == Section::Rings {
        input.expect_all(rings_header(compression), "a size of the compressed KV")?;
        return Ok(compression.n_sources);
    }
    let [version, n_rows] = input.get::<[u32; 2]>()?;
    ensure!((1..=ROWS_VERSION).contains(&version), "the state's compressed KV has the version {version}");
    let fits = n_rows as usize <= max_rows(n_ctx_seq, compression);
    ensure!(fits, "there is no room for the state's {n_rows} rows of compressed KV");
    Ok(n_rows as usize)
}
