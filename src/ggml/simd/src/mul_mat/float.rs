//! `mul_mat` of float weights with `f32` activation rows. A tile is one line of [`TILE_ROWS`] `f32` for each position.

use super::direct::{ACTIVATIONS_PER_READ, multiply_rows};
use super::streamed::{PanelSums, Panels};
use super::{MulMatKernels, Quantization, STEP, Strided, StridedMut, Sums, TILE_ROWS, for_each_run, rows};
use crate::formats::Codebook;
use crate::formats::floats::Floats;
use crate::panel::{self, Block, PANEL_ROWS};
use crate::prefetch::{Prefetch, STREAMS};
use crate::vectors::{Vectors, word_at};

const LINE: usize = 4 * TILE_ROWS;

pub const fn kernels<S: Vectors, F: Floats>() -> MulMatKernels {
    MulMatKernels {
        layout: F::LAYOUT,
        activation_step_bytes: 4 * STEP,
        tile_step_bytes: LINE * STEP,
        quantization: Quantization::NONE,
        activation_format: 0,
        prepare: |activation, prepared| {
            prepared[..4 * activation.len()].copy_from_slice(bytemuck::cast_slice(activation))
        },
        pack: |rows, panel, prefetch| {
            S::enter(
                #[inline(always)]
                move |s| panel::pack(s, F::LAYOUT, rows.bytes, rows.stride, panel, prefetch),
            )
        },
        multiply_panels: multiply_panels::<S, F>,
        max_streamed: ACTIVATIONS_PER_READ,
        unpack: unpack::<S, F>,
        multiply_tile: multiply_tile::<S>,
        activations_per_pass: S::FLOAT_ACTIVATIONS,
        passes_per_tile: TILE_ROWS / (2 * S::LANES),
    }
}

fn multiply_panels<S: Vectors, F: Floats>(mut panels: Panels, activations: Strided, sums: &mut [PanelSums]) {
    if let Some(unpacked) = panels.unpacked.take() {
        return multiply_rows::<S, F>(&panels, unpacked, activations, sums);
    }
    // A sum is one chain of additions, so a single activation row takes several panels at once to hide their latency.
    if sums.len() == 1 && panels.count == STREAMS {
        return multiply_side_by_side::<S, F, STREAMS, 1>(
            &panels,
            rows(activations, 0, 4 * STEP * panels.n_blocks),
            sums,
        );
    }
    for_each_run!(first, T in sums.len(), ACTIVATIONS_PER_READ => {
        let activations = rows::<T>(activations, first, 4 * STEP * panels.n_blocks);
        multiply_side_by_side::<S, F, 1, T>(&panels, activations, &mut sums[first..])
    });
}

/// Multiplies `P` panels at a time by `T` activation rows.
#[inline(always)]
fn multiply_side_by_side<S: Vectors, F: Floats, const P: usize, const T: usize>(
    panels: &Panels,
    activations: [&[u8]; T],
    sums: &mut [PanelSums],
) {
    S::enter(
        #[inline(always)]
        move |s| {
            const WORD: usize = 4 * PANEL_ROWS;
            let size = PANEL_ROWS * F::LAYOUT.block_bytes;
            let sums = &mut sums[..T];
            let mut upcoming = panels.upcoming;
            for index in 0..panels.n_blocks {
                let mut values = activations;
                for t in 0..T {
                    values[t] = &activations[t][4 * STEP * index..][..4 * STEP];
                }
                for first in (0..panels.count).step_by(P) {
                    let blocks =
                        rows::<P>(Strided { bytes: &panels.bytes[index * size..], stride: panels.gap }, first, size);
                    let mut totals = [[[s.splat_float(0.0); 4]; T]; P];
                    for p in 0..P {
                        for t in 0..T {
                            for v in 0..PANEL_ROWS / S::LANES {
                                totals[p][t][v] = s.load_float(sums[t].vector::<S>(first + p, v));
                            }
                        }
                    }
                    // Four words of each panel take up as many cache lines.
                    for four in 0..STEP / F::PER_WORD / 4 {
                        upcoming.request_part(P * WORD, 0, 1);
                        upcoming = upcoming.advanced(P * WORD);
                        unroll!(word < 4 => {
                            let word = 4 * four + word;
                            for p in 0..P {
                                add_word::<S, F, T>(s, &blocks[p][word * WORD..][..WORD], values, word, &mut totals[p]);
                            }
                        });
                    }
                    for p in 0..P {
                        for t in 0..T {
                            for v in 0..PANEL_ROWS / S::LANES {
                                s.store_float(totals[p][t][v], sums[t].vector::<S>(first + p, v));
                            }
                        }
                    }
                }
            }
        },
    )
}

