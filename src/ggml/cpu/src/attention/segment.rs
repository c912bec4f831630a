//! Attention of a block of queries over one segment of cells, and the merging of segments.
//!
//! Scores are a product with the keys as weights, in their own format. Values are widened to `f32` tiles, with one
//! line for each cell, and multiplied by the softmax's weights.
//!
//! A query's *partial* is its weighted sum of values, padded to whole tiles, followed by its highest score and the
//! total of its weights, in a cache line of their own.

use std::ops::Range;

use ggml_abi::ggml_type;
use ggml_quant::{Block as _, formats};
use ggml_simd::{Kernels, Product, STEP, Strided, StridedMut, TILE_ROWS, TOKENS_PER_READ, Weighed, WeightFormat};
use half::f16;

use super::{Attention, Block};
use crate::array::Array;
use crate::matmul::{Format, Staging, Upcoming, Weights};
use crate::ops;
use crate::scratch::Scratch;

pub const SEGMENT: usize = 128;
const TRAILER: usize = 16;
const MASKED: [u8; 2] = f16::NEG_INFINITY.to_le_bytes();

fn padded_value_len(attention: &Attention) -> usize {
    attention.values.ne[0].next_multiple_of(TILE_ROWS)
}

pub fn partial_len(attention: &Attention) -> usize {
    padded_value_len(attention) + TRAILER
}

fn split(partial: &mut [f32]) -> (&mut [f32], &mut [f32]) {
    partial.split_at_mut(partial.len() - TRAILER)
}

/// Makes partials stand for no cell.
pub fn clear(attention: &Attention, partials: &mut [f32]) {
    partials.fill(0.0);
    partials.chunks_exact_mut(partial_len(attention)).for_each(|partial| split(partial).1[0] = f32::NEG_INFINITY);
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
            let ((values, trailer), (total_values, total_trailer)) = (partial.split_at(len - TRAILER), split(total));
            if trailer[0] == f32::NEG_INFINITY {
                continue;
            }
            let (kept, added) = common_scale(total_trailer[0], trailer[0]);
            total_trailer[0] = total_trailer[0].max(trailer[0]);
            total_trailer[1] = total_trailer[1] * kept + trailer[1] * added;
            let tiles = total_values.as_chunks_mut::<TILE_ROWS>().0;
            for (total, values) in tiles.iter_mut().zip(values.as_chunks::<TILE_ROWS>().0) {
                let values = *values;
                total.iter_mut().zip(values).for_each(|(total, value)| *total = *total * kept + value * added);
            }
        }
    }
}

/// Whether a merged partial has NaN that came from the values, and not from the weights.
pub fn has_nan_values(total: &mut [f32]) -> bool {
    let (values, trailer) = split(total);
    !trailer[1].is_nan() && values.iter().fold(false, |found, value| found | value.is_nan())
}

/// Turns the merged partial of all segments into the query's result.
pub fn finish(total: &mut [f32], sink: Option<f32>) -> &[f32] {
    let (values, trailer) = split(total);
    let (kept, added) = sink.map_or((1.0, 0.0), |sink| common_scale(trailer[0], sink));
    let factor = if trailer[1] == 0.0 { 0.0 } else { kept / (trailer[1] * kept + added) };
    values.iter_mut().for_each(|value| *value *= factor);
    values
}

/// One thread's working memory.
pub struct Desk<'a> {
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

/// The cells of a segment that at least one query of a block sees.
struct Seen {
    first_cell: usize,
    is_seen: [bool; SEGMENT],
    /// From the start of the first step with such a cell to the last such cell.
    span: Range<usize>,
}

