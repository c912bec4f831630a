//! Tensors in device memory, as values.

use std::ops::{Deref, Range};

use ggml_abi::{Layout, ggml_type};

/// A [`Layout`] at a device address. The host never dereferences it: only running a launch does, which is `unsafe`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct View {
    pub layout: Layout,
    pub address: u64,
}

impl Deref for View {
    type Target = Layout;

    fn deref(&self) -> &Layout {
        &self.layout
    }
}

impl View {
    pub fn contiguous(ty: ggml_type, address: u64, ne: [usize; 4]) -> Self {
        Self { layout: Layout::contiguous(ty, ne), address }
    }

    /// From its first byte to its last, gaps included.
    pub fn bytes(self) -> Range<u64> {
        self.address..self.address + self.n_bytes() as u64
    }

    /// The largest power of two, up to 16, that every row starts on.
    pub fn row_alignment(self) -> usize {
        let [_, nb1, nb2, nb3] = self.broadcast_strides();
        1 << (self.address as usize | nb1 | nb2 | nb3 | 16).trailing_zeros()
    }

    /// Whether its rows have no gaps, start on 16 bytes and are a multiple of eight long.
    pub fn has_aligned_rows(self) -> bool {
        self.is_contiguous_rows() && self.row_alignment() == 16 && self.ne[0].is_multiple_of(8)
    }

    pub fn with_layout(self, layout: Layout) -> Self {
        Self { layout, ..self }
    }

    /// For a contiguous view.
    pub fn reshaped(self, ne: [usize; 4]) -> Self {
        self.with_layout(Layout::contiguous(self.ty, ne))
    }

    /// See [`Layout::permuted`].
    pub fn permuted(self, axes: [usize; 4]) -> Self {
        self.with_layout(self.layout.permuted(axes))
    }

    pub fn transposed(self) -> Self {
        self.with_layout(self.layout.transposed())
    }

    pub fn offset_by(self, bytes: usize) -> Self {
        Self { address: self.address + bytes as u64, ..self }
    }

    /// The elements from the indices `start` on, with the same strides.
    pub fn part(self, start: [usize; 4], ne: [usize; 4]) -> Self {
        self.offset_by(self.offset(start)).with_layout(Layout { ne, ..self.layout })
    }
}

pub fn overlap(a: &Range<u64>, b: &Range<u64>) -> bool {
    a.start < b.end && b.start < a.end
}
