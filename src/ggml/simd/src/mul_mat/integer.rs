//! `mul_mat` of weights whose groups have float scales, such as Q4_0, with activation rows quantized to int8 a step at
//! a time.

use super::streamed::{Activations, PanelBlock, PanelSums, Panels, for_each_block};
use super::{MulMatKernels, Quantization, STEP, Strided, StridedMut, Sums, TILE_ROWS, for_each_run, rows};
use crate::formats::{Arithmetic, Codebook, FloatScales, Quantized};
use crate::panel::{self, Block, PANEL_ROWS};
use crate::prefetch::Prefetch;
use crate::vectors::{SIGNED, Vectors, word_at};

// A step of an activation row: 32 values, their `f32` scale, and a correction for each group of weights. For weights
// with a minimum that is minus the sum of the group's scaled values, as `f32`. For the others it is the integer that a
// dot product starts from to cancel the weights' bias, which makes the bias free.
const ACTIVATION_SCALE: usize = STEP;
const ACTIVATION_CORRECTIONS: usize = ACTIVATION_SCALE + 4;
// Bounding pairs would make a step's scale a quarter coarser. So each part of the step then also has an integer
// multiplier, which more than wins that back, and which the widening of its sums applies for nothing.
const ACTIVATION_MULTIPLIERS: usize = ACTIVATION_CORRECTIONS + 4;
const PART: usize = 8;

const fn activation_step_bytes<S: Vectors, A: Arithmetic>() -> usize {
    ACTIVATION_CORRECTIONS + 4 * groups::<A>() + if bounds_pairs::<S, A>() { 4 * STEP / PART } else { 0 }
}

pub(super) const fn bounds_pairs<S: Vectors, A: Arithmetic>() -> bool {
    S::BOUNDS_PAIRS && A::BOUND == SIGNED
}

// A step of a tile: lines of one word for each row. Eight lines of integers, then the groups' scales, then minimums.
const LINE: usize = 4 * TILE_ROWS;
const TILE_SCALES: usize = 8 * LINE;

const fn tile_step_bytes<A: Arithmetic>() -> usize {
    TILE_SCALES + LINE * groups::<A>() * (1 + A::HAS_MINIMUM as usize)
}

pub(super) const fn groups<A: Arithmetic>() -> usize {
    STEP / A::GROUP
}

pub(super) const fn bias<S: Vectors, F: Quantized>() -> i32 {
    if F::Arithmetic::BOUND == SIGNED { S::SIGNED_BIAS } else { F::BIAS }
}

pub const fn kernels<S: Vectors, F: FloatScales>() -> MulMatKernels {
    let bounds_pairs = bounds_pairs::<S, F::Arithmetic>();
    MulMatKernels {
        layout: F::LAYOUT,
        activation_step_bytes: activation_step_bytes::<S, F::Arithmetic>(),
        tile_step_bytes: tile_step_bytes::<F::Arithmetic>(),
        quantization: Quantization { len: STEP, part_len: if bounds_pairs { PART } else { STEP }, bounds_pairs },
        activation_format: u32::from_le_bytes([
            bias::<S, F>() as u8,
            F::Arithmetic::GROUP as u8,
            F::Arithmetic::HAS_MINIMUM as u8,
            1 + bounds_pairs as u8,
        ]),
        prepare: |activation, prepared| quantize::<S, F::Arithmetic>(activation, prepared, bias::<S, F>()),
        pack: |rows, panel, prefetch| {
            S::enter(
                #[inline(always)]
                move |s| panel::pack(s, F::LAYOUT, rows.bytes, rows.stride, panel, prefetch),
            )
        },
        multiply_panels: multiply_panels::<S, F>,
        max_streamed: S::MAX_STREAMED,
        unpack: unpack::<S, F>,
        multiply_tile: multiply_tile::<S, F::Arithmetic>,
        activations_per_pass: S::INT8_ACTIVATIONS,
        passes_per_tile: TILE_ROWS / (2 * S::LANES),
    }
}

/// The bits of the largest magnitude among some `f32`, and perhaps the sums of their pairs. Compared as integers, NaN
/// is the largest, so it reaches the scale and is not lost.
#[inline(always)]
pub(super) fn max_abs<S: Vectors>(s: S, values: &[u8], bounds_pairs: bool) -> u32 {
    let mut max_abs = s.splat(0);
    let magnitude = s.splat(0x7FFF_FFFF);
    for vector in values.chunks_exact(S::BYTES) {
        max_abs = s.max(max_abs, s.and(s.load(vector), magnitude));
        if bounds_pairs {
            max_abs = s.max(max_abs, s.and(s.to_bits(s.sum_pairs(s.load_float(vector))), magnitude));
        }
    }
    s.max_lane(max_abs) as u32
}

