//! The KV cache: K and V tensors with a cell for each token.
//!
//! [`cells`] has the cell metadata and `find_slot`, [`spans`] says which cells attention reads, [`k_shift`] rotates the
//! keys of moved tokens, [`guesses`] has cells for lookahead, and [`state`] has the saved format.

mod cells;
mod guesses;
mod k_shift;
mod spans;
mod state;

use std::ops::RangeInclusive;

use anyhow::{Result, ensure};
use cells::{Cell, KvCells};
use ggml_client::{Stored, TensorSpec, Type};
pub use guesses::GuessCell;
pub use k_shift::KShift;
use llama_models::blocks::Rope;
use llama_models::{KvLayer, KvView, Rotation, SeqSet, Ubatch};
pub use spans::PADDING;
use spans::SpanRules;
pub use state::SavedKvCache;

use super::kv_tensor::{CellList, KvTensor, MIN_HADAMARD_SIZE, hadamard};
use super::{MemoryParams, MemoryPart, Positions, Reader, StateScope, Writer};
use crate::model::Body;
use crate::storage::{allocate, distinct};

struct Layer {
    k: KvTensor,
    /// `None` if V is a part of K, as in MLA.
    v: Option<KvTensor>,
    head_dim_k: usize,
    rope: Option<Rope>,
    /// The Hadamard matrices that K and V are rotated by before they are quantized.
    k_rot: Option<Stored>,
    v_rot: Option<Stored>,
}

/// The KV cache of the layers that share one sliding-window size, or of the indexers.
pub struct KvCache {
    pub(super) cells: KvCells,
    /// The slot of the ubatch that was admitted last: each token's cell, counting through all streams.
    pub(super) slot: Vec<usize>,
    pub(super) span_rules: SpanRules,
    pub(super) is_indexer: bool,
    layers: Vec<Layer>,
    v_trans: bool,
    /// The sizes of the Hadamard matrices, or 0.
    k_rot_size: usize,
    v_rot_size: usize,
    is_mrope: bool,
    /// Whether saved states name each cell's token.
    saves_tokens: bool,
    /// Whether a graph reads nothing of a token's cell but its K and V, and gives the same bits wherever that lies.
    can_borrow_cells: bool,
    /// For each stream, how many of its first cells may hold anything but zeros.
    n_written: Vec<usize>,
}

/// Which KV cache has a layer, and its index among that cache's layers.
#[derive(Clone, Copy)]
pub struct KvLocation {
    pub cache: usize,
    layer: usize,
}

/// The KV caches of a model, and where each of its KV layers is.
pub fn for_layers(body: &Body, n_streams: usize, params: &MemoryParams) -> Result<(Vec<KvCache>, Vec<KvLocation>)> {
    let network = body.network(params.is_mtp);
    let needs = &network.traits.memory;
    let mut cells = match needs.swa {
        _ if network.kv_layers.is_empty() => Vec::new(),
        Some(_) if !needs.all_layers_swa => {
            vec![KvCells::new(params.kv_size, n_streams, None), KvCells::new(params.kv_size_swa, n_streams, needs.swa)]
        }
        swa => vec![KvCells::new(params.kv_size, n_streams, swa)],
    };
    if network.kv_layers.iter().any(|layer| layer.is_indexer) {
        cells.insert(1, cells[0].clone());
    }
    let mut layers = vec![Vec::new(); cells.len()];
    let mut locations = Vec::new();
    for layer in &network.kv_layers {
        let cache = if layer.is_swa { cells.len() - 1 } else { usize::from(layer.is_indexer) };
        locations.push(KvLocation { cache, layer: layers[cache].len() });
        layers[cache].push(layer);
    }
    let caches = cells.into_iter().zip(layers).map(|(cells, layers)| KvCache::new(cells, &layers, body, params));
    Ok((caches.collect::<Result<_>>()?, locations))
}

/// The largest Hadamard matrix that fits these heads, or 0. Quantized heads are rotated if all have one size.
fn hadamard_size(
    layers: &[&KvLayer],
    ty: Type,
    head_dim: fn(&KvLayer) -> Option<usize>,
    params: &MemoryParams,
) -> usize {
    let is_required = layers.iter().any(|layer| layer.rotation == Rotation::Always);
    let is_wanted = is_required || params.rotates_quantized && ty.is_quantized();
    match distinct(layers.iter().filter_map(|layer| head_dim(layer)))[..] {
        [head_dim] if is_wanted && head_dim.is_multiple_of(MIN_HADAMARD_SIZE) => 1 << head_dim.trailing_zeros(),
        _ => 0,
    }
}

