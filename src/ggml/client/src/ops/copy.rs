//! Operators that copy elements to other places.

use ggml_ops::{Concat, Cont, Cpy, GetRows, Op, Pad, Repeat, SetRows};

use super::signed;
use crate::tensor::padded;
use crate::{Tensor, Type};

impl Tensor<'_> {
    /// A contiguous copy.
    pub fn cont(self) -> Self {
        self.cont_as(self.shape())
    }

    pub(super) fn cont_as(self, shape: [usize; 4]) -> Self {
        let [ne0, ne1, ne2, ne3] = signed(self.graph.validate(&Op::Cont(Cont { a: self.raw, ne: shape })).ne);
        build!(self, ggml_cont_4d(self.raw, ne0, ne1, ne2, ne3))
    }

    pub fn concat(self, other: Self, dim: usize) -> Self {
        self.require_type(!self.ty().is_quantized(), "concat");
        self.node(Op::Concat(Concat { a: self.raw, b: self.operand(other), dim }))
    }

    /// Tiles `shape` with copies.
    pub fn repeat<const N: usize>(self, shape: [usize; N]) -> Self {
        self.require_type(!self.ty().is_quantized(), "repeat");
        self.node(Op::Repeat(Repeat { a: self.with_contiguous_rows().raw, ne: padded(shape) }))
    }

    /// Appends so many zeros along each dimension.
    pub fn pad(self, n_zeros: [usize; 4]) -> Self {
        self.require_type(self.ty() == Type::F32, "pad");
        if n_zeros == [0; 4] {
            return self;
        }
        let narrow = |count| i32::try_from(count).unwrap_or_else(|_| self.graph.fail(format!("cannot pad by {count}")));
        let [p0, p1, p2, p3] = n_zeros.map(narrow);
        self.node(Op::Pad(Pad { a: self.raw, widths: [0, p0, 0, p1, 0, p2, 0, p3], circular: false }))
    }

    fn require_conversion(self, to: Type) {
        self.require_type(self.ty() == to || self.is_float() || to == Type::F32, "cpy");
    }

    pub fn cast(self, ty: Type) -> Self {
        if self.ty() == ty {
            return self;
        }
        self.require_conversion(ty);
        self.graph.check_size(ty, self.shape());
        build!(self, ggml_cast(self.raw, ty))
    }

    /// Overwrites `dst`, converting to its type. The result is `dst` afterwards.
    pub fn cpy(self, dst: Self) -> Self {
        self.require_conversion(dst.ty());
        self.graph.validate(&Op::Cpy(Cpy { src: self.raw, dst: self.operand(dst) }));
        build!(self, ggml_cpy(self.raw, dst.raw))
    }

    /// The rows that `ids` name, as F32 unless they are I32. Each id must be in range when the graph runs.
    pub fn get_rows(self, ids: Self) -> Self {
        self.require_type(self.has_weight_type() || self.ty() == Type::I32, "get_rows");
        self.node(Op::GetRows(GetRows { table: self.with_contiguous_rows().raw, ids: self.operand(ids) }))
    }

    /// Overwrites the rows that `ids` name. The result is this tensor afterwards.
    pub fn set_rows(self, rows: Self, ids: Self) -> Self {
        let rows = self.operand(rows.with_contiguous_rows());
        self.graph.validate(&Op::SetRows(SetRows { rows, ids: self.operand(ids), table: self.raw }));
        build!(self, ggml_set_rows(self.raw, rows, ids.raw))
    }
}
