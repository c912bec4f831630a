//! Operators that move or reinterpret elements.

use std::ffi::c_int;

use super::divides;
use crate::tensor::padded;
use crate::{Tensor, Type};

fn signed(shape: [usize; 4]) -> [i64; 4] {
    shape.map(|len| len as i64)
}

impl<'g> Tensor<'g> {
    /// The same elements in another shape. They are copied only if they do not lie in order.
    pub fn reshape<const N: usize>(self, shape: [usize; N]) -> Self {
        let shape = padded(shape);
        self.graph.check_size(self.ty(), shape);
        if shape.iter().product::<usize>() != self.n_elements() {
            self.graph.fail(format!("{self:?} cannot take the shape {shape:?}"));
        }
        let [ne0, ne1, ne2, ne3] = signed(shape);
        match self.is_contiguous() {
            true if shape == self.shape() => self,
            true => node!(self, ggml_reshape_4d(self.raw, ne0, ne1, ne2, ne3)),
            false => node!(self, ggml_cont_4d(self.raw, ne0, ne1, ne2, ne3)),
        }
    }

    /// A contiguous copy.
    pub fn copy(self) -> Self {
        let [ne0, ne1, ne2, ne3] = signed(self.shape());
        node!(self, ggml_cont_4d(self.raw, ne0, ne1, ne2, ne3))
    }

    pub fn contiguous(self) -> Self {
        self.reshape(self.shape())
    }

    pub(super) fn with_contiguous_rows(self) -> Self {
        if self.raw.is_contiguous_rows() { self } else { self.copy() }
    }

    /// A window on this tensor's memory. `strides` are those of dimensions 1 to 3; they and `offset` count bytes.
    pub fn view(self, shape: [usize; 4], strides: [usize; 3], offset: usize) -> Self {
        let ty = self.ty();
        self.graph.check_size(ty, shape);
        let steps = shape[1..].iter().zip(strides).map(|(len, stride)| len.saturating_sub(1).saturating_mul(stride));
        let end = steps.fold(ty.row_bytes(shape[0]).saturating_add(offset), usize::saturating_add);
        let room = self.raw.owner().n_bytes().saturating_sub(self.raw.view_offs());
        if self.strides()[0] != ty.block_bytes() || (end > room && !shape.contains(&0)) {
            self.graph.fail(format!("{self:?} has no view {shape:?} with strides {strides:?} at byte {offset}"));
        }
        let ([ne0, ne1, ne2, ne3], [nb1, nb2, nb3]) = (signed(shape), strides);
        node!(self, ggml_view_4d(self.raw, ne0, ne1, ne2, ne3, nb1, nb2, nb3, offset))
    }

    /// A view of `len` entries along `dim`, from `start` on.
    pub fn narrow(self, dim: usize, start: usize, len: usize) -> Self {
        let (mut shape, strides) = (self.shape(), self.strides());
        let unit = if dim == 0 { self.ty().block_len() } else { 1 };
        if start.checked_add(len).is_none_or(|end| end > shape[dim]) || !start.is_multiple_of(unit) {
            self.graph.fail(format!("{self:?} has no {len} entries from {start} in dimension {dim}"));
        }
        if len == shape[dim] {
            return self;
        }
        shape[dim] = len;
        self.view(shape, [strides[1], strides[2], strides[3]], start / unit * strides[dim])
    }

    /// Views of the parts of each row, one after another.
    pub fn split<const N: usize>(self, lens: [usize; N]) -> [Self; N] {
        std::array::from_fn(|part| self.narrow(0, lens[..part].iter().sum(), lens[part]))
    }

    /// A view in which dimension `dim` has become two: `inner` entries, and however many groups of them there are.
    pub fn unflatten(self, dim: usize, inner: usize) -> Self {
        self.require(dim < 3 && self.dim(3) == 1 && divides(inner, self.dim(dim)), "unflatten", &[]);
        let (mut shape, mut strides) = (self.shape(), self.strides());
        shape.copy_within(dim..3, dim + 1);
        strides.copy_within(dim..3, dim + 1);
        (shape[dim], shape[dim + 1]) = (inner, shape[dim] / inner);
        if self.is_contiguous() {
            return self.reshape(shape);
        }
        strides[dim + 1] = if dim == 0 { self.ty().row_bytes(inner) } else { inner * strides[dim] };
        self.view(shape, [strides[1], strides[2], strides[3]], 0)
    }

    /// Joins the first two dimensions: a view if they lie together, else a copy.
    pub fn flatten_rows(self) -> Self {
        let ([ne0, ne1, ne2, ne3], [_, _, nb2, nb3]) = (self.shape(), self.strides());
        if self.is_contiguous() || !self.raw.is_contiguous_to(2) {
            return self.reshape([ne0 * ne1, ne2, ne3]);
        }
        self.view([ne0 * ne1, ne2, ne3, 1], [nb2, nb3, nb3 * ne3], 0)
    }

