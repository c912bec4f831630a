//! Nodes that are another tensor's memory, in another shape or order.

use ggml_abi::ggml_type::I32;
use ggml_abi::{Layout, Tensor, ggml_sort_order};
use ggml_backend::require;
use ggml_ops::{Op, Permute, Reshape, Sleep, TopK, Transpose, View, ViewOffset};

use super::{Target, infer, named};
use crate::Context;

impl Context {
    /// Another tensor with the same layout and memory, and no operator.
    pub fn view_tensor(self, a: Tensor) -> Tensor {
        named(self.alias(a, a.ne(), a.nb(), 0), a, " (view)")
    }

    fn view_node(self, a: Tensor, offset: usize, op: Op<Tensor>, suffix: &str) -> Tensor {
        let Layout { ne, nb, .. } = infer(&op);
        let result = self.alias(a, ne, nb, offset);
        op.encode(result);
        named(result, a, suffix)
    }

    /// `strides` are those of dimensions 1 to 3.
    pub fn view(self, a: Tensor, ne: [usize; 4], strides: [usize; 3], offset: usize) -> Tensor {
        self.view_node(a, offset, Op::View(View::of_rows(a, ne, strides, offset)), " (view)")
    }

    /// `len` elements that follow each other in memory, whatever the layout of `a`.
    pub fn view_1d(self, a: Tensor, len: usize, offset: usize) -> Tensor {
        let ne = [len, 1, 1, 1];
        require!(a.ty().checked_bytes(ne).is_some(), "{a:?} has no view of {len} elements");
        let view = View { a, offset: ViewOffset(offset), ne, nb: a.ty().strides(ne) };
        self.view_node(a, offset, Op::View(view), " (view)")
    }

    pub fn reshape(self, a: Tensor, ne: [usize; 4]) -> Tensor {
        self.view_node(a, 0, Op::Reshape(Reshape { a, ne }), " (reshaped)")
    }

    /// Dimension `i` of `a` becomes dimension `axes[i]`.
    pub fn permute(self, a: Tensor, axes: [usize; 4]) -> Tensor {
        self.reorder(a, Op::Permute(Permute { a, axes }), " (permuted)")
    }

    pub fn transpose(self, a: Tensor) -> Tensor {
        self.reorder(a, Op::Transpose(Transpose { a }), " (transposed)")
    }

    /// The bounds are checked before the dimensions move, while a quantized tensor's blocks are still in the first.
    fn reorder(self, a: Tensor, op: Op<Tensor>, suffix: &str) -> Tensor {
        let Layout { ne, nb, .. } = infer(&op);
        let result = self.alias(a, a.ne(), a.nb(), 0);
        // SAFETY: the same elements are reached in another order.
        unsafe { result.set_shape(ne, nb) };
        op.encode(result);
        named(result, a, suffix)
    }

    pub fn sleep(self, a: Tensor, microseconds: i32) -> Tensor {
        named(self.node_at(Target::InPlace, a, Op::Sleep(Sleep { a, microseconds })), a, " (sleep)")
    }

    /// The indices of each row's `k` largest elements, largest first.
    pub fn argsort_top_k(self, a: Tensor, k: usize) -> Tensor {
        let ne = infer(&Op::TopK(TopK::new(a, k))).ne;
        let [_, strides @ ..] = I32.strides(a.ne());
        self.view(self.argsort(a, ggml_sort_order::DESC), ne, strides, 0)
    }
}
