//! Sums, norms and rankings.

use ggml_abi::ggml_type::*;
use ggml_abi::*;

use super::{Target, with_row_len};
use crate::Context;

impl Context {
    pub fn sum(self, a: Tensor) -> Tensor {
        node!(self.tensor(a.ty(), [1; 4]), SUM(a))
    }

    pub fn sum_rows(self, a: Tensor) -> Tensor {
        node!(self.tensor(a.ty(), with_row_len(a.ne(), 1)), SUM_ROWS(a))
    }

    pub fn mean(self, a: Tensor) -> Tensor {
        node!(self.tensor(F32, with_row_len(a.ne(), 1)), MEAN(a))
    }

    pub fn cumulative_sum(self, a: Tensor) -> Tensor {
        check!(a => a.ty() == F32);
        node!(self.tensor_like(a), CUMSUM(a))
    }

    pub fn count_equal(self, a: Tensor, b: Tensor) -> Tensor {
        check!(a, b => a.same_shape(b));
        node!(self.tensor(I64, [1; 4]), COUNT_EQUAL(a, b))
    }

    /// `NORM`, `RMS_NORM` or `L2_NORM`.
    pub fn normalize(self, op: ggml_op, a: Tensor, eps: f32, target: Target) -> Tensor {
        node!(self.target(a, target), (op)(a)[eps])
    }

    pub fn group_norm(self, a: Tensor, n_groups: i32, eps: f32, target: Target) -> Tensor {
        node!(self.target(a, target), GROUP_NORM(a)[n_groups, eps])
    }

    pub fn argmax(self, a: Tensor) -> Tensor {
        check!(a => a.is_matrix(), i32::try_from(a.ne()[0]).is_ok());
        node!(self.tensor(I32, [a.ne()[1], 1, 1, 1]), ARGMAX(a))
    }

    pub fn argsort(self, a: Tensor, order: ggml_sort_order) -> Tensor {
        check!(a => i32::try_from(a.ne()[0]).is_ok());
        node!(self.tensor(I32, a.ne()), ARGSORT(a)[order as i32])
    }

    /// The indices of each row's `k` largest elements, largest first.
    pub fn sorted_top_k(self, a: Tensor, k: usize) -> Tensor {
        check!(a, k => k <= a.ne()[0]);
        let order = self.argsort(a, ggml_sort_order::DESC);
        let [_, nb1, nb2, nb3] = order.nb();
        self.view(order, with_row_len(a.ne(), k), [nb1, nb2, nb3], 0)
    }

    /// The same indices in any order.
    pub fn top_k(self, a: Tensor, k: usize) -> Tensor {
        check!(a, k => k <= a.ne()[0]);
        node!(self.tensor(I32, with_row_len(a.ne(), k)), TOP_K(a))
    }
}
