//! Nodes that copy elements to other places.

use ggml_abi::{Tensor, ggml_type};
use ggml_ops::{Acc, Concat, Cont, Cpy, GetRows, Op, Pad, PadReflect1d, Region, Repeat, Roll, Set, SetRows};

use super::{Target, named, replace};
use crate::Context;

impl Context {
    pub fn cont(self, a: Tensor, ne: [usize; 4]) -> Tensor {
        named(self.node(Op::Cont(Cont { a, ne })), a, " (cont)")
    }

    pub fn cpy(self, src: Tensor, dst: Tensor) -> Tensor {
        let result = self.node_at(Target::InPlace, dst, Op::Cpy(Cpy { src, dst }));
        result.set_name(match dst.name() {
            name if name == "" => src.name().with(b" (copy)"),
            name => name.with(b" (copy of ").with(src.name().as_bytes()).with(b")"),
        });
        result
    }

    pub fn cast(self, src: Tensor, ty: ggml_type) -> Tensor {
        let dst = self.tensor(ty, src.ne());
        replace(dst, Op::Cpy(Cpy { src, dst }));
        named(dst, src, " (copy)")
    }

    pub fn acc(self, whole: Tensor, part: Tensor, region: Region, target: Target) -> Tensor {
        self.node_at(target, whole, Op::Acc(Acc { whole, part, region, inplace: target == Target::InPlace }))
    }

    pub fn set(self, whole: Tensor, part: Tensor, region: Region, target: Target) -> Tensor {
        self.node_at(target, whole, Op::Set(Set { whole, part, region, inplace: target == Target::InPlace }))
    }

    pub fn get_rows(self, table: Tensor, ids: Tensor) -> Tensor {
        self.node(Op::GetRows(GetRows { table, ids }))
    }

    pub fn set_rows(self, table: Tensor, rows: Tensor, ids: Tensor) -> Tensor {
        self.node_at(Target::InPlace, table, Op::SetRows(SetRows { rows, ids, table }))
    }

    pub fn repeat(self, a: Tensor, ne: [usize; 4]) -> Tensor {
        self.node(Op::Repeat(Repeat { a, ne }))
    }

    pub fn concat(self, a: Tensor, b: Tensor, dim: usize) -> Tensor {
        self.node(Op::Concat(Concat { a, b, dim }))
    }

    /// `widths` has the elements to add before and after each dimension.
    pub fn pad(self, a: Tensor, widths: [[i32; 2]; 4], circular: bool) -> Tensor {
        self.node(Op::Pad(Pad { a, widths: std::array::from_fn(|at| widths[at / 2][at % 2]), circular }))
    }

    pub fn pad_reflect_1d(self, a: Tensor, before: usize, after: usize) -> Tensor {
        self.node(Op::PadReflect1d(PadReflect1d { a, before, after }))
    }

    pub fn roll(self, a: Tensor, shifts: [i32; 4]) -> Tensor {
        self.node(Op::Roll(Roll { a, shifts }))
    }
}
