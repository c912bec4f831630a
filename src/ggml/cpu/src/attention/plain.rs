//! The plain twin of attention: for each query, all scores, a softmax, and a weighted sum.

use ggml_simd::Kernels;
use half::f16;

use super::Attention;
use crate::mul_mat::Format;
use crate::mul_mat::plain::{dot, quantize_activations};
use crate::output::Output;
use crate::threads::Workers;

pub(super) fn attend(attention: &Attention, kernels: &Kernels, output: Output, workers: &Workers) {
    let [head_dim, n_tokens, n_head, n_seqs] = attention.queries.ne;
    let n_kv = attention.n_kv();
    let head_dim_v = attention.values.ne[0];
    let quantization =
        Format::new(attention.keys.ty, kernels).expect("the keys' type can be multiplied").kernels.quantization;
    workers.for_each(n_tokens * n_head * n_seqs, n_kv * (head_dim + head_dim_v), |indices, scratch| {
        let [query, spare, scores, result] =
            scratch.slices::<f32, 4>([head_dim, head_dim.max(head_dim_v), n_kv, head_dim_v]);
        for index in indices {
            let at @ [_, head, seq] = [index % n_tokens, index / n_tokens % n_head, index / (n_tokens * n_head)];
            let [keys, values] = [&attention.keys, &attention.values].map(|kv| {
                let [_, i2, i3] = attention.first_kv_row(kv, head, seq);
                kv.part([0, 0, i2, i3], [kv.ne[0], kv.ne[1], 1, 1])
            });
            query.copy_from_slice(attention.queries.row(at).floats(spare));
            quantize_activations(query, quantization);

            let mask = attention.mask_for(at);
            let slope = attention.slope(head);
            for (cell, score) in scores.iter_mut().enumerate() {
                let bias = mask.map_or(0.0, |mask| f16::from_le_bytes([mask[2 * cell], mask[2 * cell + 1]]).to_f32());
                *score = f32::NEG_INFINITY;
                if let Some(row) = attention.row_of(cell, seq)
                    && bias != f32::NEG_INFINITY
                {
                    let scaled = attention.scale * dot(query, keys.row([row, 0, 0]).floats(spare));
                    let cap = attention.logit_softcap;
                    *score = slope * bias + if cap == 0.0 { scaled } else { cap * (scaled / cap).tanh() };
                }
            }

            let sink = attention.sink_for(head).unwrap_or(f32::NEG_INFINITY);
            let max = scores.iter().fold(sink, |max, &score| max.max(score));
            let total: f64 = scores.iter().chain([&sink]).map(|score| f64::from((score - max).exp())).sum();
            result.fill(0.0);
            for (cell, &score) in scores.iter().enumerate().filter(|(_, score)| **score != f32::NEG_INFINITY) {
                let row = attention.row_of(cell, seq).expect("padding has no score");
                let weight = (score - max).exp() / total as f32;
                for (sum, value) in result.iter_mut().zip(values.row([row, 0, 0]).floats(spare)) {
                    *sum += weight * value;
                }
            }
            // SAFETY: each query has its own row, and the results overlap no operand.
            unsafe { output.write(attention.result_row(at), 0, result) };
        }
    });
}
