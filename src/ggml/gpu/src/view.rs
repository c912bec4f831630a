//! Tensors in device memory, as values.

use std::ops::Range;

use ggml_abi::ggml_type;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct View {
    pub ty: ggml_type,
    pub address: u64,
    pub ne: [usize; 4],
    pub nb: [usize; 4],
}

impl View {
    pub fn contiguous(ty: ggml_type, address: u64, ne: [usize; 4]) -> Self {
        Self { ty, address, ne, nb: ty.strides(ne) }
    }

    pub fn len(self) -> usize {
        self.ne.iter().product()
    }

    pub fn rows(self) -> usize {
        self.ne[1..].iter().product()
    }

    /// The shape in blocks.
    pub fn blocks(self) -> [usize; 4] {
        [self.ne[0] / self.ty.block_len(), self.ne[1], self.ne[2], self.ne[3]]
    }

    /// From its first byte to its last, gaps included.
    pub fn bytes(self) -> Range<u64> {
        let last: usize = self.blocks().iter().zip(self.nb).map(|(len, stride)| len.saturating_sub(1) * stride).sum();
        self.address..self.address + if self.len() == 0 { 0 } else { (last + self.ty.block_bytes()) as u64 }
    }

    /// The strides that are ever stepped by. The others are 0.
    pub fn steps(self) -> [usize; 4] {
        std::array::from_fn(|dim| if self.blocks()[dim] > 1 { self.nb[dim] } else { 0 })
    }

    pub fn has_packed_rows(self) -> bool {
        [0, self.ty.block_bytes()].contains(&self.steps()[0]) && (self.nb[0] != 0 || self.blocks()[0] <= 1)
    }

    pub fn is_contiguous(self) -> bool {
        self.steps() == self.reshaped(self.ne).steps()
    }

    /// The largest power of two, up to 16, that every row starts on.
    pub fn row_alignment(self) -> usize {
        1 << self.steps()[1..].iter().fold(self.address as usize | 16, |bits, stride| bits | stride).trailing_zeros()
    }

    /// For a contiguous view.
    pub fn reshaped(self, ne: [usize; 4]) -> Self {
        Self::contiguous(self.ty, self.address, ne)
    }

    /// Dimension `n` of the result is dimension `order[n]` of this view.
    pub fn permuted(self, order: [usize; 4]) -> Self {
        Self { ne: order.map(|dim| self.ne[dim]), nb: order.map(|dim| self.nb[dim]), ..self }
    }

    pub fn moved(self, bytes: usize) -> Self {
        Self { address: self.address + bytes as u64, ..self }
    }

    pub fn part(self, mut start: [usize; 4], ne: [usize; 4]) -> Self {
        start[0] /= self.ty.block_len();
        Self { ne, ..self.moved(start.iter().zip(self.nb).map(|(index, stride)| index * stride).sum()) }
    }
}

pub fn overlap(a: &Range<u64>, b: &Range<u64>) -> bool {
    a.start < b.end && b.start < a.end
}
