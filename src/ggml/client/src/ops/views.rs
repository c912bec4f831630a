//! Tensors that are another's memory, in another shape or order.

use std::ffi::c_int;

use ggml_ops::{Op, Permute, Reshape, View};

use super::{divides, signed};
use crate::Tensor;
use crate::tensor::padded;

impl Tensor<'_> {
    /// The same elements in another shape. They are copied only if they are not contiguous.
    pub fn reshape<const N: usize>(self, shape: [usize; N]) -> Self {
        let shape = padded(shape);
        if !self.is_contiguous() {
            return self.cont_as(shape);
        }
        if shape == self.shape() {
            return self;
        }
        let [ne0, ne1, ne2, ne3] = signed(self.graph.validate(&Op::Reshape(Reshape { a: self.raw, ne: shape })).ne);
        build!(self, ggml_reshape_4d(self.raw, ne0, ne1, ne2, ne3))
    }

    pub fn contiguous(self) -> Self {
        self.reshape(self.shape())
    }

    /// A part of this tensor's memory. `strides` are those of dimensions 1 to 3. They and `offset` count bytes.
    pub fn view(self, shape: [usize; 4], strides: [usize; 3], offset: usize) -> Self {
        let layout = self.graph.validate(&Op::View(View::of_rows(self.raw, shape, strides, offset)));
        if !layout.fits_in(self.raw.owner().n_bytes().saturating_sub(self.raw.view_offs()), offset) {
            self.graph.fail(format!("{self:?} has no view {shape:?} with strides {strides:?} at byte {offset}"));
        }
        let [ne0, ne1, ne2, ne3] = signed(shape);
        let [nb1, nb2, nb3] = strides;
        build!(self, ggml_view_4d(self.raw, ne0, ne1, ne2, ne3, nb1, nb2, nb3, offset))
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
        if dim >= 3 || self.dim(3) != 1 || !divides(inner, self.dim(dim)) {
            self.graph.fail(format!("dimension {dim} of {self:?} has no groups of {inner}"));
        }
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

    /// A view in which dimension `i` has become dimension `axes[i]`.
    pub fn permute(self, axes: [usize; 4]) -> Self {
        if let Err(error) = Op::Permute(Permute { a: self.raw, axes }).validate() {
            self.graph.fail(error.to_string());
        }
        let [axis0, axis1, axis2, axis3] = axes.map(|axis| axis as c_int);
        build!(self, ggml_permute(self.raw, axis0, axis1, axis2, axis3))
    }

    /// A view with the first two dimensions swapped.
    pub fn transpose(self) -> Self {
        build!(self, ggml_transpose(self.raw))
    }
}
