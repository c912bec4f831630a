//! The plain twin of [`super::multiply`]: one row and one token at a time, through the decoders of `ggml-quant`.
//! It quantizes tokens as the kernels do, so the two differ by the rounding of float sums alone.

use ggml_simd::STEP;

use super::{Operands, Part, Weights};
use crate::threads::Workers;

pub fn multiply(parts: &[Part], operands: &impl Operands, workers: &Workers) {
    let Some(count) = parts.iter().map(|part| part.tokens.end).max() else { return };
    let len = parts[0].weights.len;
    workers.with_shared(|shared| {
        // Each token as it is, and then as it is after quantization.
        let [tokens] = shared.slices::<f32, 1>([count.saturating_mul(2 * len)]);
        workers.for_each_chunk(tokens, 2 * len, len, |token, both, scratch| {
            let (exact, rounded) = both.split_at_mut(len);
            exact.copy_from_slice(operands.read(token, scratch.slices([len])[0]));
            rounded.copy_from_slice(exact);
            rounded.chunks_mut(STEP).for_each(round_to_eight_bits);
        });
        for (index, part) in parts.iter().enumerate() {
            workers.for_each(part.weights.rows, len * part.tokens.len(), |rows, scratch| {
                let [spare, weights, gates] = scratch.slices::<f32, 3>([len; 3]);
                let spare = bytemuck::cast_slice_mut(spare);
                let times = |matrix: &Weights, row: &[f32], token: usize| {
                    let is_rounded = usize::from(matrix.format.ty.is_quantized() && !part.is_exact);
                    dot(row, &tokens[(2 * token + is_rounded) * len..][..len])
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

/// Moves each value to the nearest of 255 levels that reach the largest of them.
pub fn round_to_eight_bits(values: &mut [f32]) {
    let largest = values.iter().fold(0.0, |largest, value| value.abs().max(largest));
    let (scale, inverse) = (largest / 127.0, 127.0 / largest);
    let inverse = if inverse.is_finite() { inverse } else { 0.0 };
    values.iter_mut().for_each(|value| *value = (*value * inverse).round_ties_even() * scale);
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
