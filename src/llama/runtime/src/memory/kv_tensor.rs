//! One layer's K or V tensor, as bytes that can be copied cell by cell. Recurrent states and compressed KV use it too.

use anyhow::Result;
use ggml_client::{Backing, BufferType, Region, Storage, Stored, TensorSpec, Type};

use crate::storage::{fill_hadamard, zeroed};

/// The size of the Hadamard matrix for V, and the smallest for K.
pub const MIN_HADAMARD_SIZE: usize = 64;

/// The matrix that rotates heads before they are quantized.
pub fn hadamard(size: usize, buffer_type: BufferType, no_alloc: bool) -> Result<Stored> {
    let spec = TensorSpec::new(format!("cache_rotation_{size}"), Type::F32, [size, size]);
    let backing = if no_alloc { Backing::NoAlloc(buffer_type) } else { Backing::Unfilled(buffer_type) };
    let matrix = Storage::single(spec, backing)?;
    matrix.storage().mark_as_weights();
    if !no_alloc {
        fill_hadamard(&matrix)?;
    }
    Ok(matrix)
}

/// A tensor `[width, n_cells, n_streams]`. Cells that are read from it or written to it are packed as a stream is.
#[derive(Clone)]
pub struct KvTensor {
    pub tensor: Stored,
    /// In each stream, the cells are the innermost dimension.
    pub transposed: bool,
}

/// Some cells of one stream.
#[derive(Clone, Copy)]
pub struct CellList<'a> {
    pub stream: usize,
    pub cells: &'a [u32],
}

/// Cells that are consecutive at both ends of a copy.
#[derive(Debug, PartialEq)]
struct Run {
    from: usize,
    to: usize,
    len: usize,
}

/// Cuts two lists of equal length wherever either skips.
fn runs<'a>(sources: &'a [u32], target: impl Fn(usize) -> u32 + 'a) -> impl Iterator<Item = Run> + 'a {
    let mut at = 0;
    std::iter::from_fn(move || {
        let from = *sources.get(at)? as usize;
        let to = target(at) as usize;
        let continues =
            |&step: &usize| sources[at + step] as usize == from + step && target(at + step) as usize == to + step;
        let len = (0..sources.len() - at).take_while(continues).count();
        at += len;
        Some(Run { from, to, len })
    })
}

impl KvTensor {
    /// One that is not transposed.
    pub fn new(tensor: Stored) -> Self {
        Self { tensor, transposed: false }
    }

    pub fn width(&self) -> usize {
        self.tensor.shape()[0]
    }

    /// In one stream.
    pub fn n_cells(&self) -> usize {
        self.tensor.shape()[1]
    }

    pub fn cell_bytes(&self) -> usize {
        self.tensor.ty().row_bytes(self.width())
    }

    /// The bytes of a cell that lie together: all of them, or if transposed, one element's.
    pub fn contiguous_bytes(&self) -> usize {
        if self.transposed { self.tensor.ty().block_bytes() } else { self.cell_bytes() }
    }

    fn region(&self, stream: usize, first: usize, len: usize) -> Region<'_> {
        let unit = self.contiguous_bytes();
        Region {
            tensor: &self.tensor,
            offset: stream * self.n_cells() * self.cell_bytes() + first * unit,
            size: len * unit,
            count: self.cell_bytes() / unit,
            stride: self.n_cells() * unit,
        }
    }

    pub fn read(&self, stream: usize, cells: &[u32], packed: &mut [u8]) -> Result<()> {
        let unit = self.contiguous_bytes();
        for Run { from: cell, to: index, len } in runs(cells, |index| index as u32) {
            self.region(stream, cell, len).read(&mut packed[index * unit..], cells.len() * unit)?;
        }
        Ok(())
    }

    pub fn write(&self, stream: usize, cells: &[u32], packed: &[u8]) {
        let unit = self.contiguous_bytes();
        for Run { from: cell, to: index, len } in runs(cells, |index| index as u32) {
            self.region(stream, cell, len).write(&packed[index * unit..], cells.len() * unit);
        }
    }

    pub fn zero(&self, stream: usize, cells: &[u32]) -> Result<()> {
        const CELLS_PER_WRITE: usize = 1024;
        let zeros = zeroed(cells.len().min(CELLS_PER_WRITE) * self.cell_bytes())?;
        for chunk in cells.chunks(CELLS_PER_WRITE) {
            self.write(stream, chunk, &zeros);
        }
        Ok(())
    }

    pub fn copy_to(&self, from: CellList<'_>, target: &Self, to: CellList<'_>) -> Result<()> {
        for run in runs(from.cells, |index| to.cells[index]) {
            self.region(from.stream, run.from, run.len).copy_to(&target.region(to.stream, run.to, run.len))?;
        }
        Ok(())
    }

    /// A packed copy of some cells, on the same device.
    pub fn snapshot(&self, from: CellList<'_>) -> Result<Self> {
        let spec = TensorSpec::new("snapshot", self.tensor.ty(), [self.width(), from.cells.len()]);
        let tensor = Storage::single(spec, Backing::Unfilled(self.tensor.storage().buffer_type()))?;
        let snapshot = Self { tensor, transposed: self.transposed };
        let all: Vec<u32> = (0..from.cells.len() as u32).collect();
        self.copy_to(from, &snapshot, CellList { stream: 0, cells: &all })?;
        Ok(snapshot)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_run_ends_where_either_list_skips() {
        let targets = [0, 1, 2, 3, 9, 10];
        let found: Vec<Run> = runs(&[4, 5, 7, 8, 9, 10], |index| targets[index]).collect();
        assert_eq!(found, [(4, 0), (7, 2), (9, 9)].map(|(from, to)| Run { from, to, len: 2 }));
    }
}
