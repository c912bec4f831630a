//! Flash attention: `FLASH_ATTN_EXT`.
//!
//! KV cells are taken in *segments* of a fixed length. A query's softmax over each segment is computed by itself, and
//! the segments are merged in order. So the result has the same bits whether one thread walks the segments for a block
//! of queries, as in prefill, or many threads share them out, as in decode.

mod plain;
mod segment;
#[cfg(test)]
mod tests;
pub mod unfused;

use std::ops::Range;
use std::sync::{Mutex, PoisonError};

use ggml_abi::{Tensor, ggml_type};
use ggml_ops::FlashAttnExt;
use ggml_simd::Kernels;
use segment::{SEGMENT, Workspace};

use crate::isa::kernels;
use crate::mul_mat::Format;
use crate::output::Output;
use crate::threads::Workers;
use crate::view::{RowIndex, View};

/// Queries that read a segment together: enough to make unpacking it negligible.
const MAX_QUERIES: usize = 192;
/// Up to this many queries to a block, attention is bound by reading the KV cache.
const FEW_QUERIES: usize = 24;
/// The most memory for the results of segments that wait to be merged.
const MAX_PARTIAL_BYTES: usize = 64 << 20;

pub fn supports(node: Tensor, op: &FlashAttnExt<Tensor>) -> bool {
    let FlashAttnExt { q: queries, k: keys, v: values, mask, sinks, .. } = *op;
    [queries, values].iter().all(|tensor| ggml_quant::can_decode(tensor.ty()))
        && Format::new(keys.ty(), kernels()).is_some()
        && [keys, values].iter().all(|tensor| tensor.is_contiguous_rows())
        && mask.is_none_or(|mask| mask.ty() == ggml_type::F16 && mask.is_contiguous_rows())
        && sinks.is_none_or(|sinks| sinks.ty() == ggml_type::F32)
        && node.is_contiguous()
}

/// # Safety
/// The node must be [supported](supports), with its operands computed in host memory that its result does not share.
pub unsafe fn compute(node: Tensor, use_ref: bool, workers: &Workers) {
    let op = FlashAttnExt::decode(node).expect("a supported node decodes");
    // SAFETY: the caller has promised that the sources are in host memory, and that the result lies apart from them.
    let view = |source| unsafe { View::new(source) };
    let attention = Attention {
        queries: view(op.q),
        keys: view(op.k),
        values: view(op.v),
        mask: op.mask.map(view),
        sinks: op.sinks.map(view),
        kv_rows: op.kv_rows.map(view),
        scale: op.scale,
        max_bias: op.max_bias,
        logit_softcap: op.logit_softcap,
    };
    // SAFETY: a supported node's result is contiguous `f32`, and the caller has promised that it is in host memory.
    let output = unsafe { Output::new(node) };
    if use_ref {
        plain::attend(&attention, kernels(), output, workers)
    } else {
        attention.attend(kernels(), output, workers)
    }
}

#[derive(Clone, Copy)]
struct Attention<'a> {
    /// `[head_dim, n_tokens, n_head, n_seqs]`.
    queries: View<'a>,
    /// `[head_dim, n_kv, n_head_kv, n_seqs or 1]`, like the values. Under GQA, neighbouring query heads share a KV
    /// head.
    keys: View<'a>,
    values: View<'a>,
    /// `[n_kv, n_tokens]`, broadcast over the heads and sequences.
    mask: Option<View<'a>>,
    /// For each head, a score that takes part in the softmax and has no value.
    sinks: Option<View<'a>>,
    /// For each cell of each sequence, its row of the keys and values; negative for padding.
    kv_rows: Option<View<'a>>,
    scale: f32,
    max_bias: f32,
    logit_softcap: f32,
}

/// Queries that read the same keys and values: some tokens, in the heads of one GQA group.
#[derive(Clone)]
struct QueryBlock {
    tokens: Range<usize>,
    heads: Range<usize>,
    seq: usize,
}

impl QueryBlock {
    fn len(&self) -> usize {
        self.tokens.len() * self.heads.len()
    }

