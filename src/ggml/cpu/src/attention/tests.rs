use ggml_abi::ggml_type::{self, BF16, F16, F32, I32, Q4_0, Q5_1, Q8_0};

use super::*;
use crate::machine::Machine;
use crate::testing::Random;
use crate::threads::{Placement, Pool};

const HEADS: usize = 6;
const KV_HEADS: usize = 2;

fn encode(ty: ggml_type, values: &[f32]) -> Vec<u8> {
    let mut bytes = vec![0; ty.row_bytes(values.len())];
    ggml_quant::encode(ty, values, &mut bytes, None);
    bytes
}

/// Rows with their heads side by side, as in a cache.
fn by_heads(ty: ggml_type, bytes: &[u8], len: usize, heads: usize) -> Array<'_> {
    let row = ty.row_bytes(len);
    Array { ty, ne: [len, bytes.len() / (row * heads), heads, 1], nb: [ty.block_bytes(), row * heads, row, 0], bytes }
}

fn run(attention: &Attention, kernels: &Kernels, threads: usize, is_plain: bool) -> Vec<f32> {
    let len = attention.values.ne[0];
    let mut values = vec![f32::NAN; len * attention.queries.ne[1] * HEADS];
    let pool = Pool::new(Placement::exactly(threads));
    let (results, workers) = (Results::from_slice(&mut values, len), pool.workers(threads));
    if is_plain {
        plain::attend(attention, kernels, results, &workers)
    } else {
        attention.attend(kernels, results, &workers)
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
    for (key_type, key_len, value_type, value_len, cells, has_extras) in cases {
        let tokens = 70;
        let queries = encode(F32, &random.floats(key_len * HEADS * tokens));
        let mut keys = encode(key_type, &random.floats(key_len * KV_HEADS * cells));
        let mut values = encode(value_type, &random.floats(value_len * KV_HEADS * cells));
        // Causal, and the fourth cell is unused and holds NaN.
        let entry = |token: usize, cell: usize| match cell == 3 || cell > cells - tokens + token {
            true => f32::NEG_INFINITY,
            false => -0.01 * cell as f32,
        };
        let mask = encode(F16, &(0..tokens * cells).map(|at| entry(at / cells, at % cells)).collect::<Vec<_>>());
        let rows: Vec<i32> = (0..cells).map(|cell| if cell < 40 { cell } else { cells + 39 - cell } as i32).collect();
        for bytes in [&mut keys, &mut values] {
            let row = bytes.len() / cells;
            bytes[3 * row..4 * row].fill(0xFF);
        }
        let sinks = encode(F32, &random.floats(HEADS));
        let whole = Attention {
            queries: by_heads(F32, &queries, key_len, HEADS),
            keys: by_heads(key_type, &keys, key_len, KV_HEADS),
            values: by_heads(value_type, &values, value_len, KV_HEADS),
            mask: Some(by_heads(F16, &mask, cells, 1)),
            sinks: has_extras.then(|| by_heads(F32, &sinks, HEADS, 1)),
            cell_rows: has_extras.then(|| by_heads(I32, bytemuck::cast_slice(&rows), cells, 1)),
            scale: 0.7,
            max_bias: if has_extras { 8.0 } else { 0.0 },
            softcap: if has_extras { 3.0 } else { 0.0 },
        };

        for machine in Machine::all() {
            let name = format!("{key_type} keys of {key_len} on {}", machine.name);
            let [expected, together] = [true, false].map(|is_plain| run(&whole, &machine.kernels, 1, is_plain));
            for (expected, actual) in expected.iter().zip(&together) {
                assert!((expected - actual).abs() < 1e-5, "{name}: {actual}, not {expected}");
            }
            for (first, count, threads) in [(0, 1, 1), (69, 1, 3), (11, 9, 2), (0, 70, 4)] {
                let (mut part, mut mask) = (whole, whole.mask.unwrap());
                for array in [&mut part.queries, &mut mask] {
                    (array.bytes, array.ne[1]) = (array.starting_at([first, 0, 0]), count);
                }
                part.mask = Some(mask);
                let actual = run(&part, &machine.kernels, threads, false);
                assert_eq!(actual, together[first * HEADS * value_len..][..actual.len()], "{name}: {count} tokens");
            }
        }
    }
}
