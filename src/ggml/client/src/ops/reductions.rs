//! Sums, norms and sorting.

use ggml_abi::{Tensor as Raw, ggml_op_pool, ggml_sort_order};
use ggml_ops::{Argmax, Argsort, Cumsum, Norm, Op, Pool2d, PoolParams, SumRows, TopK};

use super::divides;
use crate::Tensor;

impl Tensor<'_> {
    /// Each row's sum, as a row of one element.
    pub fn sum_rows(self) -> Self {
        self.node(Op::SumRows(SumRows { a: self.f32_rows("sum_rows").raw }))
    }

    /// Each element plus those before it in its row.
    pub fn cumsum(self) -> Self {
        self.node(Op::Cumsum(Cumsum { a: self.f32_contiguous("cumsum").raw }))
    }

    fn normalize(self, op: fn(Norm<Raw>) -> Op<Raw>, eps: f32) -> Self {
        if eps < 0.0 || eps.is_nan() {
            self.graph.fail(format!("a norm's epsilon cannot be {eps}"));
        }
        self.node(op(Norm { a: self.f32_rows("a norm").raw, eps }))
    }

    /// Gives each row a mean of 0 and a variance of 1.
    pub fn norm(self, eps: f32) -> Self {
        self.normalize(Op::Norm, eps)
    }

    /// Gives each row a mean square of 1.
    pub fn rms_norm(self, eps: f32) -> Self {
        self.normalize(Op::RmsNorm, eps)
    }

    /// Divides each row by its length, or by `eps` if that is more.
    pub fn l2_norm(self, eps: f32) -> Self {
        self.normalize(Op::L2Norm, eps)
    }

    /// The index of the largest element in each row of a matrix.
    pub fn argmax(self) -> Self {
        self.node(Op::Argmax(Argmax { a: self.f32_contiguous("argmax").raw }))
    }

    /// The indices of each row's `k` largest elements, in any order.
    pub fn top_k(self, k: usize) -> Self {
        self.node(Op::TopK(TopK::new(self.f32_contiguous("top_k").raw, k)))
    }

    /// The same indices, largest first. Backends fuse this form with the rest of an expert router.
    pub fn argsort_top_k(self, k: usize) -> Self {
        let shape = self.graph.validate(&Op::TopK(TopK::new(self.raw, k))).ne;
        let a = self.f32_contiguous("argsort").raw;
        let order = self.node(Op::Argsort(Argsort { a, order: ggml_sort_order::DESC }));
        let [_, strides @ ..] = order.strides();
        order.view(shape, strides, 0)
    }

    /// The largest of each `size` elements of a row.
    pub fn max_pool(self, size: usize) -> Self {
        let Some(size) = i32::try_from(size).ok().filter(|_| divides(size, self.dim(0))) else {
            self.graph.fail(format!("the rows of {self:?} are no whole windows of {size}"));
        };
        let pool = PoolParams { kind: ggml_op_pool::MAX, size: [size, 1], stride: [size, 1], padding: [0; 2] };
        let input = self.f32_contiguous("pool_2d").raw;
        self.node(Op::Pool2d(Pool2d { input, pool, ne: pool.output_shape(input.layout(), [0.0; 2]) }))
    }
}