    /// A view in which dimension `i` has moved to `to[i]`.
    pub fn permute(self, to: [usize; 4]) -> Self {
        self.require((0..4).all(|dim| to.contains(&dim)), "permute", &[]);
        let [to0, to1, to2, to3] = to.map(|dim| dim as c_int);
        node!(self, ggml_permute(self.raw, to0, to1, to2, to3))
    }

    /// A view with the first two dimensions swapped.
    pub fn transpose(self) -> Self {
        node!(self, ggml_transpose(self.raw))
    }

    pub fn concat(self, other: Self, dim: usize) -> Self {
        let agree = (0..4).all(|at| at == dim || self.dim(at) == other.dim(at));
        self.require(dim < 4 && agree && self.ty() == other.ty() && !self.ty().is_quantized(), "concat", &[other]);
        node!(self, ggml_concat(self.raw, other.raw, dim as c_int))
    }

    /// Tiles `shape` with copies.
    pub fn repeat<const N: usize>(self, shape: [usize; N]) -> Self {
        let shape = padded(shape);
        self.graph.check_size(self.ty(), shape);
        let tiles = self.shape().into_iter().zip(shape).all(|(tile, len)| divides(tile, len));
        self.require(tiles && !self.ty().is_quantized(), "repeat", &[]);
        let (source, [ne0, ne1, ne2, ne3]) = (self.with_contiguous_rows(), signed(shape));
        node!(self, ggml_repeat_4d(source.raw, ne0, ne1, ne2, ne3))
    }

    /// Appends so many zeros along each dimension.
    pub fn pad(self, zeros: [usize; 4]) -> Self {
        self.require(self.ty() == Type::F32 && zeros.iter().all(|&n| c_int::try_from(n).is_ok()), "pad", &[]);
        self.graph.check_size(Type::F32, std::array::from_fn(|dim| self.dim(dim) + zeros[dim]));
        let [p0, p1, p2, p3] = zeros.map(|n| n as c_int);
        if zeros == [0; 4] { self } else { node!(self, ggml_pad(self.raw, p0, p1, p2, p3)) }
    }

    pub fn cast(self, ty: Type) -> Self {
        self.graph.check_size(ty, self.shape());
        self.require(self.ty() == ty || self.is_float() || ty == Type::F32, "cast", &[]);
        if self.ty() == ty { self } else { node!(self, ggml_cast(self.raw, ty)) }
    }

    /// Overwrites `target`, converting to its type. The result is `target` afterwards.
    pub fn copy_to(self, target: Self) -> Self {
        let converts = self.ty() == target.ty() || self.is_float() || target.ty() == Type::F32;
        self.require(converts && self.n_elements() == target.n_elements(), "copy_to", &[target]);
        node!(self, ggml_cpy(self.raw, target.raw))
    }

    /// The rows that `indices` name, as F32 unless they are I32. Each index must be in range when the graph runs.
    pub fn rows(self, indices: Self) -> Self {
        let aligned = [self.dim(2), self.dim(3), 1] == indices.shape()[1..];
        let readable = self.holds_reals() || self.ty() == Type::I32;
        self.require(aligned && readable && indices.ty() == Type::I32, "rows", &[indices]);
        let source = self.with_contiguous_rows();
        node!(self, ggml_get_rows(source.raw, indices.raw))
    }

    /// Overwrites the rows that `indices` name with those of `values`. The result is this tensor afterwards.
    pub fn set_rows(self, values: Self, indices: Self) -> Self {
        let ([a0, _, a2, a3], [b0, b1, b2, b3], [c0, c1, c2, c3]) = (self.shape(), values.shape(), indices.shape());
        let aligned = [a0, a2, a3, c0, c3] == [b0, b2, b3, b1, 1] && divides(c1, b2) && divides(c2, b3);
        let typed = values.is_float() && matches!(indices.ty(), Type::I32 | Type::I64);
        self.require(aligned && typed && self.raw.is_contiguous_rows(), "set_rows", &[values, indices]);
        let values = values.with_contiguous_rows();
        node!(self, ggml_set_rows(self.raw, values.raw, indices.raw))
    }

    /// Whether it has a type that weights are stored in. Q8_1 and Q8_K serve inside products only.
    pub(super) fn holds_reals(self) -> bool {
        !matches!(self.ty(), Type::I8 | Type::I16 | Type::I32 | Type::I64 | Type::F64 | Type::Q8_1 | Type::Q8_K)
    }
}