    /// Each query's token, head and sequence.
    fn queries(&self) -> impl Iterator<Item = RowIndex> {
        self.tokens.clone().flat_map(move |token| self.heads.clone().map(move |head| [token, head, self.seq]))
    }
}

impl<'a> Attention<'a> {
    fn n_kv(&self) -> usize {
        self.kv_rows.map_or(self.keys.ne[1], |rows| rows.ne[0])
    }

    /// The row of a cell, unless it is padding.
    fn row_of(&self, cell: usize, seq: usize) -> Option<usize> {
        self.kv_rows.map_or(Some(cell), |rows| rows.i32_at(cell, [seq, 0, 0]).try_into().ok())
    }

    /// The first row of the keys or the values that a query head of a sequence reads. This is where GQA maps heads.
    fn first_kv_row(&self, kv: &View, head: usize, seq: usize) -> RowIndex {
        [0, head / (self.queries.ne[2] / kv.ne[2]), seq / (self.queries.ne[3] / kv.ne[3])]
    }

    fn rows_for(&self, kv: &View<'a>, head: usize, seq: usize) -> &'a [u8] {
        kv.bytes_from(self.first_kv_row(kv, head, seq))
    }

    fn mask_for(&self, [token, head, seq]: RowIndex) -> Option<&'a [u8]> {
        self.mask.map(|mask| mask.bytes_from([token, head % mask.ne[2], seq % mask.ne[3]]))
    }

    fn sink_for(&self, head: usize) -> Option<f32> {
        self.sinks.map(|sinks| sinks.row([0; 3]).float(head))
    }

    /// ALiBi's slope, which a head multiplies the mask by.
    fn slope(&self, head: usize) -> f32 {
        crate::ops::norm::alibi_slope(self.max_bias, head, self.queries.ne[2])
    }

    /// The result's row for a query: heads come before tokens there.
    fn result_row(&self, [token, head, seq]: RowIndex) -> usize {
        (seq * self.queries.ne[1] + token) * self.queries.ne[2] + head
    }

    /// A block's queries share their values, each with a weight of 0 for those that are masked from it. That does not
    /// hide NaN or infinity, so a query that got NaN is computed again in a block of its own, which skips such cells.
    fn attend(&self, kernels: &Kernels, output: Output, workers: &Workers) {
        let nan_queries = self.attend_in_blocks(kernels, output, workers);
        if nan_queries.is_empty() {
            return;
        }
        workers.for_each(nan_queries.len(), self.n_kv() * self.values.ne[0] / 4, |indices, scratch| {
            let (mut workspace, [partial, total]) = Workspace::new(self, kernels, 1, scratch);
            for &query @ [token, head, seq] in &nan_queries[indices] {
                let block = QueryBlock { tokens: token..token + 1, heads: head..head + 1, seq };
                self.walk_segments(&mut workspace, &block, partial, total);
                // SAFETY: each query is listed once, and the results overlap no operand.
                unsafe { self.write_result(output, query, total) };
            }
        });
    }

    /// Merges a block's partials over all segments into `totals`.
    fn walk_segments(&self, workspace: &mut Workspace, block: &QueryBlock, partials: &mut [f32], totals: &mut [f32]) {
        workspace.prepare_queries(block);
        segment::clear(self, totals);
        for segment in 0..self.n_kv().div_ceil(SEGMENT) {
            workspace.attend(block, segment, partials, false);
            segment::merge(self, &partials[..block.len() * segment::partial_len(self)], totals);
        }
    }

    /// # Safety
    /// No other thread may be using the query's row of the results, and they must overlap no operand.
    unsafe fn write_result(&self, output: Output, query: RowIndex, total: &mut [f32]) {
        let values = segment::finish(total, self.sink_for(query[1]));
        // SAFETY: the row is this thread's, as required above.
        unsafe { output.write(self.result_row(query), 0, &values[..self.values.ne[0]]) };
    }

