//! Every format on every instruction set of this CPU, against the plain twin.

use std::sync::Mutex;

use ggml_abi::{Enumeration, ggml_type};
use ggml_simd::STEP;

use super::*;
use crate::machine::Machine;
use crate::repack::pack;
use crate::testing::Random;
use crate::threads::{Placement, Pool};

struct Dense<'a> {
    tokens: &'a [f32],
    len: usize,
    rows: usize,
    results: Mutex<Vec<f32>>,
}

impl Operands for Dense<'_> {
    fn read<'a>(&'a self, token: usize, _: &'a mut [f32]) -> &'a [f32] {
        &self.tokens[token * self.len..][..self.len]
    }

    fn write(&self, _: usize, token: usize, first_row: usize, results: &[f32]) {
        self.results.lock().unwrap()[token * self.rows + first_row..][..results.len()].copy_from_slice(results);
    }
}

fn product(weights: Weights, tokens: &[f32], threads: usize, is_plain: bool) -> Vec<f32> {
    let count = tokens.len() / weights.len;
    let results = Mutex::new(vec![f32::NAN; count * weights.rows]);
    let operands = Dense { tokens, len: weights.len, rows: weights.rows, results };
    let pool = Pool::new(Placement::exactly(threads));
    let (parts, workers) = ([Part { weights, gates: None, is_exact: false, tokens: 0..count }], pool.workers(threads));
    if is_plain {
        plain::multiply(&parts, &operands, &workers)
    } else {
        multiply(&parts, &operands, &workers)
    }
    operands.results.into_inner().unwrap()
}

/// Blocks of random bits, which reach codes that an encoder seldom picks, as long as their values are moderate.
fn random_rows(random: &mut Random, ty: ggml_type, values: usize) -> Vec<u8> {
    let mut bytes = vec![0; ty.row_bytes(values)];
    let mut decoded = vec![0.0; ty.block_len()];
    for block in bytes.chunks_mut(ty.block_bytes()) {
        loop {
            block.fill_with(|| random.below(256) as u8);
            ggml_quant::decode(ty, block, &mut decoded);
            if decoded.iter().all(|value| value.abs() < 3000.0) && decoded.iter().any(|value| value.abs() > 0.1) {
                break;
            }
        }
    }
    bytes
}

fn each_format(mut check: impl FnMut(Format, &str)) {
    for machine in Machine::all() {
        for format in ggml_type::ALL.iter().filter_map(|&ty| Format::new(ty, &machine.kernels)) {
            check(format, &format!("{} on {}", format.ty, machine.name));
        }
    }
}

#[test]
fn kernels_agree_with_the_plain_twin_and_with_each_other() {
    let mut random = Random::new(1);
    each_format(|format, name| {
        let block_len = format.ty.block_len();
        for (rows, least_len, count) in [(1, 1, 2), (47, 70, 13), (32, 800, 7), (19, 256, 1), (133, 32, 2)] {
            let len = usize::next_multiple_of(least_len, block_len);
            let (bytes, tokens) = (random_rows(&mut random, format.ty, rows * len), random.floats(count * len));
            let stride = format.ty.row_bytes(len);
            let mapped = Weights { format, bytes: &bytes, stride, rows, len, is_packed: false };

            let (expected, together) = (product(mapped, &tokens, 1, true), product(mapped, &tokens, 3, false));
            let mut row = vec![0.0; len];
            for (index, (expected, actual)) in expected.iter().zip(&together).enumerate() {
                ggml_quant::decode(format.ty, mapped.row(index % rows, &mut []), &mut row);
                let allowed = 1e-6 * row.iter().map(|weight| weight.abs()).sum::<f32>();
                assert!((expected - actual).abs() <= allowed, "{name}, {rows} x {len}: {actual}, not {expected}");
            }

            let alone =
                |weights| tokens.chunks(len).flat_map(|token| product(weights, token, 1, false)).collect::<Vec<_>>();
            assert_eq!(alone(mapped), together, "{name}: one token at a time");
            if len.is_multiple_of(STEP) {
                let mut panels = vec![0; rows.next_multiple_of(16) * stride];
                pack(&mapped, &mut panels, &Pool::default().workers(1));
                let packed = Weights { bytes: &panels, is_packed: true, ..mapped };
                assert_eq!(product(packed, &tokens, 2, false), together, "{name}: repacked");
                assert_eq!(alone(packed), together, "{name}: repacked, one token at a time");
                assert_eq!(packed.row(rows - 1, &mut vec![0; stride]), mapped.row(rows - 1, &mut []), "{name}");
            }
        }
    });
}

/// The largest weights by the largest values is where sums in 16 bits would overflow.
#[test]
fn extreme_integers_do_not_overflow() {
    each_format(|format, name| {
        let (rows, len) = (16, 256);
        let mut bytes = vec![0; format.ty.row_bytes(rows * len)];
        let values: Vec<_> =
            (0..rows * len).map(|at| if (at % 16 == 0) == (at < 8 * len) { -1.0 } else { 0.99 }).collect();
        ggml_quant::encode(format.ty, &values, &mut bytes, Some(&vec![1.0; len]));
        let weights = Weights { format, bytes: &bytes, stride: format.ty.row_bytes(len), rows, len, is_packed: false };
        let tokens = [vec![1.0; len], vec![-1.0; len], [1.0, -1.0, 1.0, 0.0].repeat(len / 4)].concat();
        for (expected, actual) in
            product(weights, &tokens, 1, true).into_iter().zip(product(weights, &tokens, 1, false))
        {
            assert!((expected - actual).abs() < 1e-3, "{name}: {actual}, not {expected}");
        }
    });
}

#[test]
fn a_nan_in_a_token_reaches_its_results_alone() {
    let mut random = Random::new(2);
    each_format(|format, name| {
        let (bytes, mut tokens) = (random_rows(&mut random, format.ty, 256), random.floats(512));
        tokens[7] = f32::NAN;
        let weights = Weights { format, bytes: &bytes, stride: bytes.len(), rows: 1, len: 256, is_packed: false };
        let results = product(weights, &tokens, 1, false);
        assert!(results[0].is_nan() && results[1].is_finite(), "{name}: {results:?}");
    });
}