impl KvCache {
    fn new(cells: KvCells, wanted: &[&KvLayer], body: &Body, params: &MemoryParams) -> Result<Self> {
        let buffer_type = |layer: &KvLayer| params.buffer_type(body, layer.layer);
        let mut specs = Vec::new();
        for layer in wanted {
            let tensors = [("k", params.type_k, Some(layer.head_dim_k)), ("v", params.type_v, layer.head_dim_v)];
            for (name, ty, head_dim) in tensors {
                let Some(head_dim) = head_dim else { continue };
                ensure!(
                    head_dim.is_multiple_of(ty.block_len()),
                    "heads of {head_dim} cannot be cached as {ty}, in blocks of {}",
                    ty.block_len()
                );
                let shape = [head_dim * layer.n_head_kv, cells.size, cells.n_streams()];
                specs.push((buffer_type(layer), TensorSpec::new(format!("cache_{name}_l{}", layer.layer), ty, shape)));
            }
        }
        let mut tensors = allocate(&specs, params.backing())?.into_iter();
        let mut next = |transposed| KvTensor { tensor: tensors.next().expect("one was allocated"), transposed };
        let mut layers = Vec::new();
        for layer in wanted {
            let k = next(false);
            let v = layer.head_dim_v.map(|_| next(params.v_trans));
            layers.push(Layer { k, v, head_dim_k: layer.head_dim_k, rope: layer.rope, k_rot: None, v_rot: None });
        }

        let k_rot_size = hadamard_size(wanted, params.type_k, |layer| Some(layer.head_dim_k), params);
        let v_rot_size = hadamard_size(wanted, params.type_v, |layer| layer.head_dim_v, params).min(MIN_HADAMARD_SIZE);
        // The layers in one buffer type share their matrices.
        for shared in distinct(wanted.iter().map(|layer| buffer_type(layer))) {
            let matrix = |size: usize| (size > 0).then(|| hadamard(size, shared, params.no_alloc)).transpose();
            let k_rot = matrix(k_rot_size)?;
            let v_rot = matrix(v_rot_size)?;
            for (layer, wanted) in layers.iter_mut().zip(wanted) {
                if buffer_type(wanted) == shared && wanted.rotation != Rotation::Never {
                    layer.k_rot.clone_from(&k_rot);
                    layer.v_rot.clone_from(&v_rot);
                }
            }
        }

        let traits = &body.network(params.is_mtp).traits;
        let is_mrope = traits.n_positions() > 1;
        Ok(Self {
            n_written: vec![0; cells.n_streams()],
            cells,
            slot: Vec::new(),
            span_rules: SpanRules {
                can_list_cells: params.can_list_cells,
                separate_seqs: traits.memory.separate_seqs,
                gathers_swa_keys: traits.memory.gathers_swa_keys,
            },
            is_indexer: wanted.iter().any(|layer| layer.is_indexer),
            layers,
            v_trans: params.v_trans,
            k_rot_size,
            v_rot_size,
            is_mrope,
            saves_tokens: is_mrope || traits.memory.reads_past_tokens,
            can_borrow_cells: params.can_list_cells && !traits.memory.reads_past_tokens,
        })
    }

    /// Every layer's K, and then every layer's V.
    fn kv_tensors(&self) -> impl Iterator<Item = &KvTensor> {
        self.layers.iter().map(|layer| &layer.k).chain(self.layers.iter().filter_map(|layer| layer.v.as_ref()))
    }

    pub(super) fn rotations(&self) -> impl Iterator<Item = &Stored> {
        self.layers.iter().flat_map(|layer| layer.k_rot.iter().chain(&layer.v_rot))
    }

    pub(super) fn view(&self, location: KvLocation) -> KvView<'_> {
        let layer = &self.layers[location.layer];
        KvView {
            cache: location.cache,
            keys: &layer.k.tensor,
            values: layer.v.as_ref().map(|v| &v.tensor),
            transposed: self.v_trans,
            key_rotation: layer.k_rot.as_ref(),
            value_rotation: layer.v_rot.as_ref(),
        }
    }

    /// Must follow whatever fills cells.
    fn note_written(&mut self) {
        for (stream, n_written) in self.n_written.iter_mut().enumerate() {
            *n_written = self.cells.stream(stream).len().max(*n_written);
        }
    }
}

