use ggml_abi::Layout;
use ggml_abi::ggml_type::{self, BF16, F16, F32, I32, Q4_0, Q5_1, Q8_0};

use super::*;
use crate::isa::Isa;
use crate::testing::Random;
use crate::threads::{PoolConfig, ThreadPool};

const N_HEAD: usize = 6;
const N_HEAD_KV: usize = 2;

fn encode(ty: ggml_type, values: &[f32]) -> Vec<u8> {
    let mut bytes = vec![0; ty.row_bytes(values.len())];
    ggml_quant::encode(ty, values, &mut bytes, None);
    bytes
}

/// Rows with their heads side by side, as in a KV cache.
fn by_heads(ty: ggml_type, bytes: &[u8], len: usize, n_head: usize) -> View<'_> {
    let row = ty.row_bytes(len);
    let ne = [len, bytes.len() / (row * n_head), n_head, 1];
    View::of_bytes(Layout { ty, ne, nb: [ty.block_bytes(), row * n_head, row, 0] }, bytes)
}

fn run(attention: &Attention, kernels: &Kernels, n_threads: usize, use_ref: bool) -> Vec<f32> {
    let len = attention.values.ne[0];
    let mut values = vec![f32::NAN; len * attention.queries.ne[1] * N_HEAD];
    let pool = ThreadPool::new(PoolConfig::exactly(n_threads));
    let output = Output::from_slice(&mut values, len);
    let workers = pool.workers(n_threads);
    if use_ref {
        plain::attend(attention, kernels, output, &workers)
    } else {
        attention.attend(kernels, output, &workers)
    }
    values
}

#[test]
fn attention_agrees_with_its_plain_twin_in_any_batch() {
    let mut random = Random::new(3);
    // Key type and length, value type and length, cells, and whether the optional operands are used.
    let cases = [
        (F16, 64, F16, 64, 300, false),
        (F16, 80, F16, 40, 141, true),
        (Q8_0, 64, Q8_0, 96, 259, true),
        (Q4_0, 32, Q4_0, 32, 70, false),
        (F32, 7, BF16, 5, 130, false),
        (Q5_1, 32, Q5_1, 64, 70, true),
    ];
    for (key_type, head_dim, value_type, head_dim_v, n_kv, has_extras) in cases {
        let n_tokens = 70;
        let queries = encode(F32, &random.floats(head_dim * N_HEAD * n_tokens));
        let mut keys = encode(key_type, &random.floats(head_dim * N_HEAD_KV * n_kv));
        let mut values = encode(value_type, &random.floats(head_dim_v * N_HEAD_KV * n_kv));
        // Causal, and the fourth cell is unused and holds NaN.
        let entry = |token: usize, cell: usize| {
            if cell == 3 || cell > n_kv - n_tokens + token { f32::NEG_INFINITY } else { -0.01 * cell as f32 }
        };
        let mask = encode(F16, &(0..n_tokens * n_kv).map(|at| entry(at / n_kv, at % n_kv)).collect::<Vec<_>>());
        let rows: Vec<i32> = (0..n_kv).map(|cell| if cell < 40 { cell } else { n_kv + 39 - cell } as i32).collect();
        for bytes in [&mut keys, &mut values] {
            let row = bytes.len() / n_kv;
            bytes[3 * row..4 * row].fill(0xFF);
        }
        let sinks = encode(F32, &random.floats(N_HEAD));
        let whole = Attention {
            queries: by_heads(F32, &queries, head_dim, N_HEAD),
            keys: by_heads(key_type, &keys, head_dim, N_HEAD_KV),
            values: by_heads(value_type, &values, head_dim_v, N_HEAD_KV),
            mask: Some(by_heads(F16, &mask, n_kv, 1)),
            sinks: has_extras.then(|| by_heads(F32, &sinks, N_HEAD, 1)),
            kv_rows: has_extras.then(|| by_heads(I32, bytemuck::cast_slice(&rows), n_kv, 1)),
            scale: 0.7,
            max_bias: if has_extras { 8.0 } else { 0.0 },
            logit_softcap: if has_extras { 3.0 } else { 0.0 },
        };

        for isa in Isa::all() {
            let name = format!("{key_type} keys of {head_dim} on {}", isa.name);
            let [expected, together] = [true, false].map(|use_ref| run(&whole, &isa.kernels, 1, use_ref));
            for (expected, actual) in expected.iter().zip(&together) {
                assert!((expected - actual).abs() < 1e-5, "{name}: {actual}, not {expected}");
            }
            for (first, count, n_threads) in [(0, 1, 1), (69, 1, 3), (11, 9, 2), (0, 70, 4)] {
                let [queries, mask] = [whole.queries, whole.mask.unwrap()]
                    .map(|view| view.part([0, first, 0, 0], [view.ne[0], count, view.ne[2], 1]));
                let part = Attention { queries, mask: Some(mask), ..whole };
                let actual = run(&part, &isa.kernels, n_threads, false);
                assert_eq!(actual, together[first * N_HEAD * head_dim_v..][..actual.len()], "{name}: {count} tokens");
            }
        }
    }
}
