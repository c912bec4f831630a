//! The K-shift: rotating the cached keys of moved tokens to their new positions, by RoPE.

use ggml_client::{Port, Scheduler, Tensor, Type};
use llama_models::GraphBuilder;
use llama_models::blocks::Rope;

use super::cells::CellShift;
use super::{KvCache, Layer};

/// The most cells that one graph rotates, which bounds its memory.
const CELLS_PER_GRAPH: usize = 4096;

/// The work of one K-shift graph.
pub struct KShift {
    cells: Vec<CellShift>,
    /// Whether the cache has no further cells to shift.
    is_last: bool,
}

pub struct KShiftInputs {
    cells: Port,
    deltas: Port,
}

impl KShift {
    pub fn fill_inputs(&self, scheduler: &mut Scheduler, inputs: &KShiftInputs) {
        let cells: Vec<i32> = self.cells.iter().map(|it| it.cell as i32).collect();
        let deltas: Vec<i32> = self.cells.iter().map(|it| it.delta).collect();
        scheduler.fill(inputs.cells, |input| input.copy_from_slice(&cells));
        scheduler.fill(inputs.deltas, |input| input.copy_from_slice(&deltas));
    }
}

impl Layer {
    /// `None` if the keys do not depend on their positions.
    fn active_rope(&self) -> Option<Rope> {
        self.rope.filter(|rope| rope.n_rot > 0)
    }
}

impl KvCache {
    pub(in crate::memory) fn pending_k_shifts(&mut self) -> Vec<KShift> {
        let cells = self.cells.pending_shifts();
        if cells.is_empty() || self.layers.iter().all(|layer| layer.active_rope().is_none()) {
            self.cells.reset_shifts(&cells, true);
            return Vec::new();
        }
        let n_graphs = cells.len().div_ceil(CELLS_PER_GRAPH);
        let chunks = cells.chunks(CELLS_PER_GRAPH).enumerate();
        chunks.map(|(index, chunk)| KShift { cells: chunk.to_vec(), is_last: index + 1 == n_graphs }).collect()
    }

    /// Only the moved cells are read, rotated and written back, so the others are not quantized again.
    pub fn build_k_shift(&self, builder: &GraphBuilder<'_>, shift: &KShift) -> KShiftInputs {
        let graph = builder.graph;
        let cells = graph.input(Type::I32, [shift.cells.len()]);
        let deltas = graph.input(Type::I32, [shift.cells.len()]);
        for layer in &self.layers {
            let Some(rope) = layer.active_rope() else { continue };
            let [width, kv_size, n_streams, _] = layer.k.tensor.shape();
            let all_keys = graph.import(&layer.k.tensor).reshape([width, kv_size * n_streams]);
            // A Hadamard rotation is its own inverse, so it is undone before RoPE and redone after.
            let k_rot = layer.k_rot.as_ref().map(|matrix| graph.import(matrix));
            let hadamard = |keys| k_rot.map_or(keys, |matrix| Tensor::hadamard(keys, matrix));
            let keys = hadamard(all_keys.get_rows(cells).unflatten(0, layer.head_dim_k));
            let shifted = rope.shift(builder, keys, deltas);
            all_keys.set_rows(hadamard(shifted).flatten_rows(), cells).emit();
        }
        KShiftInputs { cells: cells.port(), deltas: deltas.port() }
    }

    pub fn commit_k_shift(&mut self, shift: &KShift) {
        self.cells.reset_shifts(&shift.cells, shift.is_last);
    }

    /// The shift's graph may have run in part.
    pub fn fail_k_shift(&mut self, shift: &KShift) {
        self.cells.mark_damaged(&shift.cells);
    }
}
