//! Views, copies, and other ways to move elements without changing them.

use ggml_abi::ggml_type::*;
use ggml_abi::*;

use super::{Target, named};
use crate::Context;

/// A part of a tensor's memory, in bytes.
#[derive(Clone, Copy, Debug)]
pub struct Region {
    /// Of dimensions 1 to 3.
    pub strides: [usize; 3],
    pub offset: usize,
}

impl Region {
    /// The region that an `ACC` or `SET` node writes.
    pub fn of(node: Tensor) -> Self {
        Self { strides: node.params(0), offset: node.param(3) }
    }
}

fn count(ne: [usize; 4]) -> Option<usize> {
    ne.into_iter().try_fold(1, usize::checked_mul)
}

impl Context {
    /// Another tensor with the same layout and memory, and no operator.
    pub fn view_all(self, a: Tensor) -> Tensor {
        named(self.alias(a, a.ne(), a.nb(), 0), a, " (view)")
    }

    /// `strides` are those of dimensions 1 to 3.
    pub fn view(self, a: Tensor, ne: [usize; 4], strides: [usize; 3], offset: usize) -> Tensor {
        check!(a => a.nb()[0] == a.ty().block_bytes());
        self.strided_view(a, ne, [a.nb()[0], strides[0], strides[1], strides[2]], offset)
    }

    /// `len` elements that follow each other in memory, whatever the layout of `a`.
    pub fn flat_view(self, a: Tensor, len: usize, offset: usize) -> Tensor {
        let ne = [len, 1, 1, 1];
        check!(a, len => a.ty().checked_bytes(ne).is_some());
        self.strided_view(a, ne, a.ty().strides(ne), offset)
    }

    fn strided_view(self, a: Tensor, ne: [usize; 4], nb: [usize; 4], offset: usize) -> Tensor {
        // The offset is stored as a `size_t`.
        let bytes = offset.to_ne_bytes();
        let word = |index| bytes.as_chunks().0.get(index).copied().map_or(0, i32::from_ne_bytes);
        node!(named(self.alias(a, ne, nb, offset), a, " (view)"), VIEW(a)[word(0), word(1)])
    }

    pub fn reshape(self, a: Tensor, ne: [usize; 4]) -> Tensor {
        check!(a, ne => a.is_contiguous(), count(ne) == Some(a.n_elements()));
        node!(named(self.alias(a, ne, a.ty().strides(ne), 0), a, " (reshaped)"), RESHAPE(a))
    }

    /// Dimension `i` of `a` becomes dimension `axes[i]`.
    pub fn permute(self, a: Tensor, axes: [usize; 4]) -> Tensor {
        check!(axes => (0..4).all(|axis| axes.contains(&axis)));
        node!(named(self.reorder(a, axes), a, " (permuted)"), PERMUTE(a)[axes[0], axes[1], axes[2], axes[3]])
    }

    pub fn transpose(self, a: Tensor) -> Tensor {
        node!(named(self.reorder(a, [1, 0, 2, 3]), a, " (transposed)"), TRANSPOSE(a))
    }

    fn reorder(self, a: Tensor, axes: [usize; 4]) -> Tensor {
        let result = self.alias(a, a.ne(), a.nb(), 0);
        for (from, to) in axes.into_iter().enumerate() {
            field!(result.ne[to] = a.ne()[from] as i64);
            field!(result.nb[to] = a.nb()[from]);
        }
        result
    }

    /// A contiguous copy, in another shape if need be.
    pub fn contiguous(self, a: Tensor, ne: [usize; 4]) -> Tensor {
        check!(a, ne => count(ne) == Some(a.n_elements()));
        node!(named(self.tensor(a.ty(), ne), a, " (cont)"), CONT(a))
    }