/// The scale that takes the [`max_abs`] value to `level`, and its inverse.
#[inline(always)]
pub(super) fn scale_of<S: Vectors>(s: S, max_abs: u32, level: f32) -> (f32, S::Float) {
    let inverse = level / f32::from_bits(max_abs);
    (f32::from_bits(max_abs) / level, s.splat_float(if inverse.is_finite() { inverse } else { 0.0 }))
}

/// Fills `integers` from as many `f32`, and gives their sum.
#[inline(always)]
pub(super) fn round<S: Vectors>(s: S, values: &[u8], inverse: S::Float, integers: &mut [u8]) -> i32 {
    let mut sum = s.splat(0);
    for vector in 0..integers.len() / S::LANES {
        let rounded = s.round(s.mul_float(s.load_float(&values[vector * S::BYTES..]), inverse));
        s.store_i8(rounded, &mut integers[vector * S::LANES..]);
        sum = s.add(sum, rounded);
    }
    s.sum_lanes(sum)
}

#[inline(never)]
fn quantize<S: Vectors, A: Arithmetic>(activation: &[f32], prepared: &mut [u8], bias: i32) {
    S::enter(
        #[inline(always)]
        move |s| {
            let activation: &[u8] = bytemuck::cast_slice(activation);
            for (values, step) in
                activation.chunks_exact(4 * STEP).zip(prepared.chunks_exact_mut(activation_step_bytes::<S, A>()))
            {
                if const { bounds_pairs::<S, A>() } {
                    quantize_in_parts(s, values, step, bias);
                    continue;
                }
                let (scale, inverse) = scale_of(s, max_abs(s, values, false), 127.0);
                step[ACTIVATION_SCALE..][..4].copy_from_slice(&scale.to_ne_bytes());
                for group in 0..groups::<A>() {
                    let sum =
                        round(s, &values[4 * group * A::GROUP..], inverse, &mut step[group * A::GROUP..][..A::GROUP]);
                    let correction = if A::HAS_MINIMUM {
                        (-scale * sum as f32).to_ne_bytes()
                    } else {
                        sum.wrapping_mul(-bias).to_ne_bytes()
                    };
                    step[ACTIVATION_CORRECTIONS + 4 * group..][..4].copy_from_slice(&correction);
                }
            }
        },
    )
}

#[inline(always)]
fn quantize_in_parts<S: Vectors>(s: S, values: &[u8], step: &mut [u8], bias: i32) {
    const MAX: u32 = Quantization::MAX_MULTIPLIER;
    let mut parts = [0; STEP / PART];
    for part in 0..STEP / PART {
        parts[part] = max_abs(s, &values[4 * PART * part..][..4 * PART], true);
    }
    let whole = parts[0].max(parts[1]).max(parts[2].max(parts[3]));
    let (scale, inverse) = scale_of(s, whole, 127.0 * MAX as f32);
    let mut sum = 0;
    for part in 0..STEP / PART {
        let multiplier = ((f32::from_bits(parts[part]) / f32::from_bits(whole) * MAX as f32) as u32).min(MAX - 1) + 1;
        let inverse = s.mul_float(inverse, s.splat_float(1.0 / multiplier as f32));
        sum += multiplier as i32 * round(s, &values[4 * PART * part..], inverse, &mut step[PART * part..][..PART]);
        step[ACTIVATION_MULTIPLIERS + 4 * part..][..4].copy_from_slice(&(multiplier * 0x0001_0001).to_ne_bytes());
    }
    step[ACTIVATION_SCALE..][..4].copy_from_slice(&scale.to_ne_bytes());
    step[ACTIVATION_CORRECTIONS..][..4].copy_from_slice(&sum.wrapping_mul(-bias).to_ne_bytes());
}

