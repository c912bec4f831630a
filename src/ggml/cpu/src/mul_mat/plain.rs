//! The plain twin of [`super::multiply`]: one row and one activation row at a time, through the decoders of
//! `ggml-quant`. It quantizes activation rows as the kernels do, so the two differ by the rounding of float sums alone.

use ggml_simd::Quantization;

use super::{Operands, Part, Weights};
use crate::threads::Workers;

pub fn multiply(parts: &[Part], operands: &impl Operands, workers: &Workers) {
    let Some(n_activations) = parts.iter().map(|part| part.activations.end).max() else { return };
    let len = parts[0].weights.len;
    workers.with_shared(|shared| {
        let mut forms: Vec<_> =
            parts.iter().flat_map(Part::formats).map(|format| format.kernels.quantization).collect();
        forms.sort_unstable();
        forms.dedup();
        let [activations] = shared.slices::<f32, 1>([n_activations.saturating_mul(forms.len() * len)]);
        workers.for_each_chunk(activations, forms.len() * len, len, |activation, copies, scratch| {
            let values = operands.read(activation, scratch.slices([len])[0]);
            for (copy, &quantization) in copies.chunks_exact_mut(len).zip(&forms) {
                copy.copy_from_slice(values);
                quantize_activations(copy, quantization);
            }
        });
        for (index, part) in parts.iter().enumerate() {
            workers.for_each(part.weights.rows, len * part.activations.len(), |rows, scratch| {
                let [spare, weights, gates] = scratch.slices::<f32, 3>([len; 3]);
                let spare = bytemuck::cast_slice_mut(spare);
                let dot_with = |matrix: &Weights, row: &[f32], activation: usize| {
                    let form =
                        forms.partition_point(|&quantization| quantization < part.format(matrix).kernels.quantization);
                    dot(row, &activations[(forms.len() * activation + form) * len..][..len])
                };
                for row in rows {
                    decode(&part.weights, row, spare, weights);
                    if let Some(matrix) = &part.gates {
                        decode(matrix, row, spare, gates);
                    }
                    for activation in part.activations.clone() {
                        let up = [dot_with(&part.weights, weights, activation)];
                        let mut result = up;
                        if let Some(matrix) = &part.gates {
                            operands.glu(&[dot_with(matrix, gates, activation)], &up, &mut result);
                        }
                        operands.write(index, activation, row, &result);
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
pub fn quantize_activations(activation: &mut [f32], quantization: Quantization) {
    if quantization == Quantization::NONE {
        return;
    }
    let max_abs = |values: &[f32]| {
        let paired = if quantization.bounds_pairs { values } else { &[] };
        let pairs = paired.chunks(2).map(|pair| pair.iter().sum());
        values.iter().copied().chain(pairs).fold(0.0, |max_abs, value: f32| value.abs().max(max_abs))
    };
    let max_multiplier =
        if quantization.part_len < quantization.len { Quantization::MAX_MULTIPLIER as f32 } else { 1.0 };
    for values in activation.chunks_mut(quantization.len) {
        let whole = max_abs(values);
        let scale = whole / (127.0 * max_multiplier);
        let inverse = 127.0 * max_multiplier / whole;
        for part in values.chunks_mut(quantization.part_len) {
            let multiplier = (max_abs(part) / whole * max_multiplier).floor().min(max_multiplier - 1.0) + 1.0;
            let inverse = if inverse.is_finite() { inverse * (1.0 / multiplier) } else { 0.0 };
            for value in part.iter_mut() {
                *value = (*value * inverse).round_ties_even() * multiplier * scale;
            }
        }
    }
}

pub fn dot(a: &[f32], b: &[f32]) -> f32 {
    vectorized! {
        let (a, a_rest) = a.as_chunks::<16>();
        let (b, b_rest) = b.as_chunks::<16>();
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
