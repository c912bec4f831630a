//! Attention of a block of queries over one segment of cells, and the merging of segments.
//!
//! The scores are a `mul_mat` with the keys as weights, in their own format. Values are widened to `f32` tiles, with
//! one line for each cell, and multiplied by the softmax's weights.
//!
//! A query's *partial* is its weighted sum of values, padded to whole tiles, followed by a trailer with the
//! online softmax's maximum and sum, in a cache line of their own.

use std::ops::Range;

use ggml_abi::{Layout, ggml_type};
use ggml_quant::{Block as _, formats};
use ggml_simd::{
    ACTIVATIONS_PER_READ, Kernels, MulMatKernels, STEP, SoftMaxStats, Strided, StridedMut, TILE_ROWS, WeightFormat,
};
use half::f16;

use super::{Attention, QueryBlock};
use crate::mul_mat::{Format, Staging, Upcoming, Weights};
use crate::ops;
use crate::scratch::Scratch;
use crate::view::View;

pub const SEGMENT: usize = 128;
const TRAILER: usize = 16;
/// Where a trailer has the highest score, and the sum of the weights.
const MAX: usize = 0;
const SUM: usize = 1;
const MASKED: [u8; 2] = f16::NEG_INFINITY.to_le_bytes();

fn padded_head_dim_v(attention: &Attention) -> usize {
    attention.values.ne[0].next_multiple_of(TILE_ROWS)
}

pub fn partial_len(attention: &Attention) -> usize {
    padded_head_dim_v(attention) + TRAILER
}

fn split(partial: &mut [f32]) -> (&mut [f32], &mut [f32]) {
    partial.split_at_mut(partial.len() - TRAILER)
}

fn trailer_of(partial: &mut [f32]) -> &mut [f32] {
    split(partial).1
}

/// Resets partials to those of no cells.
pub fn clear(attention: &Attention, partials: &mut [f32]) {
    partials.fill(0.0);
    for partial in partials.chunks_exact_mut(partial_len(attention)) {
        trailer_of(partial)[MAX] = f32::NEG_INFINITY;
    }
}

/// The factors that bring weights relative to two highest scores to the higher of them.
#[inline(always)]
fn common_scale(a: f32, b: f32) -> (f32, f32) {
    if a >= b { (1.0, (b - a).exp()) } else { ((a - b).exp(), 1.0) }
}

pub fn merge(attention: &Attention, partials: &[f32], totals: &mut [f32]) {
    let len = partial_len(attention);
    vectorized! {
        for (partial, total) in partials.chunks_exact(len).zip(totals.chunks_exact_mut(len)) {
            let (values, trailer) = partial.split_at(len - TRAILER);
            let (total_values, total_trailer) = split(total);
            if trailer[MAX] == f32::NEG_INFINITY {
                continue;
            }
            let (kept, added) = common_scale(total_trailer[MAX], trailer[MAX]);
            total_trailer[MAX] = total_trailer[MAX].max(trailer[MAX]);
            total_trailer[SUM] = total_trailer[SUM] * kept + trailer[SUM] * added;
            let tiles = total_values.as_chunks_mut::<TILE_ROWS>().0;
            for (total, values) in tiles.iter_mut().zip(values.as_chunks::<TILE_ROWS>().0) {
                let values = *values;
                for (total, value) in total.iter_mut().zip(values) {
                    *total = *total * kept + value * added;
                }
            }
        }
    }
}

/// Whether a merged partial has NaN that came from the values, and not from the weights.
pub fn has_nan_values(total: &mut [f32]) -> bool {
    let (values, trailer) = split(total);
    !trailer[SUM].is_nan() && values.iter().fold(false, |found, value| found | value.is_nan())
}

/// Turns the merged partial of all segments into the query's result.
pub fn finish(total: &mut [f32], sink: Option<f32>) -> &[f32] {
    let (values, trailer) = split(total);
    let (kept, added) = sink.map_or((1.0, 0.0), |sink| common_scale(trailer[MAX], sink));
    let factor = if trailer[SUM] == 0.0 { 0.0 } else { kept / (trailer[SUM] * kept + added) };
    for value in values.iter_mut() {
        *value *= factor;
    }
    values
}

