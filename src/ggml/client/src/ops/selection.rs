//! Operators for choosing among the elements of a row.

use std::ffi::c_int;

use crate::tensor::padded;
use crate::{Graph, Tensor, Type, sys};

impl Tensor<'_> {
    /// The index of the largest element in each row of a matrix.
    pub fn argmax(self) -> Self {
        let is_matrix = self.shape()[2..] == [1, 1];
        self.require(is_matrix && c_int::try_from(self.dim(0)).is_ok_and(|len| len > 0), "argmax", &[]);
        let x = self.real_rows("argmax").contiguous();
        node!(self, ggml_argmax(x.raw))
    }

    /// The indices of each row's `k` largest elements, in no particular order.
    pub fn top_k(self, k: usize) -> Self {
        self.require(k <= self.dim(0) && c_int::try_from(self.dim(0)).is_ok(), "top_k with this k", &[]);
        let x = self.real_rows("top_k").contiguous();
        node!(self, ggml_top_k(x.raw, k as c_int))
    }

    /// Each element plus those before it in its row.
    pub fn running_sum(self) -> Self {
        let x = self.real_rows("running_sum").contiguous();
        node!(self, ggml_cumsum(x.raw))
    }
}

impl Graph {
    /// A new F32 tensor with `value` everywhere.
    pub fn filled<const N: usize>(&self, shape: [usize; N], value: f32) -> Tensor<'_> {
        let shape = padded(shape);
        self.check_size(Type::F32, shape);
        let ne = shape.map(|len| len as i64);
        // SAFETY: the context has room, and `ne` has four entries.
        let blank = self.node(|context| unsafe { sys::ggml_new_tensor(context, Type::F32, 4, ne.as_ptr()) });
        node!(blank, ggml_fill(blank.raw, value))
    }
}
