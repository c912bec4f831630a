//! `mul_mat` of float weights that are not packed, for a few activation rows. A tile would cost more to fill than it
//! saves them. Each sum takes its terms in the order that a tile gives them.

use core::ops::Range;

use super::streamed::{PanelSums, Panels, Unpacked};
use super::{STEP, Strided, StridedMut, Sums, TILE_ROWS, for_each_run, rows};
use crate::formats::floats::Floats;
use crate::panel::PANEL_ROWS;
use crate::prefetch::{LINE, Prefetch, STREAMS, Streams};
use crate::vectors::{Vectors, word_at};

/// Activation rows that share one reading of the rows.
pub const ACTIVATIONS_PER_READ: usize = 4;

/// Sets the sums with a panel's rows, which must be a cache line long or more.
pub(super) fn multiply_rows<S: Vectors, F: Floats>(
    panel: &Panels,
    Unpacked { row_stride, block: staged }: Unpacked,
    activations: Strided,
    sums: &mut [PanelSums],
) {
    let weights = Strided { bytes: panel.bytes, stride: row_stride };
    for_each_run!(first, T in sums.len(), ACTIVATIONS_PER_READ => {
        let activations = rows::<T>(activations, first, 4 * panel.n_blocks * STEP);
        let sums = &mut sums[first..][..T];
        let staged = &mut staged[..2 * PANEL_ROWS * LINE];
        S::enter(#[inline(always)] move |s| {
            let totals = multiply_run::<S, F, T>(s, weights, activations, staged, panel.upcoming);
            for t in 0..T {
                for v in 0..PANEL_ROWS / S::LANES {
                    s.store_float(totals[t][v], sums[t].vector::<S>(0, v));
                }
            }
        })
    });
}

#[inline(always)]
fn multiply_run<S: Vectors, F: Floats, const T: usize>(
    s: S,
    weights: Strided,
    activations: [&[u8]; T],
    staged: &mut [u8],
    mut upcoming: Streams,
) -> [[S::Float; 4]; T] {
    let len = activations[0].len() / 4;
    let width = LINE / 4 * F::PER_WORD;
    // Loads that straddle two cache lines take half as long again, so a long row starts with what lies before a line.
    let is_worth_aligning = len >= 8 * width && weights.stride.is_multiple_of(LINE);
    let head =
        if is_worth_aligning { weights.bytes.as_ptr().addr().wrapping_neg() % LINE * F::PER_WORD / 4 } else { 0 };
    let n_lines = (len - head) / width;
    let tail = (len - head) % width;
    let mut totals = [[s.splat_float(0.0); 4]; T];
    let (mut staged, mut next) = staged.split_at_mut(PANEL_ROWS * LINE);
    if head > 0 {
        stage_all::<S, F>(s, weights, 0, staged);
        add_columns::<S, F, T>(s, staged, activations, 0, 0..head, &mut totals);
    }
    stage_all::<S, F>(s, weights, head, staged);
    for start in (0..n_lines).map(|line| head + line * width) {
        // Each sum is one chain of additions, whose latency hides the transposing of the next line.
        let parts = PANEL_ROWS / S::LANES;
        unroll!(part < parts => {
            upcoming.request_part(PANEL_ROWS * LINE / STREAMS, part, parts);
            if start + width < len {
                stage::<S, F>(s, weights, (start + width).min(len - width), part, next);
            }
            let columns = part * width / parts..(part + 1) * width / parts;
            add_columns::<S, F, T>(s, staged, activations, start, columns, &mut totals);
        });
        upcoming = upcoming.advanced(PANEL_ROWS * LINE / STREAMS);
        core::mem::swap(&mut staged, &mut next);
    }
    if tail > 0 {
        add_columns::<S, F, T>(s, staged, activations, len - width, width - tail..width, &mut totals);
    }
    totals
}

/// Transposes a cache line of each of a vector's rows, from weight number `start` on.
#[inline(always)]
fn stage<S: Vectors, F: Floats>(s: S, weights: Strided, start: usize, vector: usize, staged: &mut [u8]) {
    let rows = &weights.bytes[vector * S::LANES * weights.stride + 4 * start / F::PER_WORD..];
    F::stage(s, rows, weights.stride, &mut staged[vector * S::LANES * LINE..][..S::LANES * LINE]);
}

#[inline(always)]
fn stage_all<S: Vectors, F: Floats>(s: S, weights: Strided, start: usize, staged: &mut [u8]) {
    for vector in 0..PANEL_ROWS / S::LANES {
        stage::<S, F>(s, weights, start, vector, staged);
    }
}

/// Adds the products of some columns of the lines that were staged from weight number `start` on.
#[inline(always)]
fn add_columns<S: Vectors, F: Floats, const T: usize>(
    s: S,
    staged: &[u8],
    activations: [&[u8]; T],
    start: usize,
    columns: Range<usize>,
    totals: &mut [[S::Float; 4]; T],
) {
    let staged = &staged[..PANEL_ROWS * LINE];
    let mut values = activations;
    for t in 0..T {
        values[t] = &activations[t][4 * start..][..LINE * F::PER_WORD];
    }
    for column in columns {
        for v in 0..PANEL_ROWS / S::LANES {
            let weights = F::column(s, &staged[v * S::LANES * LINE..], column);
            for t in 0..T {
                let value = s.as_float(s.splat(word_at(values[t], 4 * column)));
                totals[t][v] = s.pinned(s.mul_add(weights, value, totals[t][v]));
            }
        }
    }
}

/// Adds to each activation row's [`TILE_ROWS`] sums the first `f16` of `cells` rows, each times the activation row's
/// weight for it.
pub fn weighted_sum_f16<S: Vectors>(
    f16_bytes: Strided,
    cells: usize,
    weights: Strided,
    count: usize,
    sums: StridedMut,
    prefetch: &mut Prefetch,
) {
    for_each_run!(first, T in count, ACTIVATIONS_PER_READ => {
        let weights = rows::<T>(weights, first, 4 * cells);
        let prefetch = &mut *prefetch;
        let stride = sums.stride;
        let sums = &mut sums.bytes[first * stride..];
        S::enter(#[inline(always)] move |s| sum_run::<S, T>(s, f16_bytes, weights, sums, stride, prefetch))
    });
}

#[inline(always)]
fn sum_run<S: Vectors, const T: usize>(
    s: S,
    f16_bytes: Strided,
    weights: [&[u8]; T],
    sums: &mut [u8],
    stride: usize,
    prefetch: &mut Prefetch,
) {
    let cells = weights[0].len() / 4;
    for first in (0..TILE_ROWS).step_by(2 * S::LANES) {
        prefetch.advance(cells.div_ceil(TILE_ROWS / (2 * S::LANES)));
        let mut totals = Sums::<S, T>::load(s, &sums[4 * first..], stride);
        assert!(weights.iter().all(|weights| weights.len() == 4 * cells));
        for (cell, row) in (0..cells).zip(f16_bytes.bytes[2 * first..].chunks(f16_bytes.stride)) {
            let row = &row[..S::BYTES];
            let values = [s.load_f16(row), s.load_f16(&row[S::BYTES / 2..])];
            for t in 0..T {
                let weight = s.as_float(s.splat(word_at(weights[t], 4 * cell)));
                for v in 0..2 {
                    totals.0[t][v] = s.mul_add(values[v], weight, totals.0[t][v]);
                }
            }
        }
        totals.store(s, &mut sums[4 * first..], stride);
    }
}