/// One thread's working memory.
pub struct Workspace<'a> {
    attention: &'a Attention<'a>,
    kernels: &'a Kernels,
    key_format: Format,
    staging: Staging<'a>,
    prepared_queries: &'a mut [u8],
    /// [`SEGMENT`] for each query.
    scores: &'a mut [f32],
    value_tiles: &'a mut [u8],
    gathered: &'a mut [u8],
    spare: &'a mut [f32],
}

/// The cells of a segment that are not masked for at least one query of a block.
struct Unmasked {
    first_cell: usize,
    is_unmasked: [bool; SEGMENT],
    /// From the start of the first step with such a cell to the last such cell.
    span: Range<usize>,
}

impl<'a> Workspace<'a> {
    /// For blocks of up to `queries`. Also gives room for two sets of their partials.
    pub fn new(
        attention: &'a Attention<'a>,
        kernels: &'a Kernels,
        queries: usize,
        scratch: &'a mut Scratch,
    ) -> (Self, [&'a mut [f32]; 2]) {
        let key_format = Format::new(attention.keys.ty, kernels).expect("the keys' type can be multiplied");
        let head_dim = attention.keys.ne[0];
        let head_dim_v = padded_head_dim_v(attention);
        let longest = 4 * head_dim.max(head_dim_v);
        let partials = 4 * queries * partial_len(attention);
        let [staging, prepared_queries, scores, value_tiles, gathered, spare, first, second] =
            scratch.slices::<u8, 8>([
                Staging::BYTES,
                queries * key_format.activation_bytes(head_dim),
                4 * queries * SEGMENT,
                4 * SEGMENT * head_dim_v,
                SEGMENT * longest,
                longest,
                partials,
                partials,
            ]);
        let [scores, spare, first, second] = [scores, spare, first, second].map(bytemuck::cast_slice_mut);
        let staging = Staging::new(staging);
        (
            Self { attention, kernels, key_format, staging, prepared_queries, scores, value_tiles, gathered, spare },
            [first, second],
        )
    }

    pub fn prepare_queries(&mut self, block: &QueryBlock) {
        let stride = self.key_format.activation_bytes(self.attention.keys.ne[0]);
        for (query, prepared) in block.queries().zip(self.prepared_queries.chunks_exact_mut(stride)) {
            self.key_format.prepare(self.attention.queries.row(query).floats(self.spare), prepared);
        }
    }

    /// Writes the block's partials over a segment. With `prefetches`, the next segment is prefetched meanwhile.
    pub fn attend(&mut self, block: &QueryBlock, segment: usize, partials: &mut [f32], prefetches: bool) {
        let attention = self.attention;
        let partials = &mut partials[..block.len() * partial_len(attention)];
        clear(attention, partials);
        let Some(unmasked) = self.unmasked(block, segment * SEGMENT) else { return };
        let upcoming = |kv| if prefetches { self.upcoming(kv, block, &unmasked) } else { Upcoming::NOTHING };
        let next_keys = upcoming(&attention.keys);
        let next_values = upcoming(&attention.values);
        self.score(block, &unmasked, next_keys);
        self.soft_max(block, &unmasked, partials);
        self.sum_values(block, &unmasked, partials, next_values);
    }

    fn unmasked(&self, block: &QueryBlock, first_cell: usize) -> Option<Unmasked> {
        let attention = self.attention;
        let len = SEGMENT.min(attention.n_kv() - first_cell);
        let mut is_unmasked = [false; SEGMENT];
        match attention.mask {
            None => is_unmasked[..len].fill(true),
            Some(mask) => vectorized! {
                for query in block.queries().step_by(if mask.ne[2] == 1 { block.heads.len() } else { 1 }) {
                    let row = &attention.mask_for(query).unwrap_or_default()[2 * first_cell..][..2 * len];
                    for (is_unmasked, &entry) in is_unmasked.iter_mut().zip(row.as_chunks().0) {
                        *is_unmasked |= u16::from_le_bytes(entry) != u16::from_le_bytes(MASKED);
                    }
                }
            },
        }
        if attention.kv_rows.is_some() {
            for (cell, is_unmasked) in is_unmasked[..len].iter_mut().enumerate() {
                *is_unmasked &= attention.row_of(first_cell + cell, block.seq).is_some();
            }
        }
        let first = is_unmasked.iter().position(|&is_unmasked| is_unmasked)?;
        let last = is_unmasked.iter().rposition(|&is_unmasked| is_unmasked)?;
        Some(Unmasked { first_cell, is_unmasked, span: first / STEP * STEP..last + 1 })
    }

    /// This block's share of the next segment's keys or values. Where heads lie side by side, each fetches a run of
    /// whole cells for all of them.
    fn upcoming(&self, kv: &View, block: &QueryBlock, unmasked: &Unmasked) -> Upcoming {
        let attention = self.attention;
        let next = unmasked.first_cell + SEGMENT;
        if next >= attention.n_kv() || unmasked.span.end != SEGMENT {
            return Upcoming::NOTHING;
        }
        let Some(next_row) = attention.row_of(next, block.seq) else { return Upcoming::NOTHING };
        let len = SEGMENT * kv.ty.row_bytes(kv.ne[0]);
        let start = if kv.nb[2] < kv.nb[1] {
            let head = block.heads.start / (attention.queries.ne[2] / kv.ne[2]);
            attention.rows_for(kv, 0, block.seq).as_ptr().wrapping_add(head * len)
        } else {
            attention.rows_for(kv, block.heads.start, block.seq).as_ptr()
        };
        Upcoming::new(start.wrapping_add(next_row * kv.nb[1]), len)
    }

    fn score(&mut self, block: &QueryBlock, unmasked: &Unmasked, upcoming: Upcoming) {
        let keys = &self.attention.keys;
        let queries = Strided { bytes: self.prepared_queries, stride: self.key_format.activation_bytes(keys.ne[0]) };
        for first in unmasked.span.clone().step_by(TILE_ROWS) {
            let cells = first..unmasked.span.end.min(first + TILE_ROWS);
            let Strided { bytes, stride } =
                rows_of(self.attention, keys, block, unmasked, cells.clone(), self.gathered);
            let weights = Weights {
                format: self.key_format,
                bytes,
                stride,
                rows: cells.len(),
                len: keys.ne[0],
                is_packed: false,
            };
            let scores = StridedMut { bytes: bytemuck::cast_slice_mut(&mut self.scores[first..]), stride: 4 * SEGMENT };
            let piece = upcoming.piece(first / TILE_ROWS, SEGMENT / TILE_ROWS);
            weights.multiply_tile(0, queries, block.len(), scores, &mut self.staging, Some(piece));
        }
    }

    /// Turns scores into the softmax's weights, before its division, and fills the partials' trailers.
    fn soft_max(&mut self, block: &QueryBlock, unmasked: &Unmasked, partials: &mut [f32]) {
        let attention = self.attention;
        let steps = unmasked.span.start..unmasked.span.end.next_multiple_of(STEP);
        let is_mask_enough = attention.kv_rows.is_none() && unmasked.first_cell + steps.end <= attention.n_kv();
        let has_gaps = unmasked.is_unmasked[steps.clone()].contains(&false);
        // The entries of masked cells are the same for every query.
        let mut own_mask = unmasked.is_unmasked.map(|is_unmasked| if is_unmasked { [0; 2] } else { MASKED });
        let each = self.scores.chunks_exact_mut(SEGMENT).zip(partials.chunks_exact_mut(partial_len(attention)));
        for (query, (scores, partial)) in block.queries().zip(each) {
            let mask = match attention.mask_for(query).map(|row| &row[2 * unmasked.first_cell..]) {
                Some(row) if is_mask_enough || !has_gaps => row,
                Some(row) => {
                    for cell in steps.clone().filter(|&cell| unmasked.is_unmasked[cell]) {
                        own_mask[cell] = [row[2 * cell], row[2 * cell + 1]];
                    }
                    own_mask.as_flattened()
                }
                None => own_mask.as_flattened(),
            };
            let scores = &mut scores[steps.clone()];
            let mut scale = attention.scale;
            if attention.logit_softcap != 0.0 {
                let before = scale / attention.logit_softcap;
                vectorized! {
                    for score in scores.iter_mut() {
                        *score = ops::math::tanh(*score * before);
                    }
                }
                scale = attention.logit_softcap;
            }
            let SoftMaxStats { max, sum } =
                (self.kernels.soft_max_terms)(scores, &mask[2 * steps.start..], scale, attention.slope(query[1]));
            let trailer = trailer_of(partial);
            trailer[MAX] = max;
            trailer[SUM] = sum;
        }
    }

    fn sum_values(&mut self, block: &QueryBlock, unmasked: &Unmasked, partials: &mut [f32], upcoming: Upcoming) {
        let attention = self.attention;
        let mul_mat: &MulMatKernels = (self.kernels.mul_mat)(WeightFormat::F32);
        let tiles = padded_head_dim_v(attention) / TILE_ROWS;
        let stride = 4 * partial_len(attention);
        let is_whole_f16_tiles = attention.values.ty == ggml_type::F16
            && attention.values.ne[0].is_multiple_of(TILE_ROWS)
            && attention.values.nb[1] >= 2 * TILE_ROWS;
        if is_whole_f16_tiles
            && block.len() <= 2 * ACTIVATIONS_PER_READ
            && !unmasked.is_unmasked[unmasked.span.clone()].contains(&false)
        {
            let mut prefetch = upcoming.spread_over(tiles * SEGMENT * block.len().div_ceil(ACTIVATIONS_PER_READ));
            // A run's rows stay in the L1 cache from one tile to the next.
            for first in unmasked.span.clone().step_by(STEP) {
                let cells = first..unmasked.span.end.min(first + STEP);
                let rows = rows_of(attention, &attention.values, block, unmasked, cells.clone(), self.gathered);
                let weights = Strided { bytes: bytemuck::cast_slice(&self.scores[first..]), stride: 4 * SEGMENT };
                for column in (0..tiles).map(|tile| tile * TILE_ROWS) {
                    let sums = StridedMut { bytes: bytemuck::cast_slice_mut(&mut partials[column..]), stride };
                    let rows = Strided { bytes: &rows.bytes[2 * column..], ..rows };
                    (self.kernels.weighted_sum_f16)(rows, cells.len(), weights, block.len(), sums, &mut prefetch);
                }
            }
            return;
        }
        let mut prefetch = upcoming.spread_over(mul_mat.prefetch_steps(tiles * SEGMENT / STEP, block.len()));
        // Few queries are soon done with a tile, so it is kept small enough for the L1 cache.
        let run = if block.len() <= super::FEW_QUERIES { STEP } else { SEGMENT };
        for first in unmasked.span.clone().step_by(run) {
            let cells = first..unmasked.span.end.min(first + run);
            let tile_bytes = 4 * TILE_ROWS * cells.len();
            let value_tiles = &mut self.value_tiles[..tiles * tile_bytes];
            let rows = rows_of(attention, &attention.values, block, unmasked, cells.clone(), self.gathered);
            dequantize_values(&attention.values, rows, value_tiles, tile_bytes, self.kernels, self.spare);
            let has_gaps = unmasked.is_unmasked[cells.clone()].contains(&false);
            for (index, tile) in value_tiles.chunks_exact_mut(tile_bytes).enumerate() {
                if has_gaps {
                    // An unused cell may hold anything, and zero times NaN is not zero.
                    let lines = tile.chunks_exact_mut(4 * TILE_ROWS).zip(&unmasked.is_unmasked[cells.clone()]);
                    for (line, _) in lines.filter(|(_, is_unmasked)| !**is_unmasked) {
                        line.fill(0);
                    }
                }
                let weights = Strided { bytes: bytemuck::cast_slice(&self.scores[first..]), stride: 4 * SEGMENT };
                let sums = StridedMut { bytes: bytemuck::cast_slice_mut(&mut partials[index * TILE_ROWS..]), stride };
                (mul_mat.multiply_tile)(tile, weights, block.len(), sums, &mut prefetch);
            }
        }
    }
}

/// The rows of some cells of a segment: in place if they follow each other, and otherwise copied together.
fn rows_of<'a>(
    attention: &Attention<'a>,
    kv: &View<'a>,
    block: &QueryBlock,
    unmasked: &Unmasked,
    cells: Range<usize>,
    gathered: &'a mut [u8],
) -> Strided<'a> {
    let all = attention.rows_for(kv, block.heads.start, block.seq);
    let stride = kv.nb[1];
    let rows = cells.map(|cell| attention.row_of(unmasked.first_cell + cell, block.seq));
    if let Some(first) = rows.clone().next().flatten()
        && (attention.kv_rows.is_none() || rows.clone().zip(first..).all(|(row, expected)| row == Some(expected)))
    {
        return Strided { bytes: &all[first * stride..], stride };
    }
    let len = kv.ty.row_bytes(kv.ne[0]);
    for (row, copy) in rows.zip(gathered.chunks_exact_mut(len)) {
        match row {
            Some(row) => copy.copy_from_slice(&all[row * stride..][..len]),
            None => copy.fill(0),
        }
    }
    Strided { bytes: gathered, stride: len }
}

