//! `mul_mat` of float weights that are not packed, for a few activation rows. A tile would cost more to fill than it
//! saves them. Each sum takes its terms in the order that a tile gives them.

use core::mem::MaybeUninit;

use super::{STEP, Strided, StridedMut, Sums, TILE_ROWS, for_each_run, rows};
use crate::formats::floats::Floats;
use crate::panel::PANEL_ROWS;
use crate::prefetch::Prefetch;
use crate::vectors::{Vectors, word_at};

/// Activation rows that share one reading of the rows.
pub const ACTIVATIONS_PER_READ: usize = 4;

pub fn multiply_rows<S: Vectors, F: Floats>(
    weights: Strided,
    len: usize,
    activations: Strided,
    count: usize,
    sums: StridedMut,
    prefetch: &mut Prefetch,
) {
    for_each_run!(first, T in count, ACTIVATIONS_PER_READ => {
        let activations = rows::<T>(activations, first, 4 * len);
        let prefetch = &mut *prefetch;
        let stride = sums.stride;
        let sums = &mut sums.bytes[first * stride..];
        S::enter(#[inline(always)] move |s| multiply_run::<S, F, T>(s, weights, activations, sums, stride, prefetch))
    });
}

#[inline(always)]
fn multiply_run<S: Vectors, F: Floats, const T: usize>(
    s: S,
    weights: Strided,
    activations: [&[u8]; T],
    sums: &mut [u8],
    stride: usize,
    prefetch: &mut Prefetch,
) {
    // Values in the eight words of a stage, and stages in a step.
    let width = 8 * F::PER_WORD;
    let stages = STEP / (8 * F::PER_WORD);
    let mut cursor = *prefetch;
    let mut totals = [[s.splat_float(0.0); 4]; T];
    for step in 0..activations[0].len() / (4 * STEP) {
        cursor.step();
        let mut staged = [[MaybeUninit::uninit(); 4]; 4];
        // A vector's rows are finished first: at some strides, all sixteen do not fit one set of the cache.
        for v in 0..PANEL_ROWS / S::LANES {
            let rows = &weights.bytes[v * S::LANES * weights.stride + 32 * stages * step..];
            for stage in 0..stages {
                staged[v][stage].write(F::stage(s, &rows[32 * stage..], weights.stride));
            }
        }
        // Through memory, which leaves the registers to the sums.
        let staged = core::hint::black_box(&staged);
        for stage in 0..stages {
            let mut values = activations;
            for t in 0..T {
                values[t] = &activations[t][4 * (step * STEP + stage * width)..][..4 * width];
            }
            for column in 0..width {
                for v in 0..PANEL_ROWS / S::LANES {
                    // SAFETY: the loops above have written every vector's stages.
                    let weights = F::column(s, unsafe { staged[v][stage].assume_init_ref() }, column);
                    for t in 0..T {
                        totals[t][v] =
                            s.mul_add(weights, s.as_float(s.splat(word_at(values[t], 4 * column))), totals[t][v]);
                    }
                }
            }
        }
    }
    for t in 0..T {
        for v in 0..PANEL_ROWS / S::LANES {
            s.store_float(totals[t][v], &mut sums[t * stride + v * S::BYTES..]);
        }
    }
    *prefetch = cursor;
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
