//! The plain twin of [`super::multiply`]: one row and one token at a time, through the decoders of `ggml-quant`.
//! It quantizes tokens as the kernels do, so the two differ by the rounding of float sums alone.

use ggml_simd::Rounding;

use super::{Operands, Part, Weights};
use crate::threads::Workers;

pub fn multiply(parts: &[Part], operands: &impl Operands, workers: &Workers) {
    let Some(count) = parts.iter().map(|part| part.tokens.end).max() else { return };
    let len = parts[0].weights.len;
    workers.with_shared(|shared| {
        let mut forms: Vec<_> = parts.iter().flat_map(Part::formats).map(|format| format.product.rounding).collect();
        forms.sort_unstable();
        forms.dedup();
        let [tokens] = shared.slices::<f32, 1>([count.saturating_mul(forms.len() * len)]);
        workers.for_each_chunk(tokens, forms.len() * len, len, |token, copies, scratch| {
            let values = operands.read(token, scratch.slices([len])[0]);
            for (copy, &rounding) in copies.chunks_exact_mut(len).zip(&forms) {
                copy.copy_from_slice(values);
                round_as_token(copy, rounding);
            }
        });
        for (index, part) in parts.iter().enumerate() {
            workers.for_each(part.weights.rows, len * part.tokens.len(), |rows, scratch| {
                let [spare, weights, gates] = scratch.slices::<f32, 3>([len; 3]);
                let spare = bytemuck::cast_slice_mut(spare);
                let times = |matrix: &Weights, row: &[f32], token: usize| {
                    let form = forms.partition_point(|&rounding| rounding < part.format(matrix).product.rounding);
                    dot(row, &tokens[(forms.len() * token + form) * len..][..len])
                };
                for row in rows {
                    decode(&part.weights, row, spare, weights);
                    part.gates.inspect(|matrix| decode(matrix, row, spare, gates));
                    for token in part.tokens.clone() {
                        let product = [times(&part.weights, weights, token)];
                        let mut result = product;
                        if let Some(matrix) = &part.gates {
                            operands.gate(&[times(matrix, gates, token)], &product, &mut result);
                        }
                        operands.write(index, token, row, &result);
                    }
                }
            });
        }
    });
}

fn decode(matrix: &Weights, row: usize, spare: &mut [u8], values: &mut [f32]) {
    ggml_quant::decode(matrix.format.ty, matrix.row(row, spare), values);
}

/// Moves each value to the nearest of the 255 levels that a kernel has for it.
pub fn round_as_token(token: &mut [f32], rounding: Rounding) {
    if rounding == Rounding::NONE {
        return;
    }
    let largest = |values: &[f32]| {
        let pairs = values.chunks(2).filter(|_| rounding.bounds_pairs).map(|pair| pair.iter().sum());
        values.iter().copied().chain(pairs).fold(0.0, |largest, value: f32| value.abs().max(largest))
    };
    let most = if rounding.part_len < rounding.len { Rounding::LARGEST_MULTIPLIER as f32 } else { 1.0 };
    for values in token.chunks_mut(rounding.len) {
        let whole = largest(values);
        let (scale, inverse) = (whole / (127.0 * most), 127.0 * most / whole);
        for part in values.chunks_mut(rounding.part_len) {
            let multiplier = (largest(part) / whole * most).floor().min(most - 1.0) + 1.0;
            let inverse = if inverse.is_finite() { inverse * (1.0 / multiplier) } else { 0.0 };
            part.iter_mut().for_each(|value| *value = (*value * inverse).round_ties_even() * multiplier * scale);
        }
    }
}

pub fn dot(a: &[f32], b: &[f32]) -> f32 {
    vectorized! {
        let ((a, a_rest), (b, b_rest)) = (a.as_chunks::<16>(), b.as_chunks::<16>());
        let mut lanes = [0.0; 16];
        for (a, b) in a.iter().zip(b) {
            for (lane, sum) in lanes.iter_mut().enumerate() {
                *sum += f64::from(a[lane]) * f64::from(b[lane]);
            }
        }
        let rest = a_rest.iter().zip(b_rest).map(|(&a, &b)| f64::from(a) * f64::from(b));
        lanes.into_iter().chain(rest).sum::<f64>() as f32
    }
}
