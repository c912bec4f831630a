//! Matrix products.

use ggml_abi::{Tensor, ggml_op, ggml_prec, ggml_type};

use super::formula::Output;
use super::{Lowering, Target};
use crate::launch::Call;
use crate::view::View;

/// Up to this many tokens, a product is bound by reading its weights.
const FEW_TOKENS: usize = 8;
/// Up to here a launch that only rounds tokens costs more than the idle threads of a kernel that does so on the side.
const MOST_FUSED_VALUES: usize = 1 << 18;
/// What `store_token_group` makes of 32 values.
const TOKEN_GROUP_BYTES: usize = 48;

/// What tokens are converted to.
#[derive(Clone, Copy, PartialEq)]
pub enum Form {
    Bytes,
    Halves,
}

pub struct Product {
    pub weights: View,
    /// A second matrix like the first, whose results are the formula's `partner`.
    pub gates: Option<View>,
    pub tokens: View,
    pub ids: Option<View>,
    /// The least precision that tokens may be rounded to.
    pub precision: ggml_prec,
}

fn precision(node: Tensor) -> ggml_prec {
    node.enum_param(3).unwrap_or(ggml_prec::UNDEFINED)
}

/// Whether each matrix has too few tokens to fill a tile. `experts` is their number, if ids choose among them.
fn has_few_tokens([_, n1, n2, _]: [usize; 4], experts: Option<usize>) -> bool {
    experts.map_or(n1 <= FEW_TOKENS, |experts| n2 <= FEW_TOKENS || n1 * n2 <= 2 * experts)
}

/// Whether 32 weights share their scale. With more scales, applying them costs what a product of bytes saves.
fn has_a_scale_for_each_group(ty: ggml_type) -> bool {
    use ggml_type::*;
    ty.is_quantized() && !matches!(ty, Q2_K | Q3_K | Q6_K | IQ1_M | IQ2_XS | IQ2_S | NVFP4)
}

/// Whether a decoder's runs may have an offset.
fn has_offsets(ty: ggml_type) -> bool {
    use ggml_type::*;
    !matches!(ty, Q8_0 | IQ4_NL | IQ4_XS | MXFP4 | IQ2_XXS | IQ3_XXS | IQ3_S)
}

/// Whether two nodes are products that one launch can compute side by side.
pub fn can_pair(a: Tensor, b: Tensor, target: &Target) -> bool {
    let (Some(weights), Some(gates)) = (a.src(0), b.src(0)) else { return false };
    matches!(a.op(), ggml_op::MUL_MAT | ggml_op::MUL_MAT_ID)
        && (a.op(), a.src(1), a.src(2), precision(a)) == (b.op(), b.src(1), b.src(2), precision(b))
        && weights.same_layout(gates)
        && (target.is_invariant || has_few_tokens(a.ne(), a.src(2).map(|_| weights.ne()[2])))
}

