//! What follows from a tensor's type, shape and strides.

use crate::ggml_type;

/// How a tensor's elements lie in memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Layout {
    pub ty: ggml_type,
    /// Elements along each dimension, the fastest-varying first.
    pub ne: [usize; 4],
    /// Bytes between neighbours along each dimension, or along the first between blocks.
    pub nb: [usize; 4],
}

impl Layout {
    #[inline]
    pub const fn contiguous(ty: ggml_type, ne: [usize; 4]) -> Self {
        Self { ty, ne, nb: ty.strides(ne) }
    }

    /// Dimension `i` becomes dimension `axes[i]`.
    #[inline]
    pub fn permuted(self, axes: [usize; 4]) -> Self {
        let mut permuted = self;
        for (from, to) in axes.into_iter().enumerate() {
            permuted.ne[to] = self.ne[from];
            permuted.nb[to] = self.nb[from];
        }
        permuted
    }

    #[inline]
    pub fn transposed(self) -> Self {
        self.permuted([1, 0, 2, 3])
    }

    #[inline]
    pub fn n_elements(self) -> usize {
        self.ne.iter().product()
    }

    #[inline]
    pub fn n_rows(self) -> usize {
        self.ne[1..].iter().product()
    }

    /// Bytes from the first element to the end of the last, gaps included.
    #[inline]
    pub fn n_bytes(self) -> usize {
        if self.is_empty() {
            return 0;
        }
        let Self { ty, ne, nb } = self;
        let row = match ty.block_len() {
            1 => ty.block_bytes() + (ne[0] - 1) * nb[0],
            block_len => ne[0] * nb[0] / block_len,
        };
        row + (ne[1] - 1) * nb[1] + (ne[2] - 1) * nb[2] + (ne[3] - 1) * nb[3]
    }

    /// Bytes in one row without gaps.
    #[inline]
    pub fn row_bytes(self) -> usize {
        self.ty.row_bytes(self.ne[0])
    }

    /// The indices along dimensions 1 to 3 of row number `row`, counted in order.
    #[inline]
    pub fn row_index(self, row: usize) -> [usize; 3] {
        let [_, ne1, ne2, _] = self.ne;
        [row % ne1, row / ne1 % ne2, row / (ne1 * ne2)]
    }

    /// Bytes from the first element to the row with these indices.
    #[inline]
    pub fn row_offset(self, [i1, i2, i3]: [usize; 3]) -> usize {
        i1 * self.nb[1] + i2 * self.nb[2] + i3 * self.nb[3]
    }

    /// Bytes from the first element to the block that holds the element with these indices.
    #[inline]
    pub fn offset(self, [i0, i1, i2, i3]: [usize; 4]) -> usize {
        i0 / self.ty.block_len() * self.nb[0] + self.row_offset([i1, i2, i3])
    }

    /// `nb`, with 0 for each dimension that has only one element or block. Any index then broadcasts along it.
    #[inline]
    pub fn broadcast_strides(self) -> [usize; 4] {
        let mut n_blocks = self.ne;
        n_blocks[0] /= self.ty.block_len();
        std::array::from_fn(|dim| if n_blocks[dim] > 1 { self.nb[dim] } else { 0 })
    }

    /// Dimensions up to the last that is longer than 1. A scalar has one.
    #[inline]
    pub fn n_dims(self) -> usize {
        self.ne.iter().rposition(|&len| len > 1).map_or(1, |last| last + 1)
    }

    #[inline]
    pub fn is_empty(self) -> bool {
        self.ne.contains(&0)
    }

    #[inline]
    pub fn is_scalar(self) -> bool {
        self.ne == [1; 4]
    }

    #[inline]
    pub fn is_vector(self) -> bool {
        matches!(self.ne, [_, 1, 1, 1])
    }

    #[inline]
    pub fn is_matrix(self) -> bool {
        matches!(self.ne, [_, _, 1, 1])
    }

    #[inline]
    pub fn is_3d(self) -> bool {
        self.ne[3] == 1
    }

    #[inline]
    pub fn is_transposed(self) -> bool {
        self.nb[0] > self.nb[1]
    }

    #[inline]
    pub fn is_permuted(self) -> bool {
        !self.nb.is_sorted()
    }

    /// Whether the elements lie in order with no gaps.
    #[inline]
    pub fn is_contiguous(self) -> bool {
        self.is_packed(0, 4)
    }

    /// Like [`is_contiguous`](Self::is_contiguous), but dimensions 1 to `dim` may have any stride.
    #[inline]
    pub fn is_contiguous_from(self, dim: usize) -> bool {
        self.is_packed(dim, 4)
    }

    /// Whether the first `n_dims` dimensions lie in order with no gaps.
    #[inline]
    pub fn is_contiguous_to(self, n_dims: usize) -> bool {
        self.is_packed(0, n_dims)
    }

    /// Whether each row lies in order with no gaps.
    #[inline]
    pub fn is_contiguous_rows(self) -> bool {
        self.ne[0] == self.ty.block_len() || self.nb[0] == self.ty.block_bytes()
    }

    /// Whether the elements leave no gaps, in whatever order.
    #[inline]
    pub fn is_contiguously_allocated(self) -> bool {
        self.n_bytes() == self.ty.row_bytes(self.n_elements())
    }

    /// Whether an image of shape `[width, height, channels]` is stored with its channels innermost.
    #[inline]
    pub fn is_contiguous_channels(self) -> bool {
        let [x, y, channel, _] = self.nb;
        channel == self.ty.block_bytes() && channel < x && x < y
    }

    #[inline]
    fn is_packed(self, last_free_dim: usize, n_dims: usize) -> bool {
        let Self { ne, nb, .. } = self;
        let mut extent = self.row_bytes();
        self.is_contiguous_rows()
            && (1..n_dims).all(|dim| {
                let stride = if dim <= last_free_dim { nb[dim] } else { extent };
                extent = stride * ne[dim];
                ne[dim] == 1 || nb[dim] == stride
            })
    }

    /// Whether whole copies of this shape tile that of `other`.
    #[inline]
    pub fn can_repeat(self, other: Self) -> bool {
        if self.is_empty() {
            return other.is_empty();
        }
        self.ne.into_iter().zip(other.ne).all(|(tile, len)| len.is_multiple_of(tile))
    }

    /// Whether contiguous rows with this layout, from byte `offset` on, end within `size` bytes. Any numbers may be given.
    #[inline]
    pub fn fits_in(self, size: usize, offset: usize) -> bool {
        let spans = (1..4).map(|dim| self.ne[dim].saturating_sub(1).saturating_mul(self.nb[dim]));
        self.is_empty() || spans.fold(self.row_bytes().saturating_add(offset), usize::saturating_add) <= size
    }

    /// Whether the rows are whole blocks, each where its type may lie, if the first element is at `address`.
    pub fn is_aligned(self, address: usize) -> bool {
        let Self { ty, ne, nb } = self;
        ne[0].is_multiple_of(ty.block_len())
            && (0..4).all(|dim| ne[dim] == 1 || nb[dim].is_multiple_of(ty.block_bytes()))
            && if ty.is_quantized() { nb[0] == ty.block_bytes() } else { address.is_multiple_of(ty.block_bytes()) }
    }
}
