//! Kernels over ordinary rows: `f16` conversion, transposition, and the softmax of attention.

use half::f16;

use crate::mul_mat::{STEP, Strided, TILE_ROWS};
use crate::vectors::Vectors;

pub fn f16_to_f32<S: Vectors>(f16_bytes: &[u8], floats: &mut [f32]) {
    S::enter(
        #[inline(always)]
        move |s| {
            let mut f16_bytes = f16_bytes[..2 * floats.len()].chunks_exact(2 * S::LANES);
            let mut floats = floats.chunks_exact_mut(S::LANES);
            for (f16_bytes, floats) in f16_bytes.by_ref().zip(floats.by_ref()) {
                s.store_float(s.load_f16(f16_bytes), bytemuck::cast_slice_mut(floats));
            }
            for (half, float) in f16_bytes.remainder().as_chunks().0.iter().zip(floats.into_remainder()) {
                *float = f16::from_le_bytes(*half).to_f32();
            }
        },
    )
}

pub fn f32_to_f16<S: Vectors>(floats: &[f32], f16_bytes: &mut [u8]) {
    S::enter(
        #[inline(always)]
        move |s| {
            let mut f16_bytes = f16_bytes[..2 * floats.len()].chunks_exact_mut(2 * S::LANES);
            let mut floats = floats.chunks_exact(S::LANES);
            for (f16_bytes, floats) in f16_bytes.by_ref().zip(floats.by_ref()) {
                s.store_f16(s.load_float(bytemuck::cast_slice(floats)), f16_bytes);
            }
            for (half, float) in f16_bytes.into_remainder().as_chunks_mut().0.iter_mut().zip(floats.remainder()) {
                *half = f16::from_f32(*float).to_le_bytes();
            }
        },
    )
}

/// Fills each line of a float tile from the first [`TILE_ROWS`] `f16` of a row.
pub fn f16_to_tile<S: Vectors>(rows: Strided, tile: &mut [u8]) {
    S::enter(
        #[inline(always)]
        move |s| {
            for (row, line) in tile.chunks_exact_mut(4 * TILE_ROWS).enumerate() {
                let f16_bytes = &rows.bytes[row * rows.stride..][..2 * TILE_ROWS];
                for v in 0..TILE_ROWS / S::LANES {
                    s.store_float(s.load_f16(&f16_bytes[2 * v * S::LANES..]), &mut line[v * S::BYTES..]);
                }
            }
        },
    )
}

/// The columns that are transposed at a time: a cache line of `f32`.
pub const TRANSPOSED: usize = 16;

pub fn transpose<S: Vectors>(rows: Strided, columns: &mut [f32]) {
    S::enter(
        #[inline(always)]
        move |s| {
            assert!(columns.len().is_multiple_of(TRANSPOSED * TRANSPOSED));
            let n_rows = columns.len() / TRANSPOSED;
            let columns: &mut [u8] = bytemuck::cast_slice_mut(columns);
            for first in (0..n_rows).step_by(S::LANES) {
                s.transpose_line(
                    &rows.bytes[first * rows.stride..],
                    rows.stride,
                    &mut columns[4 * first..],
                    4 * n_rows,
                );
            }
        },
    )
}

/// What an online softmax keeps of a run of scores, to merge it with others.
#[derive(Clone, Copy)]
pub struct SoftMaxStats {
    /// Minus infinity if every cell is masked.
    pub max: f32,
    pub sum: f32,
}

/// Replaces scores by `exp(x - highest x)`, where `x` is `score * scale + mask * slope`. The mask is `f16`, and
/// where it is minus infinity the weight is zero whatever the score. The length is a multiple of [`STEP`].
///
/// Masked steps before or after the others do not change the result.
pub fn soft_max_terms<S: Vectors>(scores: &mut [f32], mask: &[u8], scale: f32, slope: f32) -> SoftMaxStats {
    S::enter(
        #[inline(always)]
        move |s| {
            assert!(scores.len().is_multiple_of(STEP) && mask.len() >= 2 * scores.len());
            let scores: &mut [u8] = bytemuck::cast_slice_mut(scores);
            let mut highest = s.splat_float(f32::NEG_INFINITY);
            for (scores, mask) in scores.chunks_exact_mut(S::BYTES).zip(mask.chunks_exact(2 * S::LANES)) {
                let mask = s.load_f16(mask);
                let x = s.mul_add(s.load_float(scores), s.splat_float(scale), s.mul_float(mask, s.splat_float(slope)));
                let x = s.select_less(mask, s.splat_float(f32::MIN), mask, x);
                highest = s.max_float(highest, x);
                s.store_float(x, scores);
            }
            let highest = flip_negative(s.max_lane(flip_negatives(s, s.to_bits(highest))));
            let lowered_by = s.splat_float(-highest.max(f32::MIN));
            let mut total = s.splat_float(0.0);
            for scores in scores.chunks_exact_mut(S::BYTES) {
                let weight = exp(s, s.add_float(s.load_float(scores), lowered_by));
                total = s.add_float(total, weight);
                s.store_float(weight, scores);
            }
            let mut lanes = [0.0f32; 16];
            s.store_float(total, bytemuck::bytes_of_mut(&mut lanes));
            for width in [8, 4, 2, 1] {
                for lane in 0..width {
                    lanes[lane] += lanes[lane + width];
                }
            }
            SoftMaxStats { max: highest, sum: lanes[0] }
        },
    )
}

/// Makes the bits of floats compare as integers as the floats do.
#[inline(always)]
fn flip_negatives<S: Vectors>(s: S, bits: S::Int) -> S::Int {
    s.xor(bits, s.shift_right(s.shift_right_signed(bits, 31), 1))
}

/// The inverse of [`flip_negatives`].
#[inline(always)]
fn flip_negative(ordered: i32) -> f32 {
    f32::from_bits(ordered as u32 ^ ((ordered >> 31) as u32 >> 1))
}

/// `exp(x)` for `x <= 88`, to within 3e-7 of itself. Below `exp(-64)` it is zero, which spares the products that
/// follow from subnormal numbers.
#[inline(always)]
pub(crate) fn exp<S: Vectors>(s: S, x: S::Float) -> S::Float {
    const LN_2_PARTS: [f32; 2] = [355.0 / 512.0, -2.121_944_4e-4];
    let power = s.round(s.mul_float(x, s.splat_float(core::f32::consts::LOG2_E)));
    let mut rest = x;
    for part in LN_2_PARTS {
        rest = s.mul_add(s.to_float(power), s.splat_float(-part), rest);
    }
    let mut series = s.splat_float(1.0 / 720.0);
    for coefficient in [1.0 / 120.0, 1.0 / 24.0, 1.0 / 6.0, 0.5, 1.0, 1.0] {
        series = s.mul_add(series, rest, s.splat_float(coefficient));
    }
    let result = s.mul_float(series, s.as_float(s.shift_left(s.add(power, s.splat(127)), 23)));
    s.select_less(x, s.splat_float(-64.0), s.splat_float(0.0), result)
}
