//! What follows from a tensor's type, shape and strides.

use crate::Tensor;

impl Tensor {
    #[inline]
    pub fn n_elements(self) -> usize {
        self.ne().iter().product()
    }

    #[inline]
    pub fn n_rows(self) -> usize {
        self.ne()[1..].iter().product()
    }

    /// Bytes from the first element to the end of the last, gaps included.
    #[inline]
    pub fn n_bytes(self) -> usize {
        if self.is_empty() {
            return 0;
        }
        let (ty, ne, nb) = (self.ty(), self.ne(), self.nb());
        let row = match ty.block_len() {
            1 => ty.block_bytes() + (ne[0] - 1) * nb[0],
            block_len => ne[0] * nb[0] / block_len,
        };
        row + (ne[1] - 1) * nb[1] + (ne[2] - 1) * nb[2] + (ne[3] - 1) * nb[3]
    }

    /// Bytes in one row without gaps.
    #[inline]
    pub fn row_bytes(self) -> usize {
        self.ty().row_bytes(self.ne()[0])
    }

    /// Dimensions up to the last that is longer than 1. A scalar has one.
    #[inline]
    pub fn n_dims(self) -> usize {
        self.ne().iter().rposition(|&len| len > 1).map_or(1, |last| last + 1)
    }

    #[inline]
    pub fn is_empty(self) -> bool {
        self.ne().contains(&0)
    }

    #[inline]
    pub fn is_scalar(self) -> bool {
        self.ne() == [1; 4]
    }

    #[inline]
    pub fn is_vector(self) -> bool {
        matches!(self.ne(), [_, 1, 1, 1])
    }

    #[inline]
    pub fn is_matrix(self) -> bool {
        matches!(self.ne(), [_, _, 1, 1])
    }

    #[inline]
    pub fn is_3d(self) -> bool {
        self.ne()[3] == 1
    }

    #[inline]
    pub fn is_transposed(self) -> bool {
        self.nb()[0] > self.nb()[1]
    }

    #[inline]
    pub fn is_permuted(self) -> bool {
        !self.nb().is_sorted()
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
        self.ne()[0] == self.ty().block_len() || self.nb()[0] == self.ty().block_bytes()
    }

    /// Whether the elements leave no gaps, in whatever order.
    #[inline]
    pub fn is_contiguously_allocated(self) -> bool {
        self.n_bytes() == self.ty().row_bytes(self.n_elements())
    }

    /// Whether an image of shape `[width, height, channels]` is stored with its channels innermost.
    #[inline]
    pub fn is_contiguous_channels(self) -> bool {
        let [x, y, channel, _] = self.nb();
        channel == self.ty().block_bytes() && channel < x && x < y
    }

    #[inline]
    fn is_packed(self, last_free_dim: usize, n_dims: usize) -> bool {
        let (ne, nb) = (self.ne(), self.nb());
        let mut extent = self.row_bytes();
        self.is_contiguous_rows()
            && (1..n_dims).all(|dim| {
                let stride = if dim <= last_free_dim { nb[dim] } else { extent };
                extent = stride * ne[dim];
                ne[dim] == 1 || nb[dim] == stride
            })
    }

    #[inline]
    pub fn same_shape(self, other: Tensor) -> bool {
        self.ne() == other.ne()
    }

    /// Whether type, shape and strides all agree.
    #[inline]
    pub fn same_layout(self, other: Tensor) -> bool {
        self.ty() == other.ty() && self.ne() == other.ne() && self.nb() == other.nb()
    }

    /// Whether whole copies of this tensor tile `other`.
    #[inline]
    pub fn can_repeat(self, other: Tensor) -> bool {
        if self.is_empty() {
            return other.is_empty();
        }
        self.ne().into_iter().zip(other.ne()).all(|(tile, len)| len.is_multiple_of(tile))
    }
}
