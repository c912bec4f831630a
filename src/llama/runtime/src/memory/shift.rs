//! Turning the keys of tokens that were moved.

use ggml_client::{Port, Type};
use llama_models::GraphBuilder;

use super::Memory;

/// The most cells that one graph turns, which bounds its memory.
const CELLS_PER_GRAPH: usize = 4096;

/// Some cells of one cache, and by how many positions each has moved.
pub(crate) struct Shift {
    cache: usize,
    cells: Vec<(usize, i32)>,
    /// Whether the cache has no others.
    last: bool,
}

impl Shift {
    /// The values for the two ports of [`Memory::build_shift`].
    pub fn inputs(&self) -> [Vec<i32>; 2] {
        self.cells.iter().map(|&(cell, steps)| (cell as i32, steps)).unzip().into()
    }
}

impl Memory {
    pub(crate) fn pending_shifts(&mut self) -> Vec<Shift> {
        let mut pending = Vec::new();
        for (index, cache) in self.caches.iter_mut().enumerate() {
            let cells = cache.cells.shifts();
            if cells.is_empty() || cache.layers.iter().all(|layer| layer.rope.is_none_or(|rope| rope.dims == 0)) {
                cache.cells.settle(&cells, true);
                continue;
            }
            let (parts, count) = (cells.chunks(CELLS_PER_GRAPH), cells.len().div_ceil(CELLS_PER_GRAPH));
            pending.extend(parts.enumerate().map(|(at, part)| Shift {
                cache: index,
                cells: part.to_vec(),
                last: at + 1 == count,
            }));
        }
        pending
    }

    /// Only the moved cells are read, turned and written back, so the others are not quantized again.
    pub(crate) fn build_shift(&self, pass: &GraphBuilder<'_>, shift: &Shift) -> [Port; 2] {
        let [cells, steps] = [(); 2].map(|()| pass.graph.input(Type::I32, [shift.cells.len()]));
        for layer in &self.caches[shift.cache].layers {
            let Some(rope) = layer.rope.filter(|rope| rope.dims > 0) else { continue };
            let [width, n_cells, n_streams, _] = layer.keys.tensor.shape();
            let all = pass.graph.import(&layer.keys.tensor).reshape([width, n_cells * n_streams]);
            let rotation = layer.rotations[0].as_ref().map(|matrix| pass.graph.import(matrix));
            let rotate = |keys| rotation.map_or(keys, |matrix| ggml_client::Tensor::hadamard(keys, matrix));
            let turned = rope.shift(pass, rotate(all.get_rows(cells).unflatten(0, layer.key_size)), steps);
            all.set_rows(rotate(turned).flatten_rows(), cells).emit();
        }
        [cells.port(), steps.port()]
    }

    /// The shift's graph may have run in part.
    pub(crate) fn fail_shift(&mut self, shift: &Shift) {
        self.caches[shift.cache].cells.damage(&shift.cells);
    }

    pub(crate) fn settle(&mut self, shift: &Shift) {
        self.caches[shift.cache].cells.settle(&shift.cells, shift.last);
    }
}
