//! A tensor's [`Layout`], and its most used methods on the tensor itself.

use crate::{Layout, Tensor};

macro_rules! from_layout {
    ($($method:ident($($argument:ident)?) -> $result:ty;)+) => {$(
        #[doc = concat!("[`Layout::", stringify!($method), "`].")]
        #[inline]
        pub fn $method(self $(, $argument: usize)?) -> $result {
            self.layout().$method($($argument)?)
        }
    )+};
}

impl Tensor {
    #[inline]
    pub fn layout(self) -> Layout {
        Layout { ty: self.ty(), ne: self.ne(), nb: self.nb() }
    }

    from_layout! {
        n_elements() -> usize;
        n_rows() -> usize;
        n_bytes() -> usize;
        row_bytes() -> usize;
        n_dims() -> usize;
        is_empty() -> bool;
        is_scalar() -> bool;
        is_vector() -> bool;
        is_matrix() -> bool;
        is_3d() -> bool;
        is_transposed() -> bool;
        is_permuted() -> bool;
        is_contiguous() -> bool;
        is_contiguous_from(dim) -> bool;
        is_contiguous_to(n_dims) -> bool;
        is_contiguous_rows() -> bool;
        is_contiguously_allocated() -> bool;
        is_contiguous_channels() -> bool;
    }

    #[inline]
    pub fn same_shape(self, other: Tensor) -> bool {
        self.ne() == other.ne()
    }

    #[inline]
    pub fn same_layout(self, other: Tensor) -> bool {
        self.layout() == other.layout()
    }

    /// [`Layout::can_repeat`].
    #[inline]
    pub fn can_repeat(self, other: Tensor) -> bool {
        self.layout().can_repeat(other.layout())
    }
}