    /// Converts `a` into the memory of `b`, and stands for `b` after that.
    pub fn copy(self, a: Tensor, b: Tensor) -> Tensor {
        check!(a, b => a.n_elements() == b.n_elements());
        let result = self.alias(b, b.ne(), b.nb(), 0);
        result.set_name(match b.name() {
            name if name == "" => a.name().with(b" (copy)"),
            name => name.with(b" (copy of ").with(a.name().as_bytes()).with(b")"),
        });
        node!(result, CPY(a, b))
    }

    pub fn cast(self, a: Tensor, ty: ggml_type) -> Tensor {
        let result = named(self.tensor(ty, a.ne()), a, " (copy)");
        // Back ends look for the destination of a copy in its second source.
        node!(result, CPY(a, result))
    }

    /// `a` with `b` added to a region of it.
    pub fn accumulate(self, a: Tensor, b: Tensor, region: Region, target: Target) -> Tensor {
        check!(a, b => a.is_contiguous(), a.ty() == F32, b.ty() == F32);
        self.update(ggml_op::ACC, a, b, region, target)
    }

    /// `a` with `b` in place of a region of it.
    pub fn overwrite(self, a: Tensor, b: Tensor, region: Region, target: Target) -> Tensor {
        self.update(ggml_op::SET, a, b, region, target)
    }

    fn update(self, op: ggml_op, a: Tensor, b: Tensor, region: Region, target: Target) -> Tensor {
        let Region { strides: [nb1, nb2, nb3], offset } = region;
        check!(a, b, offset => b.n_elements() <= a.n_elements(), offset < 1 << 30);
        node!(self.target(a, target), (op)(a, b)[nb1, nb2, nb3, offset, target == Target::InPlace])
    }

    pub fn repeat(self, a: Tensor, ne: [usize; 4]) -> Tensor {
        check!(a, ne => a.is_empty() || (0..4).all(|dim| ne[dim].is_multiple_of(a.ne()[dim])));
        node!(self.tensor(a.ty(), ne), REPEAT(a))
    }

    pub fn concat(self, a: Tensor, b: Tensor, dim: usize) -> Tensor {
        check!(a, b, dim => dim < 4, a.ty() == b.ty(), (0..4).all(|other| other == dim || a.ne()[other] == b.ne()[other]));
        let mut ne = a.ne();
        ne[dim] += b.ne()[dim];
        node!(self.tensor(a.ty(), ne), CONCAT(a, b)[dim])
    }

    /// Adds elements before and after each dimension: zeros or, if `circular`, those from the other end.
    pub fn pad(self, a: Tensor, widths: [[i32; 2]; 4], circular: bool) -> Tensor {
        let grow =
            |dim: usize| widths[dim].iter().fold(a.ne()[dim], |len, &width| len.wrapping_add_signed(width as isize));
        let result = node!(self.tensor(a.ty(), std::array::from_fn(grow)), PAD(a));
        widths.as_flattened().iter().enumerate().for_each(|(index, &width)| result.set_param(index, width));
        result.set_param(8, circular);
        result
    }

    pub fn pad_reflected(self, a: Tensor, before: usize, after: usize) -> Tensor {
        let len = a.ne()[0];
        check!(a, before, after => before < len, after < len, a.is_contiguous(), a.ty() == F32);
        node!(self.tensor(F32, super::with_row_len(a.ne(), before + len + after)), PAD_REFLECT_1D(a)[before, after])
    }

    pub fn roll(self, a: Tensor, shifts: [i32; 4]) -> Tensor {
        check!(a, shifts =>
            a.nb()[0] == a.ty().block_bytes(),
            (0..4).all(|dim| (shifts[dim].unsigned_abs() as usize) < a.ne()[dim]));
        node!(self.tensor_like(a), ROLL(a)[shifts[0], shifts[1], shifts[2], shifts[3]])
    }

    /// Keeps a back end busy, to test what happens meanwhile.
    pub fn sleep(self, a: Tensor, microseconds: i32) -> Tensor {
        check!(microseconds => microseconds >= 0);
        node!(named(self.view_all(a), a, " (sleep)"), SLEEP(a)[microseconds])
    }
}
