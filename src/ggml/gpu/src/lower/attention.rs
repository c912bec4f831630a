//! Flash attention, and the operators that make it sparse.

use ggml_abi::{Tensor, ggml_type};

use super::Lowering;
use super::formula::Output;
use crate::launch::Call;
use crate::view::View;

const THREADS: usize = 128;
/// A split is a whole number of either kernel's rounds.
const ROUND: usize = 128;
const LONGEST_HEAD: usize = 1024;

impl Lowering<'_> {
    /// The kernel for `queries` that share their cells, and how many of them a group takes.
    fn attention_kernel(&self, queries: usize, key_len: usize, value_len: usize) -> Option<(Call, usize)> {
        let limits = self.limits;
        if let Some(matrix) = limits.matrix.filter(|_| queries > 8 && !self.is_invariant) {
            let fits = |&(block, strip): &(usize, usize)| {
                let halves = block * (key_len.next_multiple_of(strip) + 8) + 64 * (strip + 8) + block * 72;
                2 * halves + 4 * block * 68 + 512 <= limits.shared_bytes
                    && THREADS / block <= limits.subgroup
                    && block * value_len <= 64 * THREADS
                    && (block == 16 || queries > 16)
            };
            if let Some((block, strip)) = [(32, 64), (32, 32), (16, 64), (16, 32)].into_iter().find(fits) {
                return Some((Call::new("attention_tiles.c").on_matrix_unit(matrix).constant("STRIP", strip), block));
            }
        }
        let fits = |block: &usize| 4 * block * key_len.next_multiple_of(8) + 40 * THREADS <= limits.shared_bytes;
        let block = [8, 4, 2, 1].into_iter().filter(fits).find(|&block| block < 2 * queries)?;
        Some((Call::new("attention_few.c"), block))
    }

    pub(super) fn attention(&mut self, node: Tensor, result: View) -> Option<()> {
        let [queries, keys, values] = self.operands(node)?;
        let [mask, sinks, cell_rows] = [self.optional(node, 3)?, self.optional(node, 4)?, self.optional(node, 5)?];
        let ([key_len, tokens, heads, slices], value_len) = (queries.ne, values.ne[0]);
        let shares_a_head =
            |count: &usize| [keys, values].iter().all(|all| (heads / all.ne[2].max(1)).is_multiple_of(*count));
        let sharing = (1..=heads).rev().find(shares_a_head)?;
        let (call, block) = self.attention_kernel(tokens * sharing, key_len, value_len)?;

        // Too few groups to fill the device split the cells among more.
        let groups = (tokens * sharing).div_ceil(block) * (heads / sharing) * slices;
        let cells = cell_rows.map_or(keys.ne[1], |rows| rows.ne[0]).max(1);
        let wanted = if self.is_invariant { 1 } else { (2 * self.limits.cores / groups).max(1) };
        let cells_each = cells.div_ceil(wanted).next_multiple_of(ROUND);
        let splits = cells.div_ceil(cells_each);
        let partials = (splits > 1).then(|| self.scratch(ggml_type::F32, [value_len + 2, splits, result.rows(), 1]));

        let call = call
            .reads_rows("QUERIES", queries)
            .reads_rows("KEYS", keys)
            .reads_rows("VALUES", values)
            .may_read("MASK", mask, ggml_type::F16)
            .may_read("SINKS", sinks, ggml_type::F32)
            .may_read("CELL_ROWS", cell_rows, ggml_type::I32)
            .writes("RESULT", result)
            .constant("KEY_LEN", key_len)
            .constant("VALUE_LEN", value_len)
            .constant("BLOCK", block)
            .count("sharing", sharing)
            .count("cells_each", cells_each)
            .number("scale", node.param(0))
            .number("max_bias", node.param(1))
            .number("softcap", node.param(2))
            .groups(groups * splits, THREADS)
            .only_if(key_len > 0 && key_len.max(value_len) <= LONGEST_HEAD);
        let Some(partials) = partials else { return self.push(call.may_read("PARTIALS", None, ggml_type::F32)) };
        self.push(call.writes("PARTIALS", partials))?;
        let merge = Call::new("attention_merge.c").reads("PARTIALS", partials).may_read("SINKS", sinks, ggml_type::F32);
        self.each_element(merge, &Output::plain(result))
    }

    pub(super) fn index_cells(&mut self, node: Tensor, output: &Output) -> Option<()> {
        let [queries, keys, weights, mask] = self.operands(node)?;
        let call = Call::new("sparse.c").flag("INDEX_CELLS").constant("EIGHTS", keys.ne[0].div_ceil(8));
        let call = call.reads_rows("QUERIES", queries).reads_rows("KEYS", keys).reads("WEIGHTS", weights);
        self.each_element(call.reads("MASK", mask).only_if((1..=LONGEST_HEAD).contains(&keys.ne[0])), output)
    }

    pub(super) fn mask_all_but_picked(&mut self, node: Tensor, result: View) -> Option<()> {
        let [mask, picks] = self.operands(node)?;
        let [scores, blocks, extras] = [self.optional(node, 2)?, self.optional(node, 3)?, self.optional(node, 4)?];
        let restore = |picks: View, scores: Option<View>, blocks: Option<View>| {
            let choices = blocks.map(|blocks| blocks.ne[1]).or(scores.map(|scores| scores.ne[0]));
            let call = Call::new("sparse.c").reads("MASK", mask).reads_indices("PICKS", picks).writes("RESULT", result);
            let call = call.may_read("SCORES", scores, ggml_type::F32).may_read("BLOCKS", blocks, ggml_type::I32);
            call.count("choices", choices.unwrap_or(mask.ne[0]))
                .items(picks.len() * blocks.map_or(1, |blocks| blocks.ne[0]))
        };
        self.evaluate(&Output::filled(result, f32::NEG_INFINITY))?;
        self.push(restore(picks, scores, blocks))?;
        extras.map_or(Some(()), |extras| self.push(restore(extras, None, None)))
    }
}
