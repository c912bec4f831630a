//! `mul_mat` of weights in super-blocks, whose groups have integer scales as in the K-quants, with activation rows
//! quantized to int8 a block at a time. A block is summed exactly in integers, so float arithmetic comes once in 256
//! weights.

use super::integer::{self, groups, max_abs, round, scale_of};
use super::streamed::{Activations, MAX_STREAMED, PanelBlock, PanelSums, Panels, for_each_block};
use super::{MulMatKernels, Quantization, STEP, Strided, StridedMut, TILE_ROWS, for_each_run, rows};
use crate::formats::{Arithmetic, Codebook, IntegerScales};
use crate::panel::{self, Block, PANEL_ROWS};
use crate::prefetch::Prefetch;
use crate::vectors::{SIGNED, Vectors, word_at};

const BLOCK: usize = 256;
const STEPS: usize = BLOCK / STEP;

// A block of an activation row: its values, the `i16` sums of each 16 of them and of each 32, and their `f32` scale.
const ACTIVATION_SUMS_OF_16: usize = BLOCK;
const ACTIVATION_SUMS_OF_32: usize = ACTIVATION_SUMS_OF_16 + BLOCK / 8;
const ACTIVATION_SCALE: usize = ACTIVATION_SUMS_OF_32 + BLOCK / 16;
const ACTIVATION_BLOCK: usize = 320;

// A block of a tile: lines of one word for each row. Each step has eight lines of integers and a line for each group's
// scale. Then come the *offsets*, and the factors of the scales and of the minimums.
//
// An offset is what the sum of a group's values is multiplied by, two to a word: the group's minimum, or else what
// cancels its weights' bias.
const LINE: usize = 4 * TILE_ROWS;

const fn step_bytes<A: Arithmetic>() -> usize {
    LINE * (8 + groups::<A>())
}

const fn offset_words<A: Arithmetic>() -> usize {
    BLOCK / A::GROUP / 2
}

const fn tile_block_bytes<A: Arithmetic>() -> usize {
    STEPS * step_bytes::<A>() + LINE * (offset_words::<A>() + 2)
}

const fn has_offsets<S: Vectors, A: Arithmetic>() -> bool {
    A::HAS_MINIMUM || if A::BOUND == SIGNED { S::SIGNED_BIAS != 0 } else { !S::PREFERS_SIGNED }
}