impl<'a> Desk<'a> {
    /// For blocks of up to `queries`. Also gives room for two sets of their partials.
    pub fn new(
        attention: &'a Attention<'a>,
        kernels: &'a Kernels,
        queries: usize,
        scratch: &'a mut Scratch,
    ) -> (Self, [&'a mut [f32]; 2]) {
        let key_format = Format::new(attention.keys.ty, kernels).expect("the keys' type can be multiplied");
        let (key_len, value_len) = (attention.keys.ne[0], padded_value_len(attention));
        let (longest, partials) = (4 * key_len.max(value_len), 4 * queries * partial_len(attention));
        let [staging, prepared_queries, scores, value_tiles, gathered, spare, first, second] =
            scratch.slices::<u8, 8>([
                Staging::BYTES,
                queries * key_format.token_bytes(key_len),
                4 * queries * SEGMENT,
                4 * SEGMENT * value_len,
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

    pub fn take_queries(&mut self, block: &Block) {
        let stride = self.key_format.token_bytes(self.attention.keys.ne[0]);
        for (query, prepared) in block.queries().zip(self.prepared_queries.chunks_exact_mut(stride)) {
            self.key_format.prepare(self.attention.queries.floats(query, self.spare), prepared);
        }
    }

    /// Writes the block's partials over a segment. With `reads_ahead`, the next segment is fetched meanwhile.
    pub fn attend(&mut self, block: &Block, segment: usize, partials: &mut [f32], reads_ahead: bool) {
        let attention = self.attention;
        let partials = &mut partials[..block.len() * partial_len(attention)];
        clear(attention, partials);
        let Some(seen) = self.seen(block, segment * SEGMENT) else { return };
        let upcoming = |array| if reads_ahead { self.upcoming(array, block, &seen) } else { Upcoming::NOTHING };
        let (next_keys, next_values) = (upcoming(&attention.keys), upcoming(&attention.values));
        self.score(block, &seen, next_keys);
        self.weigh(block, &seen, partials);
        self.sum_values(block, &seen, partials, next_values);
    }

    fn seen(&self, block: &Block, first_cell: usize) -> Option<Seen> {
        let attention = self.attention;
        let len = SEGMENT.min(attention.cells() - first_cell);
        let mut is_seen = [false; SEGMENT];
        match attention.mask {
            None => is_seen[..len].fill(true),
            Some(mask) => vectorized! {
                for query in block.queries().step_by(if mask.ne[2] == 1 { block.heads.len() } else { 1 }) {
                    let row = &attention.mask_for(query).unwrap_or_default()[2 * first_cell..][..2 * len];
                    for (is_seen, &entry) in is_seen.iter_mut().zip(row.as_chunks().0) {
                        *is_seen |= u16::from_le_bytes(entry) != u16::from_le_bytes(MASKED);
                    }
                }
            },
        }
        if attention.cell_rows.is_some() {
            (0..len).for_each(|cell| is_seen[cell] &= attention.row_of(first_cell + cell, block.slice).is_some());
        }
        let first = is_seen.iter().position(|&is_seen| is_seen)?;
        let last = is_seen.iter().rposition(|&is_seen| is_seen)?;
        Some(Seen { first_cell, is_seen, span: first / STEP * STEP..last + 1 })
    }

    /// This block's share of the next segment's keys or values. Where heads lie side by side, each fetches a run of
    /// whole cells for all of them.
    fn upcoming(&self, array: &Array, block: &Block, seen: &Seen) -> Upcoming {
        let attention = self.attention;
        let next = seen.first_cell + SEGMENT;
        let next_row =
            (next < attention.cells() && seen.span.end == SEGMENT).then(|| attention.row_of(next, block.slice));
        let Some(Some(next_row)) = next_row else { return Upcoming::NOTHING };
        let len = SEGMENT * array.ty.row_bytes(array.ne[0]);
        let start = match array.nb[2] < array.nb[1] {
            true => {
                let head = block.heads.start / (attention.queries.ne[2] / array.ne[2]);
                attention.rows_for(array, 0, block.slice).as_ptr().wrapping_add(head * len)
            }
            false => attention.rows_for(array, block.heads.start, block.slice).as_ptr(),
        };
        Upcoming::new(start.wrapping_add(next_row * array.nb[1]), len)
    }

    fn score(&mut self, block: &Block, seen: &Seen, upcoming: Upcoming) {
        let keys = &self.attention.keys;
        let queries = Strided { bytes: self.prepared_queries, stride: self.key_format.token_bytes(keys.ne[0]) };
        for first in seen.span.clone().step_by(TILE_ROWS) {
            let cells = first..seen.span.end.min(first + TILE_ROWS);
            let Strided { bytes, stride } = rows_of(self.attention, keys, block, seen, cells.clone(), self.gathered);
            let weights = Weights {
                format: self.key_format,
                bytes,
                stride,
                rows: cells.len(),
                len: keys.ne[0],
                is_packed: false,
            };
            let scores = StridedMut { bytes: bytemuck::cast_slice_mut(&mut self.scores[first..]), stride: 4 * SEGMENT };
            let share = upcoming.piece(first / TILE_ROWS, SEGMENT / TILE_ROWS);
            weights.multiply_tile(0, queries, block.len(), scores, &mut self.staging, share);
        }
    }

    /// Turns scores into weights, and fills the partials' trailers.
    fn weigh(&mut self, block: &Block, seen: &Seen, partials: &mut [f32]) {
        let attention = self.attention;
        let steps = seen.span.start..seen.span.end.next_multiple_of(STEP);
        let is_mask_enough = attention.cell_rows.is_none() && seen.first_cell + steps.end <= attention.cells();
        let has_gaps = seen.is_seen[steps.clone()].contains(&false);
        let mut own_mask = [[0; 2]; SEGMENT];
        let each = self.scores.chunks_exact_mut(SEGMENT).zip(partials.chunks_exact_mut(partial_len(attention)));
        for (query, (scores, partial)) in block.queries().zip(each) {
            let mask = match attention.mask_for(query).map(|row| &row[2 * seen.first_cell..]) {
                Some(row) if is_mask_enough || !has_gaps => row,
                row => {
                    for cell in steps.clone() {
                        let given = || row.map_or([0; 2], |row| [row[2 * cell], row[2 * cell + 1]]);
                        own_mask[cell] = if seen.is_seen[cell] { given() } else { MASKED };
                    }
                    own_mask.as_flattened()
                }
            };
            let (scores, mut scale) = (&mut scores[steps.clone()], attention.scale);
            if attention.softcap != 0.0 {
                let before = scale / attention.softcap;
                vectorized! {
                    for score in scores.iter_mut() {
                        *score = ops::math::tanh(*score * before);
                    }
                }
                scale = attention.softcap;
            }
            let Weighed { highest, total } =
                (self.kernels.weigh)(scores, &mask[2 * steps.start..], scale, attention.slope(query[1]));
            split(partial).1[..2].copy_from_slice(&[highest, total]);
        }
    }

    fn sum_values(&mut self, block: &Block, seen: &Seen, partials: &mut [f32], upcoming: Upcoming) {
        let attention = self.attention;
        let product: &Product = (self.kernels.product)(WeightFormat::F32);
        let tiles = padded_value_len(attention) / TILE_ROWS;
        let stride = 4 * partial_len(attention);
        let is_whole_halves = attention.values.ty == ggml_type::F16
            && attention.values.ne[0].is_multiple_of(TILE_ROWS)
            && attention.values.nb[1] >= 2 * TILE_ROWS;
        if is_whole_halves && block.len() <= 2 * TOKENS_PER_READ && !seen.is_seen[seen.span.clone()].contains(&false) {
            let mut ahead = upcoming.spread_over(tiles * SEGMENT * block.len().div_ceil(TOKENS_PER_READ));
            // A run's rows stay in the first-level cache from one tile to the next.
            for first in seen.span.clone().step_by(STEP) {
                let cells = first..seen.span.end.min(first + STEP);
                let rows = rows_of(attention, &attention.values, block, seen, cells.clone(), self.gathered);
                let weights = Strided { bytes: bytemuck::cast_slice(&self.scores[first..]), stride: 4 * SEGMENT };
                for column in (0..tiles).map(|tile| tile * TILE_ROWS) {
                    let sums = StridedMut { bytes: bytemuck::cast_slice_mut(&mut partials[column..]), stride };
                    let rows = Strided { bytes: &rows.bytes[2 * column..], ..rows };
                    (self.kernels.sum_halves)(rows, cells.len(), weights, block.len(), sums, &mut ahead);
                }
            }
            return;
        }
        let mut ahead = upcoming.spread_over(product.prefetch_steps(tiles * SEGMENT / STEP, block.len()));
        // Few queries are soon done with a tile, so it is kept small enough for the first-level cache.
        let run = if block.len() <= super::FEW_QUERIES { STEP } else { SEGMENT };
        for first in seen.span.clone().step_by(run) {
            let cells = first..seen.span.end.min(first + run);
            let tile_bytes = 4 * TILE_ROWS * cells.len();
            let value_tiles = &mut self.value_tiles[..tiles * tile_bytes];
            let rows = rows_of(attention, &attention.values, block, seen, cells.clone(), self.gathered);
            widen(&attention.values, rows, value_tiles, tile_bytes, self.kernels, self.spare);
            let has_gaps = seen.is_seen[cells.clone()].contains(&false);
            for (index, tile) in value_tiles.chunks_exact_mut(tile_bytes).enumerate() {
                if has_gaps {
                    // An unused cell may hold anything, and zero times NaN is not zero.
                    let lines = tile.chunks_exact_mut(4 * TILE_ROWS).zip(&seen.is_seen[cells.clone()]);
                    lines.filter(|(_, is_seen)| !**is_seen).for_each(|(line, _)| line.fill(0));
                }
                let weights = Strided { bytes: bytemuck::cast_slice(&self.scores[first..]), stride: 4 * SEGMENT };
                let sums = StridedMut { bytes: bytemuck::cast_slice_mut(&mut partials[index * TILE_ROWS..]), stride };
                (product.multiply_tile)(tile, weights, block.len(), sums, &mut ahead);
            }
        }
    }
}

/// The rows of some cells of a segment: in place if they follow each other, and otherwise copied together.
fn rows_of<'a>(
    attention: &Attention<'a>,
    array: &Array<'a>,
    block: &Block,
    seen: &Seen,
    cells: Range<usize>,
    gathered: &'a mut [u8],
) -> Strided<'a> {
    let (all, stride) = (attention.rows_for(array, block.heads.start, block.slice), array.nb[1]);
    let rows = cells.map(|cell| attention.row_of(seen.first_cell + cell, block.slice));
    if let Some(first) = rows.clone().next().flatten()
        && (attention.cell_rows.is_none() || rows.clone().zip(first..).all(|(row, expected)| row == Some(expected)))
    {
        return Strided { bytes: &all[first * stride..], stride };
    }
    let len = array.ty.row_bytes(array.ne[0]);
    for (row, copy) in rows.zip(gathered.chunks_exact_mut(len)) {
        match row {
            Some(row) => copy.copy_from_slice(&all[row * stride..][..len]),
            None => copy.fill(0),
        }
    }
    Strided { bytes: gathered, stride: len }
}

/// Fills one tile for every [`TILE_ROWS`] values of a row.
fn widen(values: &Array, rows: Strided, tiles: &mut [u8], tile_bytes: usize, kernels: &Kernels, spare: &mut [f32]) {
    let (ty, len) = (values.ty, values.ne[0]);
    let piece = |index: usize| Strided { bytes: &rows.bytes[ty.row_bytes(index * TILE_ROWS)..], ..rows };
    macro_rules! block_by_block {
        ($format:ty) => {
            for (index, tile) in tiles.chunks_exact_mut(tile_bytes).enumerate() {
                let (blocks, lines) = (piece(index).bytes, bytemuck::cast_slice_mut::<_, [f32; TILE_ROWS]>(tile));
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
            tiles
                .chunks_exact_mut(tile_bytes)
                .enumerate()
                .for_each(|(index, tile)| (kernels.halves_to_tile)(piece(index), tile));
        }
        ggml_type::Q8_0 => block_by_block!(formats::Q8_0),
        ggml_type::Q4_0 => block_by_block!(formats::Q4_0),
        _ => {
            let rows = Array { bytes: rows.bytes, nb: [ty.block_bytes(), rows.stride, 0, 0], ..*values };
            for cell in 0..tile_bytes / (4 * TILE_ROWS) {
                let pieces = rows.floats([cell, 0, 0], spare).chunks(TILE_ROWS);
                for (piece, tile) in pieces.zip(tiles.chunks_exact_mut(tile_bytes)) {
                    let (line, padding) = tile[4 * TILE_ROWS * cell..][..4 * TILE_ROWS].split_at_mut(4 * piece.len());
                    line.copy_from_slice(bytemuck::cast_slice(piece));
                    padding.fill(0);
                }
            }
        }
    }
}
