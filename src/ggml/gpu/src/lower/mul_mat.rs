//! `MUL_MAT` and `MUL_MAT_ID`: `mul_mat_vec.c` for decode, and `mul_mm.c` for prefill.

use ggml_abi::{Tensor, ggml_prec, ggml_type};
use ggml_ops::{Op, OutProd, SolveTri};

use super::{Lowering, Output, Target};
use crate::{Call, View};

/// Up to this many columns of activations, a mul_mat is bound by reading its weights.
const MAX_VEC_COLUMNS: usize = 8;
/// Up to this many activations, a launch that only quantizes them costs more than the idle threads of a kernel that
/// does so on the side.
const MAX_FUSED_QUANTIZE: usize = 1 << 18;
/// What `store_int8_group` makes of 32 values.
const INT8_GROUP_BYTES: usize = 48;
/// F32 weights up to this size, such as a Hadamard rotation, may have a column for each head of each token.
const MAX_PER_HEAD_WEIGHTS: usize = 1 << 16;

#[derive(Clone, Copy, PartialEq)]
enum ActivationType {
    Int8,
    F16,
}

/// Activations that were converted for one mul_mat, and that the next ones reuse.
pub struct ConvertedActivations {
    pub source: View,
    ty: ActivationType,
    copy: View,
}

/// The operands of `MUL_MAT` or `MUL_MAT_ID`.
#[derive(Clone, Copy)]
pub struct Operands<T> {
    pub weights: T,
    pub activations: T,
    pub ids: Option<T>,
    /// The lowest precision that the activations may be rounded to.
    pub src_prec: ggml_prec,
}

impl Operands<Tensor> {
    pub(super) fn of(op: Op<Tensor>) -> Option<Self> {
        let (weights, activations, ids, src_prec) = match op {
            Op::MulMat(op) => (op.weights, op.activations, None, op.src_prec),
            Op::MulMatId(op) => (op.experts, op.activations, Some(op.ids), op.src_prec),
            _ => return None,
        };
        Some(Self { weights, activations, ids, src_prec: src_prec.get().unwrap_or(ggml_prec::UNDEFINED) })
    }
}

/// Whether each weight matrix has too few columns to fill a tile. `n_expert` is given for `MUL_MAT_ID`.
fn has_few_columns([_, ne1, ne2, _]: [usize; 4], n_expert: Option<usize>) -> bool {
    match n_expert {
        Some(n_expert) => ne2 <= MAX_VEC_COLUMNS || ne1 * ne2 <= 2 * n_expert,
        None => ne1 <= MAX_VEC_COLUMNS,
    }
}

/// Whether 32 weights share their scale. With more scales, applying them costs what int8 tensor cores save.
fn has_one_scale_per_group(ty: ggml_type) -> bool {
    use ggml_type::*;
    ty.is_quantized() && !matches!(ty, Q2_K | Q3_K | Q6_K | IQ1_M | IQ2_XS | IQ2_S | NVFP4)
}

/// Whether the runs that `decode_run` gives for a type may have an offset.
fn has_offsets(ty: ggml_type) -> bool {
    use ggml_type::*;
    !matches!(ty, Q8_0 | IQ4_NL | IQ4_XS | MXFP4 | IQ2_XXS | IQ3_XXS | IQ3_S)
}

/// Whether one mul_mat_vec can compute both nodes, such as a feed-forward block's gate and up.
pub(super) fn can_pair(first: Tensor, second: Tensor, target: &Target) -> bool {
    let operands = |node| Operands::of(Op::decode(node).ok()?);
    let Some(a) = operands(first) else { return false };
    let Some(b) = operands(second) else { return false };
    a.activations == b.activations
        && a.ids == b.ids
        && a.src_prec == b.src_prec
        && a.weights.same_layout(b.weights)
        && (target.is_invariant || has_few_columns(first.ne(), a.ids.is_some().then(|| a.weights.ne()[2])))
}

/// How `mul_mm.c` divides a square tile of the result among the subgroups on tensor cores.
#[derive(Clone, Copy)]
struct MmaTile {
    side: usize,
    /// How many subgroups lie along the weights' rows.
    subgroups_across: usize,
}

