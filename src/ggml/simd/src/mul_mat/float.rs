//! `mul_mat` of float weights with `f32` activation rows. A tile is one line of [`TILE_ROWS`] `f32` for each position.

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
        multiply_rows: Some(super::direct::multiply_rows::<S, F>),
        unpack: unpack::<S, F>,
        multiply_tile: multiply_tile::<S>,
        activations_per_pass: S::FLOAT_ACTIVATIONS,
        passes_per_tile: TILE_ROWS / (2 * S::LANES),
    }
}

fn multiply_panels<S: Vectors, F: Floats>(
    panels: Strided,
    _: &Codebook,
    activation: &[u8],
    sums: &mut [[f32; PANEL_ROWS]],
    prefetch: &mut Prefetch,
) {
    // A sum is one chain of additions, so it takes several panels at once to hide their latency.
    if let Ok(sums) = <&mut [_; STREAMS]>::try_from(&mut *sums) {
        return multiply_side_by_side::<S, F, STREAMS>(panels, activation, sums, prefetch);
    }
    for (index, sums) in sums.iter_mut().enumerate() {
        let panel = Strided { bytes: &panels.bytes[index * panels.stride..], ..panels };
        multiply_side_by_side::<S, F, 1>(panel, activation, core::array::from_mut(sums), prefetch);
    }
}

#[inline(always)]
fn multiply_side_by_side<S: Vectors, F: Floats, const P: usize>(
    panels: Strided,
    activation: &[u8],
    sums: &mut [[f32; PANEL_ROWS]; P],
    prefetch: &mut Prefetch,
) {
    S::enter(
        #[inline(always)]
        move |s| {
            const WORD: usize = 4 * PANEL_ROWS;
            let mut cursor = *prefetch;
            let values = activation.chunks_exact(4 * F::PER_WORD);
            let panels = rows::<P>(panels, 0, values.len() * WORD);
            let mut totals = [[s.splat_float(0.0); 4]; P];
            for p in 0..P {
                for v in 0..PANEL_ROWS / S::LANES {
                    totals[p][v] = s.load_float(&bytemuck::bytes_of(&sums[p])[v * S::BYTES..]);
                }
            }
            for (word, values) in values.enumerate() {
                if word.is_multiple_of(STEP / F::PER_WORD / P) {
                    cursor.step();
                }
                for p in 0..P {
                    let words = &panels[p].as_chunks::<WORD>().0[word];
                    for v in 0..PANEL_ROWS / S::LANES {
                        let weights = Block::new(s, words, v).word(0);
                        for index in 0..F::PER_WORD {
                            let value = s.as_float(s.splat(word_at(values, 4 * index)));
                            totals[p][v] = s.mul_add(F::weight(s, weights, index), value, totals[p][v]);
                        }
                    }
                }
            }
            for p in 0..P {
                for v in 0..PANEL_ROWS / S::LANES {
                    s.store_float(totals[p][v], &mut bytemuck::bytes_of_mut(&mut sums[p])[v * S::BYTES..]);
                }
            }
            *prefetch = cursor;
        },
    )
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
