//! The keys or the values of one layer, as bytes that can be copied cell by cell.

use anyhow::Result;
use ggml_client::{Backing, Region, Storage, Stored, TensorSpec};

use crate::storage::zeroed;

/// A tensor `[width, cells, streams]`. Outside it, some of its cells are packed the way that it holds a stream.
#[derive(Clone)]
pub struct Plane {
    pub tensor: Stored,
    /// In each stream, the cells are the innermost dimension.
    pub transposed: bool,
}

/// Cuts two lists of equal length wherever either skips: the first of each, and the length.
fn runs<'a>(from: &'a [u32], to: impl Fn(usize) -> u32 + 'a) -> impl Iterator<Item = (usize, usize, usize)> + 'a {
    let mut at = 0;
    std::iter::from_fn(move || {
        let (source, target) = (*from.get(at)? as usize, to(at) as usize);
        let goes_on =
            |&step: &usize| from[at + step] as usize == source + step && to(at + step) as usize == target + step;
        let len = (0..from.len() - at).take_while(goes_on).count();
        at += len;
        Some((source, target, len))
    })
}

impl Plane {
    pub fn width(&self) -> usize {
        self.tensor.shape()[0]
    }

    pub fn cell_bytes(&self) -> usize {
        self.tensor.ty().row_bytes(self.width())
    }

    /// The bytes of a cell that lie together.
    pub fn unit(&self) -> usize {
        if self.transposed { self.tensor.ty().block_bytes() } else { self.cell_bytes() }
    }

    fn region(&self, stream: usize, first: usize, len: usize) -> Region<'_> {
        let (n_cells, unit) = (self.tensor.shape()[1], self.unit());
        let offset = stream * n_cells * self.cell_bytes() + first * unit;
        Region {
            tensor: &self.tensor,
            offset,
            size: len * unit,
            count: self.cell_bytes() / unit,
            stride: n_cells * unit,
        }
    }

    pub fn read(&self, stream: usize, cells: &[u32], packed: &mut [u8]) -> Result<()> {
        for (first, at, len) in runs(cells, |at| at as u32) {
            self.region(stream, first, len).read(&mut packed[at * self.unit()..], cells.len() * self.unit())?;
        }
        Ok(())
    }

    pub fn write(&self, stream: usize, cells: &[u32], packed: &[u8]) {
        for (first, at, len) in runs(cells, |at| at as u32) {
            self.region(stream, first, len).write(&packed[at * self.unit()..], cells.len() * self.unit());
        }
    }

    pub fn zero(&self, stream: usize, cells: &[u32]) -> Result<()> {
        const CELLS_PER_WRITE: usize = 1024;
        let zeros = zeroed(cells.len().min(CELLS_PER_WRITE) * self.cell_bytes())?;
        for part in cells.chunks(CELLS_PER_WRITE) {
            self.write(stream, part, &zeros);
        }
        Ok(())
    }

    /// Each side is a stream and some of its cells.
    pub fn copy_to(&self, from: (usize, &[u32]), target: &Self, to: (usize, &[u32])) -> Result<()> {
        for (source, destination, len) in runs(from.1, |at| to.1[at]) {
            self.region(from.0, source, len).copy_to(&target.region(to.0, destination, len))?;
        }
        Ok(())
    }

    /// A packed copy of some cells, on the same device.
    pub fn snapshot(&self, stream: usize, cells: &[u32]) -> Result<Self> {
        let spec = TensorSpec::new("snapshot", self.tensor.ty(), [self.width(), cells.len()]);
        let tensor = Storage::single(spec, Backing::Unfilled(self.tensor.storage().buffer_type()))?;
        let snapshot = Self { tensor, transposed: self.transposed };
        self.copy_to((stream, cells), &snapshot, (0, &(0..cells.len() as u32).collect::<Vec<_>>()))?;
        Ok(snapshot)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_run_ends_where_either_list_skips() {
        let to = [0, 1, 2, 3, 9, 10];
        assert_eq!(runs(&[4, 5, 7, 8, 9, 10], |at| to[at]).collect::<Vec<_>>(), [(4, 0, 2), (7, 2, 2), (9, 9, 2)]);
    }
}