/// Adds one group of weights to the sums of `T` activation rows with `V` vectors of rows. This is all of the kernel's
/// float arithmetic.
#[inline(always)]
fn accumulate<S: Vectors, A: Arithmetic, const V: usize, const T: usize>(
    s: S,
    sums: &mut [[S::Float; V]; T],
    group: usize,
    activations: [&[u8]; T],
    integers: impl Fn(usize, usize) -> S::Int,
    scale: impl Fn(usize) -> S::Float,
    minimum: impl Fn(usize) -> S::Float,
) {
    let mut values = activations;
    let mut start = [0; T];
    for t in 0..T {
        values[t] = &activations[t][group * A::GROUP..];
        if !A::HAS_MINIMUM && (A::BOUND != SIGNED || S::SIGNED_BIAS != 0) {
            start[t] = word_at(activations[t], ACTIVATION_CORRECTIONS + 4 * group);
        }
    }
    let quads = A::GROUP / 4;
    let dots: [[S::Int; V]; T] = if const { bounds_pairs::<S, A>() } {
        s.multiplied_dot(
            integers,
            #[inline(always)]
            |t, quad| word_at(activations[t], ACTIVATION_MULTIPLIERS + 4 * (4 * quad / PART)),
            values,
            start,
        )
    } else {
        s.dot(
            A::BOUND,
            quads,
            #[inline(always)]
            |quad, v| integers(group * quads + quad, v),
            values,
            start,
        )
    };
    for t in 0..T {
        let activation_scale = s.as_float(s.splat(word_at(activations[t], ACTIVATION_SCALE)));
        for v in 0..V {
            sums[t][v] = s.mul_add(s.mul_float(s.to_float(dots[t][v]), scale(v)), activation_scale, sums[t][v]);
            if A::HAS_MINIMUM {
                let correction = s.as_float(s.splat(word_at(activations[t], ACTIVATION_CORRECTIONS + 4 * group)));
                sums[t][v] = s.mul_add(minimum(v), correction, sums[t][v]);
            }
        }
    }
}

/// A step's integers, as this instruction set's dot product wants them.
#[inline(always)]
pub(super) fn operands<S: Vectors, F: Quantized>(
    s: S,
    block: Block<S>,
    step: usize,
    codebook: &Codebook,
) -> [S::Int; 8] {
    let mut integers = F::integers(s, block, step, codebook);
    if const { F::Arithmetic::BOUND == SIGNED && S::SIGNED_BIAS != 0 } {
        for quad in &mut integers {
            *quad = s.xor(*quad, s.splat(0x8080_8080));
        }
    }
    integers
}

fn multiply_panels<S: Vectors, F: FloatScales>(panels: Panels, activations: Strided, sums: &mut [PanelSums]) {
    S::enter(
        #[inline(always)]
        move |s| {
            let codebook = panels.codebook;
            let steps = F::LAYOUT.block_len / STEP;
            let len = panels.n_blocks * steps * activation_step_bytes::<S, F::Arithmetic>();
            let activations = Activations::new(activations, sums.len(), len);
            for_each_block(
                s,
                F::LAYOUT,
                panels,
                #[inline(always)]
                |at| {
                    for v in 0..PANEL_ROWS / S::LANES {
                        for step in 0..steps {
                            at.prefetch::<S>(v, step);
                            multiply_step::<S, F>(s, &at, v, step, codebook, activations, sums);
                        }
                    }
                },
            )
        },
    )
}

/// Adds one step of one vector of a panel's rows to the sums of every activation row.
#[inline(always)]
fn multiply_step<S: Vectors, F: FloatScales>(
    s: S,
    at: &PanelBlock,
    vector: usize,
    step: usize,
    codebook: &Codebook,
    activations: Activations,
    sums: &mut [PanelSums],
) {
    let groups = groups::<F::Arithmetic>();
    let block = Block::new(s, at.bytes, vector);
    let integers = operands::<S, F>(s, block, step, codebook);
    let mut scales = [s.splat_float(0.0); 2];
    let mut minimums = scales;
    for group in 0..groups {
        scales[group] = F::scale(s, block, step * groups + group);
        minimums[group] = F::minimum(s, block, step * groups + group);
    }
    let step_bytes = activation_step_bytes::<S, F::Arithmetic>();
    let offset = (at.index * (F::LAYOUT.block_len / STEP) + step) * step_bytes;
    activations.part(offset, step_bytes).for_each(
        sums,
        #[inline(always)]
        |activation, sums| {
            let total = sums.vector::<S>(at.panel, vector);
            let mut sum = [[s.load_float(total)]];
            for group in 0..groups {
                accumulate::<S, F::Arithmetic, 1, 1>(
                    s,
                    &mut sum,
                    group,
                    [activation],
                    #[inline(always)]
                    |quad, _| integers[quad],
                    #[inline(always)]
                    |_| scales[group],
                    #[inline(always)]
                    |_| minimums[group],
                );
            }
            s.store_float(sum[0][0], total);
        },
    );
}

