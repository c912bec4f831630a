//! Every format on every instruction set of this CPU, against the plain twin.

use std::sync::Mutex;

use ggml_abi::{Enumeration, ggml_type};
use ggml_simd::{MAX_STREAMED, STEP};

use super::*;
use crate::isa::Isa;
use crate::repack::pack;
use crate::testing::Random;
use crate::threads::{PoolConfig, ThreadPool};

struct Dense<'a> {
    activations: &'a [f32],
    len: usize,
    rows: usize,
    results: Mutex<Vec<f32>>,
}

impl Operands for Dense<'_> {
    fn read<'a>(&'a self, activation: usize, _: &'a mut [f32]) -> &'a [f32] {
        &self.activations[activation * self.len..][..self.len]
    }

    fn write(&self, _: usize, activation: usize, first_row: usize, results: &[f32]) {
        self.results.lock().unwrap()[activation * self.rows + first_row..][..results.len()].copy_from_slice(results);
    }
}

fn mul_mat(weights: Weights, activations: &[f32], n_threads: usize, use_ref: bool) -> Vec<f32> {
    let n_activations = activations.len() / weights.len;
    let results = Mutex::new(vec![f32::NAN; n_activations * weights.rows]);
    let operands = Dense { activations, len: weights.len, rows: weights.rows, results };
    let pool = ThreadPool::new(PoolConfig::exactly(n_threads));
    let parts = [Part { weights, gates: None, is_exact: false, activations: 0..n_activations }];
    let workers = pool.workers(n_threads);
    if use_ref {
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

/// Calls `check` with each format, what it is repacked to, and their name.
fn each_format(mut check: impl FnMut(Format, Format, &str)) {
    for isa in Isa::all() {
        for format in ggml_type::ALL.iter().filter_map(|&ty| Format::new(ty, &isa.kernels)) {
            check(format, format.repacked(&isa.kernels), &format!("{} on {}", format.ty, isa.name));
        }
    }
}

#[test]
fn kernels_agree_with_the_plain_twin_and_with_each_other() {
    let mut random = Random::new(1);
    each_format(|format, repacked, name| {
        let block_len = format.ty.block_len();
        let cases = [(1, 1, 2), (47, 70, MAX_STREAMED + 1), (32, 800, 7), (19, 256, 1), (133, 32, 2)];
        for (rows, least_len, n_activations) in cases {
            let len = usize::next_multiple_of(least_len, block_len);
            let bytes = random_rows(&mut random, format.ty, rows * len);
            let activations = random.floats(n_activations * len);
            let stride = format.ty.row_bytes(len);
            let mapped = Weights { format, bytes: &bytes, stride, rows, len, is_packed: false };

            let expected = mul_mat(mapped, &activations, 1, true);
            let together = mul_mat(mapped, &activations, 3, false);
            let mut row = vec![0.0; len];
            for (index, (expected, actual)) in expected.iter().zip(&together).enumerate() {
                ggml_quant::decode(format.ty, mapped.row(index % rows, &mut []), &mut row);
                let allowed = 1e-6 * row.iter().map(|weight| weight.abs()).sum::<f32>();
                assert!((expected - actual).abs() <= allowed, "{name}, {rows} x {len}: {actual}, not {expected}");
            }

            let alone = |weights| {
                activations
                    .chunks(len)
                    .flat_map(|activation| mul_mat(weights, activation, 1, false))
                    .collect::<Vec<_>>()
            };
            assert_eq!(alone(mapped), together, "{name}: one row at a time");
            if len.is_multiple_of(STEP) {
                let mut panels = vec![0; rows.next_multiple_of(16) * repacked.row_bytes(len)];
                pack(repacked, &bytes, len, &mut panels, &ThreadPool::default().workers(1));
                let stride = repacked.row_bytes(len);
                let packed = Weights { format: repacked, bytes: &panels, stride, is_packed: true, ..mapped };
                assert_eq!(mul_mat(packed, &activations, 2, false), together, "{name}: repacked");
                assert_eq!(alone(packed), together, "{name}: repacked, one row at a time");
                assert_eq!(packed.row(rows - 1, &mut vec![0; stride]), mapped.row(rows - 1, &mut []), "{name}");
            }
        }
    });
}

/// Long rows of floats are read from the first cache line that they fill.
#[test]
fn a_batch_of_any_size_gives_the_same_bits_wherever_the_rows_start() {
    let mut random = Random::new(3);
    let rows = TILE_ROWS;
    let len = 512;
    let activations = random.floats((MAX_STREAMED + 1) * len);
    each_format(|format, _, name| {
        if !matches!(
            format.ty,
            ggml_type::F32 | ggml_type::F16 | ggml_type::F8_E4M3 | ggml_type::Q4_0 | ggml_type::Q6_K
        ) {
            return;
        }
        let bytes = random_rows(&mut random, format.ty, rows * len);
        let weights = Weights { format, bytes: &bytes, stride: format.row_bytes(len), rows, len, is_packed: false };
        let expected = mul_mat(weights, &activations, 1, false);
        for n_activations in 1..=MAX_STREAMED {
            let shifted = [&vec![0; 4 * n_activations], &bytes[..]].concat();
            let weights = Weights { bytes: &shifted[4 * n_activations..], ..weights };
            let actual = mul_mat(weights, &activations[..n_activations * len], 1, false);
            assert_eq!(actual, expected[..n_activations * rows], "{name}, {n_activations} rows");
        }
    });
}

/// The largest weights by the largest values is where sums in 16 bits would overflow.
#[test]
fn extreme_integers_do_not_overflow() {
    each_format(|format, _, name| {
        let rows = 16;
        let len = 256;
        let mut bytes = vec![0; format.ty.row_bytes(rows * len)];
        let values: Vec<_> =
            (0..rows * len).map(|at| if (at % 16 == 0) == (at < 8 * len) { -1.0 } else { 0.99 }).collect();
        ggml_quant::encode(format.ty, &values, &mut bytes, Some(&vec![1.0; len]));
        let weights = Weights { format, bytes: &bytes, stride: format.ty.row_bytes(len), rows, len, is_packed: false };
        let activations = [vec![1.0; len], vec![-1.0; len], [1.0, -1.0, 1.0, 0.0].repeat(len / 4)].concat();
        for (expected, actual) in
            mul_mat(weights, &activations, 1, true).into_iter().zip(mul_mat(weights, &activations, 1, false))
        {
            assert!((expected - actual).abs() < 1e-3, "{name}: {actual}, not {expected}");
        }
    });
}

#[test]
fn a_nan_in_an_activation_row_reaches_its_results_alone() {
    let mut random = Random::new(2);
    each_format(|format, _, name| {
        let bytes = random_rows(&mut random, format.ty, 256);
        let mut activations = random.floats(512);
        activations[7] = f32::NAN;
        let weights = Weights { format, bytes: &bytes, stride: bytes.len(), rows: 1, len: 256, is_packed: false };
        let results = mul_mat(weights, &activations, 1, false);
        assert!(results[0].is_nan() && results[1].is_finite(), "{name}: {results:?}");
    });
}