impl Lowering<'_> {
    pub(super) fn product(&mut self, node: Tensor, gates: Option<Tensor>, output: &Output) -> Option<()> {
        let [weights, tokens] = self.operands(node)?;
        let gates = gates.map_or(Some(None), |gates| self.view(gates).map(Some))?;
        self.multiply(
            &Product { weights, gates, tokens, ids: self.optional(node, 2)?, precision: precision(node) },
            output,
        )
    }

    /// The product of the operands' transposes.
    pub(super) fn outer_product(&mut self, node: Tensor, output: &Output) -> Option<()> {
        let [mut left, right] = self.operands(node)?;
        if left.ty.is_quantized() {
            left = self.as_floats(left)?;
        }
        let [weights, tokens] = [left, right].map(|view| view.permuted([1, 0, 2, 3]));
        self.multiply(&Product { weights, gates: None, tokens, ids: None, precision: ggml_prec::F32 }, output)
    }

    pub(super) fn solve(&mut self, node: Tensor, result: View) -> Option<()> {
        let [factors, sides] = self.operands(node)?;
        let call = Call::new("solve.c").reads("FACTORS", factors).reads("SIDES", sides).writes("RESULT", result);
        self.push(call.items(result.len() / result.ne[1]))
    }

    pub(super) fn multiply(&mut self, product: &Product, output: &Output) -> Option<()> {
        if self.is_invariant || has_few_tokens(output.view.ne, product.ids.map(|_| product.weights.ne[2])) {
            self.multiply_vectors(product, output)
        } else {
            self.multiply_tiles(product, output)
        }
    }

    fn multiply_vectors(&mut self, product: &Product, output: &Output) -> Option<()> {
        const THREADS: usize = 128;
        let &Product { weights, gates, tokens, ids, precision } = product;
        let [rows, n1, n2, n3] = output.view.ne;
        let in_integers =
            weights.ty.is_quantized() && !matches!(precision, ggml_prec::F32 | ggml_prec::BF16 | ggml_prec::F16);
        let steps = weights.ne[0].div_ceil(if in_integers { 32 } else { 8 });
        let team = steps.next_power_of_two().max(8).min(self.limits.subgroup);
        let columns = if ids.is_some() { 1 } else { n1.min(FEW_TOKENS).next_power_of_two() };
        // More rows share the tokens' loads, but there must be groups enough to keep the memory busy.
        let is_tall = rows * n2 * n3 >= 64 * self.limits.cores;
        let team_rows = (if is_tall { 4 } else { 2 }) / (1 + usize::from(gates.is_some()));
        let groups = rows.div_ceil(THREADS / team * team_rows) * n1.div_ceil(columns) * n2 * n3;

        let mut call = output.attach(Call::new("vector_product.c")).reads_rows("WEIGHTS", weights);
        call = match in_integers {
            true => call.flag("IN_INTEGERS").reads_raw("TOKENS", self.converted(tokens, Form::Bytes)?),
            false => call.reads_rows("TOKENS", tokens),
        };
        call = gates.into_iter().fold(call, |call, gates| call.reads_rows("GATES", gates));
        call = ids.into_iter().fold(call, |call, ids| call.reads_indices("IDS", ids));
        call = call.constant("TEAM", team).constant("ROWS", team_rows).constant("COLUMNS", columns);
        self.push(call.count("steps", steps).groups(groups, THREADS))
    }

    /// How many subgroups lie along the rows of a tile, if the matrix unit can compute one of that side.
    fn subgroups_across(&self, tile: usize) -> Option<usize> {
        let ([m, n, _], subgroups) = (self.limits.matrix?, 2 * tile / self.limits.subgroup);
        let across = (subgroups / 2).clamp(1, tile / n);
        let shared_bytes = 2 * tile * 80 + 4 * subgroups * m * n;
        (subgroups / across <= tile / m && shared_bytes <= self.limits.shared_bytes).then_some(across)
    }

    fn multiply_tiles(&mut self, product: &Product, output: &Output) -> Option<()> {
        let &Product { weights, gates: None, mut tokens, ids, precision } = product else { return None };
        let [rows, n1, n2, n3] = output.view.ne;
        let tiles = |tile: usize| match ids {
            Some(_) => rows.div_ceil(tile) * (weights.ne[2] + 1),
            None => rows.div_ceil(tile) * n1.div_ceil(tile) * n2 * n3,
        };
        let takes_halves = weights.ty != ggml_type::F32 && !matches!(precision, ggml_prec::F32 | ggml_prec::BF16);
        let is_large = ids.is_none() && n1 > 64 && tiles(128) >= self.limits.cores;
        let sides = [128, 64].into_iter().filter(|&tile| takes_halves && (is_large || tile == 64));
        let layout = sides.into_iter().find_map(|tile| Some((tile, self.subgroups_across(tile)?)));

        let mut call = output.attach(Call::new("tile_product.c"));
        let in_integers = layout.is_some()
            && self.limits.multiplies_bytes
            && has_a_scale_for_each_group(weights.ty)
            && precision != ggml_prec::F16;
        if let Some((_, across)) = layout {
            tokens = self.converted(tokens, if in_integers { Form::Bytes } else { Form::Halves })?;
            call = call.on_matrix_unit(self.limits.matrix?).constant("ACROSS", across);
        }
        if let Some(ids) = ids {
            let [members, bounds] = self.group_by_expert(ids, weights.ne[2])?;
            call = call.reads_indices("MEMBERS", members).reads_indices("BOUNDS", bounds);
        }
        let tile = layout.map_or(64, |(tile, _)| tile);
        call = call.reads_rows("WEIGHTS", weights).constant("TILE", tile);
        call = match in_integers {
            true => call.flag("IN_INTEGERS").define("HAS_OFFSETS", has_offsets(weights.ty)).reads_raw("TOKENS", tokens),
            false => call.reads_rows("TOKENS", tokens),
        };
        self.push(call.groups(tiles(tile), 2 * tile))
    }

    /// The rows of a result in the order of their experts, and each expert's range of those.
    fn group_by_expert(&mut self, ids: View, experts: usize) -> Option<[View; 2]> {
        let [members, bounds] =
            [[ids.len(), 1, 1, 1], [2, experts + 1, 1, 1]].map(|ne| self.scratch(ggml_type::I32, ne));
        let call = Call::new("group_by_expert.c").reads_indices("IDS", ids).only_if(ids.len() < 1 << 24);
        self.push(call.writes("MEMBERS", members).writes("BOUNDS", bounds).groups(experts + 1, 256))?;
        Some([members, bounds])
    }

    /// A copy of tokens in a form, which the products that follow share.
    fn converted(&mut self, tokens: View, form: Form) -> Option<View> {
        if let Some(&(.., copy)) = self.converted.iter().find(|known| (known.0, known.1) == (tokens, form)) {
            return Some(copy);
        }
        let [len, n1, n2, n3] = tokens.ne;
        let call = Call::new("tokens.c").reads_rows("SOURCE", tokens);
        let copy = match form {
            Form::Bytes => self.scratch(ggml_type::I8, [len / 32 * TOKEN_GROUP_BYTES, n1, n2, n3]),
            Form::Halves => self.scratch(ggml_type::F16, [len.next_multiple_of(8) + 8, n1, n2, n3]),
        };
        let call = match form {
            Form::Bytes
                if tokens.len() <= MOST_FUSED_VALUES
                    && self.roundable.is_some_and(|result| are_same_floats(result, tokens)) =>
            {
                self.calls.pop()?.writes_raw("QUANTIZED", copy)
            }
            Form::Bytes => call.writes_raw("QUANTIZED", copy).items(tokens.len() / 32).only_if(tokens.len() < 1 << 31),
            Form::Halves => call.writes_raw("HALVES", copy).groups(tokens.rows(), self.threads_for_row(len / 4)),
        };
        self.push(call)?;
        self.converted.push((tokens, form, copy));
        Some(copy)
    }
}

/// Whether two views list the same floats in the same order, whatever their shapes.
fn are_same_floats(a: View, b: View) -> bool {
    [a, b].iter().all(|view| view.is_contiguous() && view.ty == ggml_type::F32 && view.len() < 1 << 31)
        && a.bytes() == b.bytes()
}
