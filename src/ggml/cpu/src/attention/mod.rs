//! `FLASH_ATTN_EXT`.
//!
//! Cells are taken in *segments* of a fixed length. A query's softmax over each segment is computed by itself, and the
//! segments are merged in order. So the result has the same bits whether one thread walks the segments for a block of
//! a prompt, or many threads share them out for a single token.

mod plain;
mod segment;
#[cfg(test)]
mod tests;
pub mod unfused;

use std::ops::Range;
use std::sync::{Mutex, PoisonError};

use ggml_abi::{Tensor, ggml_type};
use ggml_simd::Kernels;
use segment::{Desk, SEGMENT};

use crate::array::{Array, Results};
use crate::machine::kernels;
use crate::matmul::Format;
use crate::threads::Workers;

/// Queries that read a segment together: enough to make unpacking it negligible.
const MOST_QUERIES: usize = 192;
/// Up to this many queries to a block, attention is bound by reading the cells.
const FEW_QUERIES: usize = 24;
/// The most memory for the results of segments that wait to be merged.
const MOST_PARTIAL_BYTES: usize = 64 << 20;

pub fn supports(node: Tensor) -> bool {
    let [Some(queries), Some(keys), Some(values), mask, sinks, ..] = node.src_slots() else { return false };
    [queries, values].iter().all(|tensor| ggml_quant::can_decode(tensor.ty()))
        && Format::new(keys.ty(), kernels()).is_some()
        && [keys, values].iter().all(|tensor| tensor.is_contiguous_rows())
        && mask.is_none_or(|mask| mask.ty() == ggml_type::F16 && mask.is_contiguous_rows())
        && sinks.is_none_or(|sinks| sinks.ty() == ggml_type::F32)
        && node.is_contiguous()
}

/// # Safety
/// The node must be [supported](supports), with its operands computed in host memory that its result does not share.
pub unsafe fn compute(node: Tensor, is_plain: bool, workers: &Workers) {
    // SAFETY: the caller's promise.
    let (sources, results) =
        unsafe { (node.src_slots().map(|src| src.map(|src| Array::new(src))), Results::new(node)) };
    let [Some(queries), Some(keys), Some(values), mask, sinks, cell_rows, ..] = sources else {
        panic!("attention has queries, keys and values");
    };
    let [scale, max_bias, softcap] = node.params(0);
    let attention = Attention { queries, keys, values, mask, sinks, cell_rows, scale, max_bias, softcap };
    if is_plain {
        plain::attend(&attention, kernels(), results, workers)
    } else {
        attention.attend(kernels(), results, workers)
    }
}

#[derive(Clone, Copy)]
struct Attention<'a> {
    /// Values, tokens, heads, slices.
    queries: Array<'a>,
    /// Values, rows, heads, slices. Neighbouring heads and slices of the queries may share one.
    keys: Array<'a>,
    values: Array<'a>,
    /// Cells, tokens, heads, slices. Heads and slices repeat.
    mask: Option<Array<'a>>,
    /// For each head, a score that takes part in the softmax and has no value.
    sinks: Option<Array<'a>>,
    /// For each cell of each slice, its row of the keys and values; negative for padding.
    cell_rows: Option<Array<'a>>,
    scale: f32,
    max_bias: f32,
    softcap: f32,
}

/// Queries that read the same keys and values.
#[derive(Clone)]
struct Block {
    tokens: Range<usize>,
    heads: Range<usize>,
    slice: usize,
}

impl Block {
    fn len(&self) -> usize {
        self.tokens.len() * self.heads.len()
    }

    /// Each query's token, head and slice.
    fn queries(&self) -> impl Iterator<Item = [usize; 3]> {
        self.tokens.clone().flat_map(move |token| self.heads.clone().map(move |head| [token, head, self.slice]))
    }
}

impl<'a> Attention<'a> {
    fn cells(&self) -> usize {
        self.cell_rows.map_or(self.keys.ne[1], |rows| rows.ne[0])
    }

    /// The row of a cell, unless it is padding.
    fn row_of(&self, cell: usize, slice: usize) -> Option<usize> {
        self.cell_rows.map_or(Some(cell), |rows| rows.integer(cell, [slice, 0, 0]).try_into().ok())
    }

    /// The keys or the values that a head of a slice reads.
    fn rows_for(&self, array: &Array<'a>, head: usize, slice: usize) -> &'a [u8] {
        array.starting_at([0, head / (self.queries.ne[2] / array.ne[2]), slice / (self.queries.ne[3] / array.ne[3])])
    }

    fn mask_for(&self, [token, head, slice]: [usize; 3]) -> Option<&'a [u8]> {
        self.mask.map(|mask| mask.starting_at([token, head % mask.ne[2], slice % mask.ne[3]]))
    }

    fn sink_for(&self, head: usize) -> Option<f32> {
        self.sinks.map(|sinks| f32::from_bits(sinks.integer(head, [0; 3]) as u32))
    }

    /// What a head multiplies the mask by.
    fn slope(&self, head: usize) -> f32 {
        crate::ops::norm::alibi_slope(self.max_bias, head, self.queries.ne[2])
    }

    /// The result's row for a query: heads come before tokens there.
    fn result_row(&self, [token, head, slice]: [usize; 3]) -> usize {
        (slice * self.queries.ne[1] + token) * self.queries.ne[2] + head
    }