    /// Returns the queries whose NaN may have come from a cell that only their neighbours see.
    fn attend_in_blocks(&self, kernels: &Kernels, output: Output, workers: &Workers) -> Vec<RowIndex> {
        let [head_dim, n_tokens, n_head, n_seqs] = self.queries.ne;
        // The size of a GQA group. The keys and the values may differ in their numbers of heads.
        let shares_a_kv_head =
            |size: &usize| [&self.keys, &self.values].iter().all(|kv| (n_head / kv.ne[2]).is_multiple_of(*size));
        let group_size = (1..=n_head).rev().find(shares_a_kv_head).unwrap_or(1);
        let n_groups = n_head / group_size * n_seqs;
        let wanted_items = 4 * workers.n_threads();
        let n_runs = wanted_items.div_ceil(n_groups).min(n_tokens * group_size / FEW_QUERIES);
        let n_runs = n_runs.max((n_tokens * group_size).div_ceil(MAX_QUERIES)).clamp(1, n_tokens);
        // Runs of tokens come innermost, so that each thread's share has early and late ones: causal masks make
        // their costs differ.
        let block = |index: usize| {
            let run = index % n_runs;
            let first_head = index / n_runs * group_size;
            QueryBlock {
                tokens: n_tokens * run / n_runs..n_tokens * (run + 1) / n_runs,
                heads: first_head % n_head..first_head % n_head + group_size,
                seq: first_head / n_head,
            }
        };
        let n_blocks = n_groups * n_runs;
        let queries = n_tokens.div_ceil(n_runs) * group_size;
        let n_segments = self.n_kv().div_ceil(SEGMENT);
        let segment_nanos = SEGMENT * (head_dim + self.values.ne[0]) * (queries + 4) / 48;
        let nan_queries = Mutex::new(Vec::new());
        let finish = |block: &QueryBlock, totals: &mut [f32]| {
            for (query, total) in block.queries().zip(totals.chunks_exact_mut(segment::partial_len(self))) {
                if segment::has_nan_values(total) {
                    nan_queries.lock().unwrap_or_else(PoisonError::into_inner).push(query);
                }
                // SAFETY: each query belongs to one block, and the results overlap no operand.
                unsafe { self.write_result(output, query, total) };
            }
        };

        let partials_len = queries * segment::partial_len(self);
        // Decode has too few blocks to keep the threads busy, so there the segments are shared out too.
        let is_split = n_segments > 1
            && (queries <= FEW_QUERIES || n_blocks < wanted_items)
            && 4 * partials_len * n_blocks * n_segments <= MAX_PARTIAL_BYTES;
        if !is_split {
            workers.for_each(n_blocks, segment_nanos * n_segments, |indices, scratch| {
                let (mut workspace, [partials, totals]) = Workspace::new(self, kernels, queries, scratch);
                for block in indices.map(block) {
                    self.walk_segments(&mut workspace, &block, partials, totals);
                    finish(&block, totals);
                }
            });
            return nan_queries.into_inner().unwrap_or_else(PoisonError::into_inner);
        }
        workers.with_shared(|shared| {
            let [partials] = shared.slices([partials_len * n_blocks * n_segments]);
            // A sequence's heads come innermost, since their cells lie side by side.
            let per_seq = n_blocks / n_seqs;
            workers.for_each_chunk(partials, partials_len, segment_nanos, |item, partials, scratch| {
                let (mut workspace, _) = Workspace::new(self, kernels, queries, scratch);
                let block = block(item / (per_seq * n_segments) * per_seq + item % per_seq);
                workspace.prepare_queries(&block);
                workspace.attend(&block, item / per_seq % n_segments, partials, n_runs == 1);
            });
            workers.for_each(n_blocks, n_segments * partials_len / 2, |indices, scratch| {
                let [totals] = scratch.slices([partials_len]);
                for (index, block) in indices.map(|index| (index, block(index))) {
                    segment::clear(self, totals);
                    for segment in 0..n_segments {
                        let item = (index / per_seq * n_segments + segment) * per_seq + index % per_seq;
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
        nan_queries.into_inner().unwrap_or_else(PoisonError::into_inner)
    }
}