/// Dequantizes values, into one tile for every [`TILE_ROWS`] values of a row.
fn dequantize_values(
    values: &View,
    rows: Strided,
    tiles: &mut [u8],
    tile_bytes: usize,
    kernels: &Kernels,
    spare: &mut [f32],
) {
    let ty = values.ty;
    let len = values.ne[0];
    let piece = |index: usize| Strided { bytes: &rows.bytes[ty.row_bytes(index * TILE_ROWS)..], ..rows };
    macro_rules! block_by_block {
        ($format:ty) => {
            for (index, tile) in tiles.chunks_exact_mut(tile_bytes).enumerate() {
                let blocks = piece(index).bytes;
                let lines = bytemuck::cast_slice_mut::<_, [f32; TILE_ROWS]>(tile);
                vectorized! {
                    for (cell, line) in lines.iter_mut().enumerate() {
                        <$format>::decode_all(&blocks[cell * rows.stride..][..size_of::<$format>()], line);
                    }
                }
            }
        };
    }
    match ty {
        ggml_type::F16 if len.is_multiple_of(TILE_ROWS) => {
            for (index, tile) in tiles.chunks_exact_mut(tile_bytes).enumerate() {
                (kernels.f16_to_tile)(piece(index), tile);
            }
        }
        ggml_type::Q8_0 => block_by_block!(formats::Q8_0),
        ggml_type::Q4_0 => block_by_block!(formats::Q4_0),
        _ => {
            let n_cells = tile_bytes / (4 * TILE_ROWS);
            let layout = Layout { ty, ne: [len, n_cells, 1, 1], nb: [ty.block_bytes(), rows.stride, 0, 0] };
            let rows = View::of_bytes(layout, rows.bytes);
            for cell in 0..n_cells {
                let pieces = rows.row([cell, 0, 0]).floats(spare).chunks(TILE_ROWS);
                for (piece, tile) in pieces.zip(tiles.chunks_exact_mut(tile_bytes)) {
                    let (line, padding) = tile[4 * TILE_ROWS * cell..][..4 * TILE_ROWS].split_at_mut(4 * piece.len());
                    line.copy_from_slice(bytemuck::cast_slice(piece));
                    padding.fill(0);
                }
            }
        }
    }
}
