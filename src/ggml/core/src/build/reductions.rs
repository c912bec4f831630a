//! Sums, norms and sorting.

use ggml_abi::{Tensor, ggml_sort_order};
use ggml_ops::{Argmax, Argsort, CountEqual, Cumsum, GroupNorm, Mean, Norm, Op, Sum, SumRows, TopK};

use super::Target;
use crate::Context;

impl Context {
    pub fn sum(self, a: Tensor) -> Tensor {
        self.node(Op::Sum(Sum { a }))
    }

    pub fn sum_rows(self, a: Tensor) -> Tensor {
        self.node(Op::SumRows(SumRows { a }))
    }

    pub fn mean(self, a: Tensor) -> Tensor {
        self.node(Op::Mean(Mean { a }))
    }

    pub fn cumsum(self, a: Tensor) -> Tensor {
        self.node(Op::Cumsum(Cumsum { a }))
    }

    pub fn count_equal(self, a: Tensor, b: Tensor) -> Tensor {
        self.node(Op::CountEqual(CountEqual { a, b }))
    }

    pub fn norm(self, a: Tensor, eps: f32, target: Target) -> Tensor {
        self.node_at(target, a, Op::Norm(Norm { a, eps }))
    }

    pub fn rms_norm(self, a: Tensor, eps: f32, target: Target) -> Tensor {
        self.node_at(target, a, Op::RmsNorm(Norm { a, eps }))
    }

    pub fn l2_norm(self, a: Tensor, eps: f32, target: Target) -> Tensor {
        self.node_at(target, a, Op::L2Norm(Norm { a, eps }))
    }

    pub fn group_norm(self, a: Tensor, n_groups: usize, eps: f32, target: Target) -> Tensor {
        self.node_at(target, a, Op::GroupNorm(GroupNorm { a, n_groups, eps }))
    }

    pub fn argmax(self, a: Tensor) -> Tensor {
        self.node(Op::Argmax(Argmax { a }))
    }

    pub fn argsort(self, a: Tensor, order: ggml_sort_order) -> Tensor {
        self.node(Op::Argsort(Argsort { a, order }))
    }

    pub fn top_k(self, a: Tensor, k: usize) -> Tensor {
        self.node(Op::TopK(TopK::new(a, k)))
    }
}