impl MemoryPart for KvCache {
    type Saved<'a> = SavedKvCache<'a>;

    fn tensors(&self) -> Vec<&Stored> {
        self.kv_tensors().map(|it| &it.tensor).collect()
    }

    fn is_empty(&self) -> bool {
        (0..self.cells.n_streams()).all(|stream| self.cells.stream(stream).is_empty())
    }

    fn clear(&mut self) {
        self.cells = self.cells.emptied();
    }

    fn seq_pos_range(&self, seq_id: usize) -> Option<RangeInclusive<i32>> {
        self.cells.seq_pos_range(seq_id)
    }

    fn check_intact(&self, seq_id: usize) -> Result<()> {
        ensure!(
            !self.cells.is_damaged(seq_id),
            "sequence {seq_id} lost keys in a K-shift that failed: remove the tokens that were moved, or restore it"
        );
        Ok(())
    }

    fn seq_rm(&mut self, seq_id: usize, positions: &Positions) {
        self.cells.seq_rm(seq_id, positions);
    }

    fn can_seq_cp(&self, src: usize, dst: usize, positions: &Positions) -> bool {
        let len = |seq_id| self.cells.cells_within(seq_id, positions).len();
        self.cells.n_streams() == 1 || len(src) <= len(dst) + self.cells.n_free(dst)
    }

    /// In a unified cache the two come to share the cells. Across streams, `dst` gets copies in place of its own.
    fn seq_cp(&mut self, src: usize, dst: usize, positions: &Positions) -> Result<()> {
        if self.cells.n_streams() == 1 {
            self.cells.share(src, dst, positions);
            return Ok(());
        }
        self.cells.seq_rm(dst, positions);
        let from = self.cells.cells_within(src, positions).to_vec();
        let copy = |&index: &u32| Cell { seq_ids: SeqSet::only(dst), ..self.cells.stream(src)[index as usize] };
        let copies: Vec<Cell> = from.iter().map(copy).collect();
        let to = self.cells.insert_all(dst, &copies);
        self.note_written();
        for tensor in self.kv_tensors() {
            tensor.copy_to(CellList { stream: src, cells: &from }, tensor, CellList { stream: dst, cells: &to })?;
        }
        Ok(())
    }

    fn seq_shift(&mut self, seq_id: usize, positions: &Positions, new_pos: &dyn Fn(i32) -> i32) {
        self.cells.seq_shift(seq_id, positions, new_pos);
    }

    fn has_room(&self, ubatches: &[Ubatch]) -> bool {
        self.cells.has_room(ubatches)
    }

    fn admit(&mut self, ubatch: &Ubatch) {
        self.slot = self.cells.find_slot(ubatch).expect("the room was checked");
        self.note_written();
    }

    fn retract(&mut self, ubatch: &Ubatch) {
        for (token, cell) in ubatch.tokens.iter().zip(std::mem::take(&mut self.slot)).rev() {
            self.cells.retract(token.seq_ids, (cell % self.cells.size) as u32);
        }
    }

    /// A free cell does not say whose it was, so all are zeroed.
    fn zero_unused(&mut self, _: SeqSet) -> Result<()> {
        for stream in 0..self.cells.n_streams() {
            let cells = self.cells.stream(stream);
            let is_free = |&index: &u32| cells.get(index as usize).is_none_or(|cell| cell.seq_ids.is_empty());
            let free: Vec<u32> = (0..self.n_written[stream] as u32).filter(is_free).collect();
            for tensor in self.kv_tensors() {
                tensor.zero(stream, &free)?;
            }
            self.n_written[stream] = cells.len();
        }
        Ok(())
    }

    fn state_write(&self, out: &mut Writer<'_>, scope: StateScope) -> Result<()> {
        state::write(self, out, scope.seq_id)
    }

    fn state_read<'a>(&self, input: &mut Reader<'a>, scope: StateScope) -> Result<SavedKvCache<'a>> {
        state::read(self, input, scope.seq_id)
    }

    fn state_apply(&mut self, saved: SavedKvCache<'_>) -> Result<()> {
        state::apply(self, saved)
    }
}
