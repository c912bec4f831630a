//! Operators that move elements about, and at most convert them.

use ggml_abi::{Tensor, ggml_op, ggml_tri_type, ggml_type};

use super::Lowering;
use super::formula::Output;
use crate::launch::Call;
use crate::view::View;

/// Two views of one type as plain units of the most bytes that both allow, with that number.
fn as_units(views: [View; 2]) -> Option<([View; 2], usize)> {
    let size = views[0].ty.block_bytes();
    let are_packed = views.iter().all(|view| view.has_packed_rows());
    let bits_of =
        |view: &View| view.row_alignment() | if are_packed { view.ty.row_bytes(view.ne[0]) } else { view.nb[0] | size };
    let unit: usize = 1 << (bits_of(&views[0]) | bits_of(&views[1])).trailing_zeros();
    let retyped = |mut view: View| {
        if are_packed {
            (view.ne[0], view.nb[0]) = (view.ty.row_bytes(view.ne[0]) / unit, unit);
        }
        View { ty: ggml_type::I8, ..view }
    };
    (are_packed || (unit == size && !views[0].ty.is_quantized())).then(|| (views.map(retyped), unit))
}

impl Lowering<'_> {
    /// Copies elements in their order, between any shapes, strides and types.
    pub(super) fn copy(&mut self, source: View, target: View) -> Option<()> {
        if source == target || source.len() == 0 {
            return Some(());
        }
        let mut views = [source, target];
        if source.is_contiguous() && target.is_contiguous() {
            views = views.map(|view| view.reshaped([view.len(), 1, 1, 1]));
        }
        self.transfer(Call::new("copy.c").when(views[0].ne == views[1].ne, |call| call.flag("SAME_SHAPE")), views)
    }

    fn transfer(&mut self, call: Call, views @ [source, target]: [View; 2]) -> Option<()> {
        if source.ty != target.ty {
            let call = call.reads("SOURCE", source).encodes("RESULT", target).only_if(target.len() < 1 << 31);
            return self.push(call.items(target.len() / target.ty.block_len()));
        }
        let ([from, to], unit) = as_units(views)?;
        let call = call.constant("BYTES", unit).reads_raw("SOURCE", from).writes_raw("RESULT", to);
        self.push(call.also_uses(source, target).items(to.len()))
    }

    pub(super) fn as_floats(&mut self, source: View) -> Option<View> {
        let copy = self.scratch(ggml_type::F32, source.ne);
        self.copy(source, copy).map(|()| copy)
    }

    pub(super) fn repeat(&mut self, node: Tensor, result: View) -> Option<()> {
        self.transfer(Call::new("copy.c").flag("REPEATS"), [self.view(node.src(0)?)?, result])
    }

    pub(super) fn concatenate(&mut self, node: Tensor, result: View) -> Option<()> {
        let ([first, second], dim) = (self.operands(node)?, node.param::<usize>(0));
        let mut start = [0; 4];
        self.copy(first, result.part(start, first.ne))?;
        *start.get_mut(dim)? = first.ne[dim];
        self.copy(second, result.part(start, second.ne))
    }

    /// `SET` and `ACC`.
    pub(super) fn update_window(&mut self, node: Tensor, result: View) -> Option<()> {
        let ([whole, part], [b1, b2, b3, offset]) = (self.operands(node)?, node.params(0));
        self.copy(whole, result)?;
        let window = View { ne: part.ne, nb: [result.nb[0], b1, b2, b3], ..result.moved(offset) };
        match node.op() {
            ggml_op::SET => self.copy(part, window),
            _ => self.evaluate(&Output::accumulating(window, part)),
        }
    }

    pub(super) fn get_rows(&mut self, node: Tensor, output: &Output) -> Option<()> {
        let ([mut table, ids], mut output) = (self.operands(node)?, output.clone());
        if table.ty == ggml_type::I32 && output.view.ty == ggml_type::I32 {
            // Converting would round large integers, while floats are moved bit for bit.
            (table.ty, output.view.ty) = (ggml_type::F32, ggml_type::F32);
        }
        self.each_element(
            Call::new("rearrange.c").flag("GET_ROWS").reads("SOURCE", table).reads_indices("IDS", ids),
            &output,
        )
    }

    pub(super) fn set_rows(&mut self, node: Tensor, table: View) -> Option<()> {
        let [rows, ids] = self.operands(node)?;
        let call = Call::new("set_rows.c").reads("ROWS", rows).reads_indices("IDS", ids).encodes("TABLE", table);
        self.push(call.items(rows.len() / table.ty.block_len()).only_if(rows.len() < 1 << 31))
    }

    pub(super) fn rearrange(&mut self, node: Tensor, output: &Output) -> Option<()> {
        let mut call = Call::new("rearrange.c");
        if let Some(source) = self.optional(node, 0)? {
            call = call.reads("SOURCE", source).only_if(source.len() > 0 || node.op() == ggml_op::PAD);
        }
        let count = |index| node.param::<usize>(index);
        let call = match node.op() {
            ggml_op::PAD => {
                call.flag(if node.param(8) { "ROLL" } else { "PAD" }).vector("SHIFTS", [0, 2, 4, 6].map(count))
            }
            ggml_op::ROLL => call.flag("ROLL").vector("SHIFTS", node.params(0)),
            ggml_op::PAD_REFLECT_1D => call.flag("REFLECT").count("before", count(0)),
            ggml_op::TRI => {
                let kept = match node.enum_param(0)? {
                    ggml_tri_type::LOWER => 0b001,
                    ggml_tri_type::LOWER_DIAG => 0b011,
                    ggml_tri_type::UPPER_DIAG => 0b110,
                    ggml_tri_type::UPPER => 0b100,
                };
                call.flag("TRIANGLE").count("kept", kept)
            }
            ggml_op::DIAG => call.flag("DIAGONAL"),
            ggml_op::WIN_PART => call.flag("PARTITION_WINDOWS").count("across", count(0)).count("side", count(2)),
            ggml_op::WIN_UNPART => call
                .flag("JOIN_WINDOWS")
                .count("across", node.ne()[1].div_ceil(count(0).max(1)))
                .count("side", count(0)),
            ggml_op::GET_REL_POS => call.flag("GET_RELATIVE"),
            ggml_op::ADD_REL_POS => {
                let [_, by_column, by_line] = self.operands(node)?;
                call.flag("ADD_RELATIVE").reads("BY_COLUMN", by_column).reads("BY_LINE", by_line)
            }
            ggml_op::ARANGE => call.flag("RANGE").number("start", node.param(0)).number("stride", node.param(2)),
            ggml_op::TIMESTEP_EMBEDDING => {
                let pairs = count(0) / 2;
                call.flag("TIMESTEPS").count("pairs", pairs).number("decay", -(count(1) as f32).ln() / pairs as f32)
            }
            _ => return None,
        };
        self.each_element(call, output)
    }
}
