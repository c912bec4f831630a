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

    /// How much each of these queries, `[size, heads, queries, slices]`, wants each key, `[size, 1, keys, slices]`.
    /// The heads' rectified products are summed with `weights`. The result has the mask's shape.
    pub fn index_scores(self, keys: Self, weights: Self, mask: Self) -> Self {
        let ([size, heads, queries, slices], n_keys) = (self.shape(), keys.dim(2));
        let fits = [keys.shape(), weights.shape(), mask.shape()]
            == [[size, 1, n_keys, slices], [heads, queries, 1, slices], [n_keys, queries, 1, slices]];
        self.require(fits && mask.ty() == Type::F16 && keys.holds_reals(), "index_scores", &[keys, weights, mask]);
        let [q, weights] = [self, weights].map(|it| it.real_rows("index_scores"));
        node!(self, ggml_lightning_indexer(q.raw, keys.raw, weights.raw, mask.raw))
    }

    /// The largest of each `run` elements of a row.
    pub fn run_maxima(self, run: usize) -> Self {
        self.require(super::divides(run, self.dim(0)) && c_int::try_from(run).is_ok(), "run_maxima", &[]);
        let (x, run) = (self.real_rows("run_maxima").contiguous(), run as c_int);
        node!(self, ggml_pool_2d(x.raw, ggml_abi::ggml_op_pool::MAX, run, 1, run, 1, 0.0, 0.0))
    }

    /// A new tensor of this shape with `value` everywhere.
    pub fn fill(self, value: f32) -> Self {
        let x = self.real_rows("fill").contiguous();
        node!(self, ggml_fill(x.raw, value))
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