pub const fn kernels<S: Vectors, F: IntegerScales>() -> MulMatKernels {
    assert!(F::LAYOUT.block_len == BLOCK);
    let bounds_pairs = integer::bounds_pairs::<S, F::Arithmetic>();
    MulMatKernels {
        layout: F::LAYOUT,
        activation_step_bytes: ACTIVATION_BLOCK / STEPS,
        tile_step_bytes: tile_block_bytes::<F::Arithmetic>() / STEPS,
        quantization: Quantization { len: BLOCK, part_len: BLOCK, bounds_pairs },
        activation_format: 1 + bounds_pairs as u32,
        prepare: if bounds_pairs { quantize::<S, true> } else { quantize::<S, false> },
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

fn quantize<S: Vectors, const BOUNDS_PAIRS: bool>(activation: &[f32], prepared: &mut [u8]) {
    S::enter(
        #[inline(always)]
        move |s| {
            let activation: &[u8] = bytemuck::cast_slice(activation);
            for (values, block) in activation.chunks_exact(4 * BLOCK).zip(prepared.chunks_exact_mut(ACTIVATION_BLOCK)) {
                let (scale, inverse) = scale_of(s, max_abs(s, values, BOUNDS_PAIRS), 127.0);
                block[ACTIVATION_SCALE..][..4].copy_from_slice(&scale.to_ne_bytes());
                for step in 0..STEPS {
                    let mut sums = [0; 2];
                    for half in 0..2 {
                        let first = step * STEP + half * 16;
                        sums[half] = round(s, &values[4 * first..], inverse, &mut block[first..][..16]) as i16;
                    }
                    block[ACTIVATION_SUMS_OF_16 + 4 * step..][..4].copy_from_slice(bytemuck::bytes_of(&sums));
                    block[ACTIVATION_SUMS_OF_32 + 2 * step..][..2].copy_from_slice(&(sums[0] + sums[1]).to_ne_bytes());
                }
            }
        },
    )
}

/// A step's integers, as this instruction set's dot product wants them.
#[inline(always)]
fn operands<S: Vectors, F: IntegerScales>(s: S, block: Block<S>, step: usize, codebook: &Codebook) -> [S::Int; 8] {
    let mut integers = integer::operands::<S, F>(s, block, step, codebook);
    if const { S::PREFERS_SIGNED && F::BIAS != 0 } {
        for quad in &mut integers {
            *quad = s.xor(s.add(*quad, s.splat((128 - F::BIAS as u32) * 0x0101_0101)), s.splat(0x8080_8080));
        }
    }
    integers
}

#[inline(always)]
fn offsets<S: Vectors, F: IntegerScales>(s: S, block: Block<S>, word: usize) -> S::Int {
    let mut pair = [s.splat(0); 2];
    for half in 0..2 {
        pair[half] = if F::Arithmetic::HAS_MINIMUM {
            F::minimum(s, block, 2 * word + half)
        } else {
            s.mul(F::scale(s, block, 2 * word + half), s.splat(integer::bias::<S, F>().wrapping_neg() as u32))
        };
    }
    s.or(s.field(pair[0], 0, 16), s.shift_left(pair[1], 16))
}

/// The factors of a block's scales and of its minimums.
#[inline(always)]
fn factors<S: Vectors, F: IntegerScales>(s: S, block: Block<S>) -> [S::Float; 2] {
    [F::scale_factor(s, block), s.mul_float(F::minimum_factor(s, block), s.splat_float(-1.0))]
}

/// Adds a block, whose scaled dot products sum to `dots`, to `total`. This is all of the kernel's float arithmetic.
#[inline(always)]
fn finish<S: Vectors, A: Arithmetic>(
    s: S,
    dots: S::Int,
    offsets: impl Fn(usize) -> S::Int,
    [scale_factor, minimum_factor]: [S::Float; 2],
    activation: &[u8],
    total: &mut [u8],
) {
    let mut shift = s.splat(0);
    if const { has_offsets::<S, A>() } {
        let sums = &activation[if A::GROUP == 16 { ACTIVATION_SUMS_OF_16 } else { ACTIVATION_SUMS_OF_32 }..];
        for word in 0..offset_words::<A>() {
            shift = s.add(shift, s.dot_i16(offsets(word), s.splat(word_at(sums, 4 * word))));
        }
    }
    let block = if A::HAS_MINIMUM {
        s.mul_add(s.to_float(shift), minimum_factor, s.mul_float(s.to_float(dots), scale_factor))
    } else {
        s.mul_float(s.to_float(s.add(dots, shift)), scale_factor)
    };
    s.store_float(
        s.mul_add(block, s.as_float(s.splat(word_at(activation, ACTIVATION_SCALE))), s.load_float(total)),
        total,
    );
}

/// Runs `body` for each step of a block: in a loop, or with a copy of it for each.
#[inline(always)]
fn for_each_step<F: IntegerScales>(mut body: impl FnMut(usize)) {
    if const { F::IS_UNROLLED } {
        unroll!(step < STEPS => { body(step) });
    } else {
        for step in 0..STEPS {
            body(step);
        }
    }
}

/// Gives a panel's step one step of the prefetch, though each of its vectors passes over it.
#[inline(always)]
fn advance_prefetch<S: Vectors>(cursor: &mut Prefetch, step: usize) {
    if step.is_multiple_of(PANEL_ROWS / S::LANES) {
        cursor.step();
    }
}

fn multiply_panels<S: Vectors, F: IntegerScales>(panels: Panels, activations: Strided, sums: &mut [PanelSums]) {
    S::enter(
        #[inline(always)]
        move |s| {
            let codebook = panels.codebook;
            let mut dots = [s.splat(0); MAX_STREAMED];
            let dots = &mut dots[..sums.len()];
            let activations = Activations::new(activations, sums.len(), panels.n_blocks * ACTIVATION_BLOCK);
            for_each_block(
                s,
                F::LAYOUT,
                panels,
                #[inline(always)]
                |at| {
                    let activations = activations.part(at.index * ACTIVATION_BLOCK, ACTIVATION_BLOCK);
                    for v in 0..PANEL_ROWS / S::LANES {
                        dot_block::<S, F>(s, &at, v, codebook, activations, dots);
                        finish_block::<S, F>(s, &at, v, activations, dots, sums);
                    }
                },
            )
        },
    )
}

/// Adds the scaled dot products of one vector of a panel's rows to each activation row's entry of `dots`.
#[inline(always)]
fn dot_block<S: Vectors, F: IntegerScales>(
    s: S,
    at: &PanelBlock,
    vector: usize,
    codebook: &Codebook,
    activations: Activations,
    dots: &mut [S::Int],
) {
    let groups = groups::<F::Arithmetic>();
    let quads = F::Arithmetic::GROUP / 4;
    let block = Block::new(s, at.bytes, vector);
    for_each_step::<F>(
        #[inline(always)]
        |step| {
            at.prefetch::<S>(vector, step);
            let integers = operands::<S, F>(s, block, step, codebook);
            let mut scales = [s.splat(0); 2];
            for group in 0..groups {
                scales[group] = s.scale_operand(F::scale(s, block, step * groups + group));
            }
            activations.for_each(
                dots,
                #[inline(always)]
                |activation, dot| {
                    let mut sum = [[*dot]];
                    for group in 0..groups {
                        s.add_scaled_dot(
                            F::Arithmetic::BOUND,
                            quads,
                            #[inline(always)]
                            |quad, _| integers[group * quads + quad],
                            #[inline(always)]
                            |_| scales[group],
                            [&activation[step * STEP + 4 * group * quads..]],
                            &mut sum,
                        );
                    }
                    *dot = sum[0][0];
                },
            );
        },
    );
}

/// Adds each activation row's entry of `dots` to its sums, and zeroes it.
#[inline(always)]
fn finish_block<S: Vectors, F: IntegerScales>(
    s: S,
    at: &PanelBlock,
    vector: usize,
    activations: Activations,
    dots: &mut [S::Int],
    sums: &mut [PanelSums],
) {
    let block = Block::new(s, at.bytes, vector);
    let factors = factors::<S, F>(s, block);
    let mut words = [s.splat(0); 8];
    unroll!(word < offset_words::<F::Arithmetic>() => { words[word] = offsets::<S, F>(s, block, word) });
    let mut dots = dots.iter_mut();
    activations.for_each(
        sums,
        #[inline(always)]
        |activation, sums| {
            let dot = core::mem::replace(dots.next().expect("each activation row has a dot product"), s.splat(0));
            let total = sums.vector::<S>(at.panel, vector);
            finish::<S, F::Arithmetic>(
                s,
                dot,
                #[inline(always)]
                |word| words[word],
                factors,
                activation,
                total,
            );
        },
    );
}

fn unpack<S: Vectors, F: IntegerScales>(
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
            let groups = groups::<F::Arithmetic>();
            let step_bytes = step_bytes::<F::Arithmetic>();
            let blocks = panel.chunks_exact(PANEL_ROWS * F::LAYOUT.block_bytes);
            for (bytes, tile) in blocks.zip(tile.chunks_exact_mut(tile_block_bytes::<F::Arithmetic>())) {
                for v in 0..PANEL_ROWS / S::LANES {
                    let block = Block::new(s, bytes, v);
                    let tile = &mut tile[half % 2 * LINE / 2 + v * S::BYTES..];
                    for_each_step::<F>(
                        #[inline(always)]
                        |step| {
                            advance_prefetch::<S>(&mut cursor, step);
                            let integers = operands::<S, F>(s, block, step, codebook);
                            let lines = &mut tile[step * step_bytes..];
                            for quad in 0..8 {
                                s.store(integers[quad], &mut lines[quad * LINE..]);
                            }
                            for group in 0..groups {
                                s.store(
                                    s.scale_operand(F::scale(s, block, step * groups + group)),
                                    &mut lines[(8 + group) * LINE..],
                                );
                            }
                        },
                    );
                    let rest = &mut tile[STEPS * step_bytes..];
                    let words = offset_words::<F::Arithmetic>();
                    if const { has_offsets::<S, F::Arithmetic>() } {
                        for word in 0..words {
                            s.store(offsets::<S, F>(s, block, word), &mut rest[word * LINE..]);
                        }
                    }
                    let factors = factors::<S, F>(s, block);
                    for which in 0..2 {
                        s.store_float(factors[which], &mut rest[(words + which) * LINE..]);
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
        let activations = rows::<T>(activations, first, tile.len() / tile_block_bytes::<A>() * ACTIVATION_BLOCK);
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
            let quads = A::GROUP / 4;
            for (index, lines) in tile.chunks_exact(tile_block_bytes::<A>()).enumerate() {
                let mut blocks = [&[0; ACTIVATION_BLOCK]; T];
                for t in 0..T {
                    blocks[t] = &activations[t].as_chunks().0[index];
                }
                for pair in 0..LINE / (2 * S::BYTES) {
                    let column = 2 * pair * S::BYTES;
                    let mut dots = [[s.splat(0); 2]; T];
                    let mut rest = &lines[column..];
                    for step in 0..STEPS {
                        cursor.step();
                        let lines;
                        (lines, rest) = rest.split_at(step_bytes::<A>());
                        for group in 0..groups::<A>() {
                            let mut values = [&lines[..0]; T];
                            for t in 0..T {
                                values[t] = &blocks[t][step * STEP..][..STEP][4 * group * quads..];
                            }
                            s.add_scaled_dot(
                                A::BOUND,
                                quads,
                                #[inline(always)]
                                |quad, v| s.load(&lines[(group * quads + quad) * LINE + v * S::BYTES..]),
                                #[inline(always)]
                                |v| s.load(&lines[(8 + group) * LINE + v * S::BYTES..]),
                                values,
                                &mut dots,
                            );
                        }
                    }
                    let rest = &rest[..(offset_words::<A>() + 1) * LINE + 2 * S::BYTES];
                    unroll!(t < T => {
                        let totals = &mut sums[t * stride + column..][..2 * S::BYTES];
                        for v in 0..2 {
                            let factors = &rest[offset_words::<A>() * LINE + v * S::BYTES..];
                            finish::<S, A>(s, dots[t][v],
                                #[inline(always)] |word| s.load(&rest[word * LINE + v * S::BYTES..]),
                                [s.load_float(factors), s.load_float(&factors[LINE..])],
                                blocks[t], &mut totals[v * S::BYTES..]);
                        }
                    });
                }
            }
            *prefetch = cursor;
        },
    )
}