fn unpack<S: Vectors, F: FloatScales>(
    panel: &[u8],
    codebook: &Codebook,
    tile: &mut [u8],
    half: usize,
    prefetch: &mut Prefetch,
) {
    S::enter(
        #[inline(always)]
        move |s| {
            let mut cursor = *prefetch;
            let steps = F::LAYOUT.block_len / STEP;
            let step_bytes = tile_step_bytes::<F::Arithmetic>();
            let groups = groups::<F::Arithmetic>();
            let blocks = panel.chunks_exact(PANEL_ROWS * F::LAYOUT.block_bytes);
            for (bytes, tile) in blocks.zip(tile.chunks_exact_mut(steps * step_bytes)) {
                for step in 0..steps {
                    cursor.step();
                    for v in 0..PANEL_ROWS / S::LANES {
                        let block = Block::new(s, bytes, v);
                        let lines = &mut tile[step * step_bytes..][..step_bytes][half % 2 * LINE / 2 + v * S::BYTES..];
                        let integers = operands::<S, F>(s, block, step, codebook);
                        for quad in 0..8 {
                            s.store(integers[quad], &mut lines[quad * LINE..]);
                        }
                        for group in 0..groups {
                            let factors = &mut lines[TILE_SCALES + group * LINE..];
                            s.store_float(F::scale(s, block, step * groups + group), factors);
                            if F::Arithmetic::HAS_MINIMUM {
                                s.store_float(
                                    F::minimum(s, block, step * groups + group),
                                    &mut factors[groups * LINE..],
                                );
                            }
                        }
                    }
                }
            }
            *prefetch = cursor;
        },
    )
}

fn multiply_tile<S: Vectors, A: Arithmetic>(
    tile: &[u8],
    activations: Strided,
    count: usize,
    sums: StridedMut,
    prefetch: &mut Prefetch,
) {
    for_each_run!(first, T in count, S::INT8_ACTIVATIONS => {
        let steps = tile.len() / tile_step_bytes::<A>();
        let activations = rows::<T>(activations, first, steps * activation_step_bytes::<S, A>());
        multiply_run::<S, A, T>(tile, activations, &mut sums.bytes[first * sums.stride..], sums.stride, prefetch)
    });
}

#[inline(always)]
fn multiply_run<S: Vectors, A: Arithmetic, const T: usize>(
    tile: &[u8],
    activations: [&[u8]; T],
    sums: &mut [u8],
    stride: usize,
    prefetch: &mut Prefetch,
) {
    S::enter(
        #[inline(always)]
        move |s| {
            let mut cursor = *prefetch;
            let steps = tile.len() / tile_step_bytes::<A>();
            assert!(activations.iter().all(|activation| activation.len() == steps * activation_step_bytes::<S, A>()));
            for column in (0..LINE).step_by(2 * S::BYTES) {
                let mut totals = Sums::<S, T>::load(s, &sums[column..], stride);
                for (step, lines) in tile.chunks_exact(tile_step_bytes::<A>()).enumerate() {
                    cursor.step();
                    let mut values = activations;
                    for t in 0..T {
                        let start = step * activation_step_bytes::<S, A>();
                        // SAFETY: `step` is below `steps`, and each activation row holds that many, as asserted above.
                        values[t] =
                            unsafe { activations[t].get_unchecked(start..start + activation_step_bytes::<S, A>()) };
                    }
                    let lines = &lines[column % LINE..];
                    unroll!(group < groups::<A>() => {
                        let factors = &lines[TILE_SCALES + group * LINE..];
                        accumulate::<S, A, 2, T>(s, &mut totals.0, group, values,
                            #[inline(always)] |quad, v| s.load(&lines[quad * LINE + v * S::BYTES..]),
                            #[inline(always)] |v| s.load_float(&factors[v * S::BYTES..]),
                            #[inline(always)] |v| s.load_float(&factors[groups::<A>() * LINE + v * S::BYTES..]));
                    });
                }
                totals.store(s, &mut sums[column..], stride);
            }
            *prefetch = cursor;
        },
    )
}