impl Lowering<'_> {
    /// `gate` is a second mul_mat of the same activations, whose results are the epilogue's `gate_value`.
    pub(super) fn mul_mat(&mut self, op: Op<Tensor>, gate: Option<Op<Tensor>>, output: &Output) -> Option<()> {
        let tensors = Operands::of(op)?;
        let operands = Operands {
            weights: self.view(tensors.weights)?,
            activations: self.view(tensors.activations)?,
            ids: self.optional_view(tensors.ids)?,
            src_prec: tensors.src_prec,
        };
        match gate {
            Some(gate) => self.mul_mat_vec(operands, Some(self.view(Operands::of(gate)?.weights)?), output),
            None => self.mul_mat_views(operands, output),
        }
    }

    /// A mul_mat of the operands' transposes.
    pub(super) fn out_prod(&mut self, op: OutProd<Tensor>, output: &Output) -> Option<()> {
        let mut a = self.view(op.a)?;
        if a.ty.is_quantized() {
            a = self.cast_to_f32(a)?;
        }
        let activations = self.view(op.b)?.transposed();
        self.mul_mat_views(
            Operands { weights: a.transposed(), activations, ids: None, src_prec: ggml_prec::F32 },
            output,
        )
    }

    pub(super) fn solve_tri(&mut self, op: SolveTri<Tensor>, result: View) -> Option<()> {
        let call = Call::new("solve_tri.c")
            .reads("LOWER", self.view(op.a)?)
            .reads("RIGHT_SIDE", self.view(op.b)?)
            .writes("RESULT", result)
            .items(result.n_elements() / result.ne[1]);
        self.push(call)
    }

    pub(super) fn mul_mat_views(&mut self, operands: Operands<View>, output: &Output) -> Option<()> {
        let n_expert = operands.ids.is_some().then_some(operands.weights.ne[2]);
        let weights = operands.weights;
        let is_per_head = weights.ty == ggml_type::F32 && weights.n_elements() <= MAX_PER_HEAD_WEIGHTS;
        // The columns then do not tell the batch, so every batch is taken for decode.
        let n_tokens = if is_per_head { 1 } else { output.view.ne[if n_expert.is_some() { 2 } else { 1 }] };
        if self.is_invariant || self.is_invariant_decode(n_tokens) || has_few_columns(output.view.ne, n_expert) {
            self.mul_mat_vec(operands, None, output)
        } else {
            self.mul_mm(operands, output)
        }
    }

    fn mul_mat_vec(&mut self, operands: Operands<View>, gate_weights: Option<View>, output: &Output) -> Option<()> {
        const THREADS: usize = 128;
        let Operands { weights, activations, ids, src_prec } = operands;
        let [n_rows, ne1, ne2, ne3] = output.view.ne;
        let in_int8 =
            weights.ty.is_quantized() && !matches!(src_prec, ggml_prec::F32 | ggml_prec::BF16 | ggml_prec::F16);
        let n_steps = weights.ne[0].div_ceil(if in_int8 { 32 } else { 8 });
        let team = n_steps.next_power_of_two().max(8).min(self.limits.subgroup);
        let n_columns = if ids.is_some() { 1 } else { ne1.min(MAX_VEC_COLUMNS).next_power_of_two() };
        // More rows share the activations' loads, but there must be enough groups to keep the memory busy.
        let is_tall = n_rows * ne2 * ne3 >= 64 * self.limits.cores;
        let rows_per_team = (if is_tall { 4 } else { 2 }) / (1 + usize::from(gate_weights.is_some()));
        let n_groups = n_rows.div_ceil(THREADS / team * rows_per_team) * ne1.div_ceil(n_columns) * ne2 * ne3;

        let mut call = output.attach(Call::new("mul_mat_vec.c")).reads_rows("WEIGHTS", weights);
        if in_int8 {
            call = call.flag("IN_INT8").reads_raw("ACTIVATIONS", self.convert(activations, ActivationType::Int8)?);
        } else {
            call = call.reads_rows("ACTIVATIONS", activations);
        }
        if let Some(gate_weights) = gate_weights {
            call = call.reads_rows("GATES", gate_weights);
        }
        if let Some(ids) = ids {
            call = call.reads_indices("IDS", ids);
        }
        call = call.constant("TEAM", team).constant("ROWS", rows_per_team).constant("COLUMNS", n_columns);
        // Reading a weight takes as long as multiplying it by a few columns.
        let n_matrices = 1 + usize::from(gate_weights.is_some());
        call = call.multiply_adds(&[n_matrices, weights.ne[0], n_rows, ne1.max(4), ne2, ne3]);
        self.push(call.uint("n_steps", n_steps).groups(n_groups, THREADS))
    }

    /// `None` if the device's tensor cores cannot compute a tile of that side.
    fn mma_tile(&self, side: usize) -> Option<MmaTile> {
        let [m, n, _] = self.limits.tensor_cores?;
        let n_subgroups = 2 * side / self.limits.subgroup;
        let subgroups_across = (n_subgroups / 2).clamp(1, side / n);
        let shared_bytes = 2 * side * 80 + 4 * n_subgroups * m * n;
        let fits = n_subgroups / subgroups_across <= side / m
            && shared_bytes <= self.limits.shared_bytes
            && 2 * side <= self.limits.threads;
        fits.then_some(MmaTile { side, subgroups_across })
    }

    fn mul_mm(&mut self, operands: Operands<View>, output: &Output) -> Option<()> {
        let Operands { weights, mut activations, ids, src_prec } = operands;
        let [n_rows, ne1, ne2, ne3] = output.view.ne;
        let n_tiles = |side: usize| match ids {
            Some(_) => n_rows.div_ceil(side) * (weights.ne[2] + 1),
            None => n_rows.div_ceil(side) * ne1.div_ceil(side) * ne2 * ne3,
        };
        let allows_f16 = weights.ty != ggml_type::F32 && !matches!(src_prec, ggml_prec::F32 | ggml_prec::BF16);
        let is_large = ids.is_none() && ne1 > 64 && n_tiles(128) >= self.limits.cores;
        let sides: &[usize] = if is_large { &[128, 64] } else { &[64] };
        let mma_tile = if allows_f16 { sides.iter().find_map(|&side| self.mma_tile(side)) } else { None };
        let in_int8 = mma_tile.is_some()
            && self.limits.has_int8_tensor_cores
            && has_one_scale_per_group(weights.ty)
            && src_prec != ggml_prec::F16;

        let mut call = output.attach(Call::new("mul_mm.c"));
        if let Some(tile) = mma_tile {
            activations =
                self.convert(activations, if in_int8 { ActivationType::Int8 } else { ActivationType::F16 })?;
            call = call.on_tensor_cores(self.limits.tensor_cores?).constant("ACROSS", tile.subgroups_across);
        }
        if let Some(ids) = ids {
            call = self.group_by_expert(call, ids, weights.ne[2])?;
        }
        let side = mma_tile.map_or(64, |tile| tile.side);
        call = call.reads_rows("WEIGHTS", weights).constant("TILE", side);
        if in_int8 {
            call = call.flag("IN_INT8").define("HAS_OFFSETS", has_offsets(weights.ty));
            call = call.reads_raw("ACTIVATIONS", activations);
        } else {
            call = call.reads_rows("ACTIVATIONS", activations);
        }
        self.push(call.groups(n_tiles(side), 2 * side).multiply_adds(&[weights.ne[0], n_rows, ne1, ne2, ne3]))
    }

    /// Sorts the result's rows by expert, and gives `mul_mm` that list and each expert's range in it.
    pub fn group_by_expert(&mut self, mul_mm: Call, ids: View, n_expert: usize) -> Option<Call> {
        let members = self.scratch(ggml_type::I32, [ids.n_elements(), 1, 1, 1]);
        let bounds = self.scratch(ggml_type::I32, [2, n_expert + 1, 1, 1]);
        let call = Call::new("group_by_expert.c")
            .reads_indices("IDS", ids)
            .writes("MEMBERS", members)
            .writes("BOUNDS", bounds)
            .groups(n_expert + 1, self.limits.threads.min(256))
            .only_if(ids.n_elements() < 1 << 24);
        self.push(call)?;
        Some(mul_mm.reads_indices("MEMBERS", members).reads_indices("BOUNDS", bounds))
    }

    /// A copy of the activations in another type.
    fn convert(&mut self, source: View, ty: ActivationType) -> Option<View> {
        if let Some(known) = self.converted.iter().find(|known| known.source == source && known.ty == ty) {
            return Some(known.copy);
        }
        let [len, ne1, ne2, ne3] = source.ne;
        let n_elements = source.n_elements();
        let copy = match ty {
            ActivationType::Int8 => self.scratch(ggml_type::I8, [len / 32 * INT8_GROUP_BYTES, ne1, ne2, ne3]),
            ActivationType::F16 => self.scratch(ggml_type::F16, [len.next_multiple_of(8) + 8, ne1, ne2, ne3]),
        };
        let can_fuse =
            n_elements <= MAX_FUSED_QUANTIZE && self.quantizable.is_some_and(|last| are_same_f32(last, source));
        let call = Call::new("convert_activations.c").reads_rows("SOURCE", source);
        let call = match ty {
            ActivationType::Int8 if can_fuse => self.calls.pop()?.writes_raw("AS_INT8", copy),
            ActivationType::Int8 => {
                call.writes_raw("AS_INT8", copy).items(n_elements / 32).only_if(n_elements < 1 << 31)
            }
            ActivationType::F16 => {
                call.writes_raw("AS_F16", copy).groups(source.n_rows(), self.threads_for_row(len / 4))
            }
        };
        self.push(call)?;
        self.converted.push(ConvertedActivations { source, ty, copy });
        Some(copy)
    }
}

/// Whether two views list the same F32 values in the same order, whatever their shapes.
fn are_same_f32(a: View, b: View) -> bool {
    [a, b].iter().all(|view| view.is_contiguous() && view.ty == ggml_type::F32 && view.n_elements() < 1 << 31)
        && a.bytes() == b.bytes()
}