/// Adds the products of word number `word` of a step, for each of a panel's rows.
#[inline(always)]
fn add_word<S: Vectors, F: Floats, const T: usize>(
    s: S,
    words: &[u8],
    values: [&[u8]; T],
    word: usize,
    totals: &mut [[S::Float; 4]; T],
) {
    for v in 0..PANEL_ROWS / S::LANES {
        for index in 0..F::PER_WORD {
            let weights = F::weight(s, Block::new(s, words, v).word(0), index);
            for t in 0..T {
                let value = s.as_float(s.splat(word_at(values[t], 4 * (word * F::PER_WORD + index))));
                totals[t][v] = s.mul_add(weights, value, totals[t][v]);
            }
        }
    }
}

fn unpack<S: Vectors, F: Floats>(panel: &[u8], _: &Codebook, tile: &mut [u8], half: usize, prefetch: &mut Prefetch) {
    S::enter(
        #[inline(always)]
        move |s| {
            let mut cursor = *prefetch;
            for (word, (bytes, lines)) in
                panel.chunks_exact(4 * PANEL_ROWS).zip(tile.chunks_exact_mut(F::PER_WORD * LINE)).enumerate()
            {
                if word.is_multiple_of(STEP / F::PER_WORD) {
                    cursor.step();
                }
                for v in 0..PANEL_ROWS / S::LANES {
                    let weights = Block::new(s, bytes, v).word(0);
                    for index in 0..F::PER_WORD {
                        let at = index * LINE + half % 2 * LINE / 2 + v * S::BYTES;
                        s.store_float(F::weight(s, weights, index), &mut lines[at..]);
                    }
                }
            }
            *prefetch = cursor;
        },
    )
}

/// Unlike an integer tile, this one may end in the middle of a step.
fn multiply_tile<S: Vectors>(
    tile: &[u8],
    activations: Strided,
    count: usize,
    sums: StridedMut,
    prefetch: &mut Prefetch,
) {
    for_each_run!(first, T in count, S::FLOAT_ACTIVATIONS => {
        let activations = rows::<T>(activations, first, tile.len() / LINE * 4);
        multiply_run::<S, T>(tile, activations, &mut sums.bytes[first * sums.stride..], sums.stride, prefetch)
    });
}

#[inline(always)]
fn multiply_run<S: Vectors, const T: usize>(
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
            let lines = tile.as_chunks::<LINE>().0;
            assert!(activations.iter().all(|activation| activation.len() == 4 * lines.len()));
            for column in (0..LINE).step_by(2 * S::BYTES) {
                let mut totals = Sums::<S, T>::load(s, &sums[column..], stride);
                for (step, lines) in lines.chunks(STEP).enumerate() {
                    cursor.step();
                    for (in_step, line) in lines.iter().enumerate() {
                        let line = &line[column % LINE..];
                        let weights = [s.load_float(line), s.load_float(&line[S::BYTES..])];
                        for t in 0..T {
                            // SAFETY: each activation row has a value for every line, as asserted above.
                            let value = unsafe {
                                activations[t].as_ptr().cast::<f32>().add(step * STEP + in_step).read_unaligned()
                            };
                            for v in 0..2 {
                                totals.0[t][v] = s.mul_add(weights[v], s.splat_float(value), totals.0[t][v]);
                            }
                        }
                    }
                }
                totals.store(s, &mut sums[column..], stride);
            }
            *prefetch = cursor;
        },
    )
}
