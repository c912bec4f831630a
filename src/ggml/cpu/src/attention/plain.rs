//! The plain twin of attention: for each query, all scores, a softmax, and a weighted sum.

use ggml_simd::Kernels;
use half::f16;

use super::Attention;
use crate::array::{Array, Results};
use crate::matmul::Format;
use crate::matmul::plain::{dot, round_as_token};
use crate::threads::Workers;

pub(super) fn attend(attention: &Attention, kernels: &Kernels, results: Results, workers: &Workers) {
    let [key_len, tokens, heads, slices] = attention.queries.ne;
    let (cells, value_len) = (attention.cells(), attention.values.ne[0]);
    let rounding = Format::new(attention.keys.ty, kernels).expect("the keys' type can be multiplied").product.rounding;
    workers.for_each(tokens * heads * slices, cells * (key_len + value_len), |indices, scratch| {
        let [query, spare, scores, result] =
            scratch.slices::<f32, 4>([key_len, key_len.max(value_len), cells, value_len]);
        for index in indices {
            let at @ [_, head, slice] = [index % tokens, index / tokens % heads, index / (tokens * heads)];
            let [keys, values] = [attention.keys, attention.values]
                .map(|all| Array { bytes: attention.rows_for(&all, head, slice), ..all });
            query.copy_from_slice(attention.queries.floats(at, spare));
            round_as_token(query, rounding);

            let (mask, slope) = (attention.mask_for(at), attention.slope(head));
            for (cell, score) in scores.iter_mut().enumerate() {
                let bias = mask.map_or(0.0, |mask| f16::from_le_bytes([mask[2 * cell], mask[2 * cell + 1]]).to_f32());
                *score = match attention.row_of(cell, slice).filter(|_| bias != f32::NEG_INFINITY) {
                    None => f32::NEG_INFINITY,
                    Some(row) => {
                        let (scaled, cap) =
                            (attention.scale * dot(query, keys.floats([row, 0, 0], spare)), attention.softcap);
                        slope * bias + if cap == 0.0 { scaled } else { cap * (scaled / cap).tanh() }
                    }
                };
            }

            let sink = attention.sink_for(head).unwrap_or(f32::NEG_INFINITY);
            let highest = scores.iter().fold(sink, |highest, &score| highest.max(score));
            let total: f64 = scores.iter().chain([&sink]).map(|score| f64::from((score - highest).exp())).sum();
            result.fill(0.0);
            for (cell, &score) in scores.iter().enumerate().filter(|(_, score)| **score != f32::NEG_INFINITY) {
                let row = attention.row_of(cell, slice).expect("padding has no score");
                let weight = (score - highest).exp() / total as f32;
                result
                    .iter_mut()
                    .zip(values.floats([row, 0, 0], spare))
                    .for_each(|(sum, value)| *sum += weight * value);
            }
            // SAFETY: each query has its own row, and the results overlap no operand.
            unsafe { results.write(attention.result_row(at), 0, result) };
        }
    });
}
