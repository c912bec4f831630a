//! Operators that copy elements, and at most convert them.

use ggml_abi::{Layout, Tensor, ggml_type};
use ggml_ops::{Acc, Concat, Region, Set};

use super::{Lowering, Output};
use crate::{Call, View};

/// The most bytes that a thread can copy at once between two views of one type.
fn copy_unit(source: View, target: View) -> Option<usize> {
    let block_bytes = source.ty.block_bytes();
    let has_contiguous_rows = source.is_contiguous_rows() && target.is_contiguous_rows();
    let bits_of = |view: View| {
        view.row_alignment() | if has_contiguous_rows { view.row_bytes() } else { view.nb[0] | block_bytes }
    };
    let unit = 1 << (bits_of(source) | bits_of(target)).trailing_zeros();
    (has_contiguous_rows || (unit == block_bytes && !source.ty.is_quantized())).then_some(unit)
}

impl Lowering<'_> {
    /// Copies elements in their order, between any shapes, strides and types.
    pub(super) fn cpy(&mut self, mut source: View, mut target: View) -> Option<()> {
        if source == target || source.is_empty() {
            return Some(());
        }
        if source.is_contiguous() && target.is_contiguous() {
            source = source.reshaped([source.n_elements(), 1, 1, 1]);
            target = target.reshaped([target.n_elements(), 1, 1, 1]);
        }
        self.launch_cpy(Call::new("cpy.c").flag_if(source.ne == target.ne, "SAME_SHAPE"), source, target)
    }

    fn launch_cpy(&mut self, call: Call, source: View, target: View) -> Option<()> {
        if source.ty != target.ty {
            let call = call.reads("SOURCE", source).quantizes("RESULT", target).only_if(target.n_elements() < 1 << 31);
            return self.push(call.items(target.n_elements() / target.ty.block_len()));
        }
        let unit = copy_unit(source, target)?;
        let in_units = |view: View| {
            let mut layout = Layout { ty: ggml_type::I8, ..view.layout };
            if source.is_contiguous_rows() && target.is_contiguous_rows() {
                layout.ne[0] = view.row_bytes() / unit;
                layout.nb[0] = unit;
            }
            view.with_layout(layout)
        };
        let call = call
            .constant("BYTES", unit)
            .reads_raw("SOURCE", in_units(source))
            .writes_raw("RESULT", in_units(target))
            .also_uses(source, target)
            .items(in_units(target).n_elements());
        self.push(call)
    }

    /// A copy in scratch memory.
    pub(super) fn cast_to_f32(&mut self, source: View) -> Option<View> {
        let copy = self.scratch(ggml_type::F32, source.ne);
        self.cpy(source, copy)?;
        Some(copy)
    }

    pub(super) fn repeat(&mut self, source: View, result: View) -> Option<()> {
        self.launch_cpy(Call::new("cpy.c").flag("REPEATS"), source, result)
    }

    pub(super) fn concat(&mut self, op: Concat<Tensor>, result: View) -> Option<()> {
        let a = self.view(op.a)?;
        let b = self.view(op.b)?;
        let mut start = [0; 4];
        self.cpy(a, result.part(start, a.ne))?;
        start[op.dim] = *a.ne.get(op.dim)?;
        self.cpy(b, result.part(start, b.ne))
    }

    /// Copies `whole` to the result, and returns the region of that which `part` goes to.
    fn copy_whole(&mut self, whole: Tensor, part: Tensor, region: Region, result: View) -> Option<View> {
        self.cpy(self.view(whole)?, result)?;
        let layout = region.layout_of(Layout { ne: part.ne(), ..result.layout });
        Some(result.offset_by(region.offset).with_layout(layout))
    }

    pub(super) fn set(&mut self, op: Set<Tensor>, result: View) -> Option<()> {
        let region = self.copy_whole(op.whole, op.part, op.region, result)?;
        self.cpy(self.view(op.part)?, region)
    }

    pub(super) fn acc(&mut self, op: Acc<Tensor>, result: View) -> Option<()> {
        let region = self.copy_whole(op.whole, op.part, op.region, result)?;
        self.epilogue_only(&Output::accumulating(region, self.view(op.part)?))
    }

    pub(super) fn set_rows(&mut self, rows: View, ids: View, table: View) -> Option<()> {
        let call = Call::new("set_rows.c")
            .reads("ROWS", rows)
            .reads_indices("IDS", ids)
            .quantizes("TABLE", table)
            .items(rows.n_elements() / table.ty.block_len())
            .only_if(rows.n_elements() < 1 << 31);
        self.push(call)
    }
}
