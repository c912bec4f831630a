//! Operators that take each value from one element of an operand, or compute it from its coordinates alone.

use ggml_abi::{Tensor, ggml_tri_type, ggml_type};
use ggml_ops::{GetRows, Op};

use super::{Lowering, Output, as_uint};
use crate::Call;

impl Lowering<'_> {
    pub(super) fn get_rows(&mut self, op: GetRows<Tensor>, output: &Output) -> Option<()> {
        let mut table = self.view(op.table)?;
        let mut output = output.clone();
        if table.ty == ggml_type::I32 && output.view.ty == ggml_type::I32 {
            // Converting would round large integers, while floats are moved bit for bit.
            table.layout.ty = ggml_type::F32;
            output.view.layout.ty = ggml_type::F32;
        }
        let call = Call::new("rearrange.c").flag("GET_ROWS").reads("SOURCE", table);
        self.each_element(call.reads_indices("IDS", self.view(op.ids)?), &output)
    }

    pub(super) fn rearrange(&mut self, op: Op<Tensor>, output: &Output) -> Option<()> {
        let from = |variant: &str, source: Tensor| {
            let call = Call::new("rearrange.c").flag(variant).reads("SOURCE", self.view(source)?);
            Some(call.only_if(!source.is_empty() || matches!(op, Op::Pad(_))))
        };
        let call = match op {
            Op::Pad(op) => {
                let shifts = std::array::from_fn(|dim| as_uint(op.before(dim)));
                from(if op.circular { "ROLL" } else { "PAD" }, op.a)?.uvec4("SHIFTS", shifts)
            }
            Op::Roll(op) => from("ROLL", op.a)?.uvec4("SHIFTS", op.shifts.map(as_uint)),
            Op::PadReflect1d(op) => from("PAD_REFLECT_1D", op.a)?.uint("before", op.before),
            Op::Tri(op) => {
                let kept = match op.kept {
                    ggml_tri_type::LOWER => 0b001,
                    ggml_tri_type::LOWER_DIAG => 0b011,
                    ggml_tri_type::UPPER_DIAG => 0b110,
                    ggml_tri_type::UPPER => 0b100,
                };
                from("TRI", op.a)?.uint("kept", kept)
            }
            Op::Diag(op) => from("DIAG", op.a)?,
            Op::WinPart(op) => from("WIN_PART", op.image)?.uint("n_across", op.n_across).uint("side", op.side),
            Op::WinUnpart(op) => {
                let n_across = op.ne[1].div_ceil(op.side.max(1));
                from("WIN_UNPART", op.windows)?.uint("n_across", n_across).uint("side", op.side)
            }
            Op::GetRelPos(op) => from("GET_REL_POS", op.table)?,
            Op::AddRelPos(op) => from("ADD_REL_POS", op.scores)?
                .reads("BY_COLUMN", self.view(op.columns)?)
                .reads("BY_ROW", self.view(op.rows)?),
            Op::Arange(op) => Call::new("rearrange.c").flag("ARANGE").float("start", op.start).float("stride", op.step),
            Op::TimestepEmbedding(op) => {
                let n_pairs = op.dim / 2;
                let decay = -(op.max_period as f32).ln() / n_pairs as f32;
                from("TIMESTEP_EMBEDDING", op.timesteps)?.uint("n_pairs", n_pairs).float("decay", decay)
            }
            _ => return None,
        };
        self.each_element(call, output)
    }
}