    /// A block's queries share their values, each with a weight of 0 for those that are masked from it. That does not
    /// hide NaN or infinity, so a query that got NaN is computed again in a block of its own, which skips such cells.
    fn attend(&self, kernels: &Kernels, results: Results, workers: &Workers) {
        let doubtful = self.attend_in_blocks(kernels, results, workers);
        if doubtful.is_empty() {
            return;
        }
        workers.for_each(doubtful.len(), self.cells() * self.values.ne[0] / 4, |indices, scratch| {
            let (mut desk, [partial, total]) = Desk::new(self, kernels, 1, scratch);
            for &query @ [token, head, slice] in &doubtful[indices] {
                let block = Block { tokens: token..token + 1, heads: head..head + 1, slice };
                self.walk_segments(&mut desk, &block, partial, total);
                // SAFETY: each query is listed once, and the results overlap no operand.
                unsafe { self.write_result(results, query, total) };
            }
        });
    }

    /// Merges a block's partials over all segments into `totals`.
    fn walk_segments(&self, desk: &mut Desk, block: &Block, partials: &mut [f32], totals: &mut [f32]) {
        desk.take_queries(block);
        segment::clear(self, totals);
        for segment in 0..self.cells().div_ceil(SEGMENT) {
            desk.attend(block, segment, partials, false);
            segment::merge(self, &partials[..block.len() * segment::partial_len(self)], totals);
        }
    }

    /// # Safety
    /// No other thread may be using the query's row of the results, and they must overlap no operand.
    unsafe fn write_result(&self, results: Results, query: [usize; 3], total: &mut [f32]) {
        let values = segment::finish(total, self.sink_for(query[1]));
        // SAFETY: the row is this thread's, as required above.
        unsafe { results.write(self.result_row(query), 0, &values[..self.values.ne[0]]) };
    }

    /// Returns the queries whose NaN may have come from a cell that only their neighbours see.
    fn attend_in_blocks(&self, kernels: &Kernels, results: Results, workers: &Workers) -> Vec<[usize; 3]> {
        let [key_len, tokens, heads, slices] = self.queries.ne;
        let shares_a_head =
            |group: &usize| [self.keys, self.values].iter().all(|kv| (heads / kv.ne[2]).is_multiple_of(*group));
        let group = (1..=heads).rev().find(shares_a_head).unwrap_or(1);
        let (groups, wanted_items) = (heads / group * slices, 4 * workers.threads());
        let runs = wanted_items.div_ceil(groups).min(tokens * group / FEW_QUERIES);
        let runs = runs.max((tokens * group).div_ceil(MOST_QUERIES)).clamp(1, tokens);
        // Runs of tokens come innermost, so that each thread's share has early and late ones: causal masks make
        // their costs differ.
        let block = |index: usize| {
            let (run, first_head) = (index % runs, index / runs * group);
            let tokens = tokens * run / runs..tokens * (run + 1) / runs;
            Block { tokens, heads: first_head % heads..first_head % heads + group, slice: first_head / heads }
        };
        let (blocks, queries) = (groups * runs, tokens.div_ceil(runs) * group);
        let segments = self.cells().div_ceil(SEGMENT);
        let segment_nanos = SEGMENT * (key_len + self.values.ne[0]) * (queries + 4) / 48;
        let doubtful = Mutex::new(Vec::new());
        let finish = |block: &Block, totals: &mut [f32]| {
            for (query, total) in block.queries().zip(totals.chunks_exact_mut(segment::partial_len(self))) {
                if segment::has_nan_values(total) {
                    doubtful.lock().unwrap_or_else(PoisonError::into_inner).push(query);
                }
                // SAFETY: each query belongs to one block, and the results overlap no operand.
                unsafe { self.write_result(results, query, total) };
            }
        };

        let partials_len = queries * segment::partial_len(self);
        let is_split = segments > 1
            && (queries <= FEW_QUERIES || blocks < wanted_items)
            && 4 * partials_len * blocks * segments <= MOST_PARTIAL_BYTES;
        if !is_split {
            workers.for_each(blocks, segment_nanos * segments, |indices, scratch| {
                let (mut desk, [partials, totals]) = Desk::new(self, kernels, queries, scratch);
                for block in indices.map(block) {
                    self.walk_segments(&mut desk, &block, partials, totals);
                    finish(&block, totals);
                }
            });
            return doubtful.into_inner().unwrap_or_else(PoisonError::into_inner);
        }
        workers.with_shared(|shared| {
            let [partials] = shared.slices([partials_len * blocks * segments]);
            // A slice's heads come innermost, since their cells lie side by side.
            let per_slice = blocks / slices;
            workers.for_each_chunk(partials, partials_len, segment_nanos, |item, partials, scratch| {
                let (mut desk, _) = Desk::new(self, kernels, queries, scratch);
                let block = block(item / (per_slice * segments) * per_slice + item % per_slice);
                desk.take_queries(&block);
                desk.attend(&block, item / per_slice % segments, partials, runs == 1);
            });
            workers.for_each(blocks, segments * partials_len / 2, |indices, scratch| {
                let [totals] = scratch.slices([partials_len]);
                for (index, block) in indices.map(|index| (index, block(index))) {
                    segment::clear(self, totals);
                    for segment in 0..segments {
                        let item = (index / per_slice * segments + segment) * per_slice + index % per_slice;
                        segment::merge(
                            self,
                            &partials[item * partials_len..][..block.len() * segment::partial_len(self)],
                            totals,
                        );
                    }
                    finish(&block, totals);
                }
            });
        });
        doubtful.into_inner().unwrap_or_else(PoisonError::into_inner)
    }
}
