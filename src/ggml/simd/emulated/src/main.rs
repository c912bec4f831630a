//! Holds the kernels for AVX-512 and AVX-VNNI against the portable ones, which the ordinary tests hold against the
//! decoders.
#![no_std]
#![no_main]

mod machine;

use core::array::from_fn;
use core::fmt::Write;

use bytemuck::{bytes_of_mut, cast_slice_mut};
use ggml_simd::*;

const LEN: usize = 512;
const STRIDE: usize = 4 * LEN;
/// Every length of a run of tokens, and two runs.
const MOST_TOKENS: usize = 9;

type Sums = [[f32; TILE_ROWS]; MOST_TOKENS];

struct Random(u32);

impl Random {
    fn next(&mut self) -> u32 {
        self.0 = self.0.wrapping_mul(1_664_525).wrapping_add(1_013_904_223);
        self.0 >> 8
    }

    fn float(&mut self) -> f32 {
        self.next() as f32 / (1 << 23) as f32 - 1.0
    }
}

/// Checks that every way of multiplying gives the same bits, and returns them.
fn multiply(product: &Product, codebook: &Codebook, rows: &[u8], tokens: &[[f32; LEN]; MOST_TOKENS]) -> Sums {
    let (steps, mut none) = (LEN / STEP, Prefetch::NOTHING);
    let size = PANEL_ROWS * LEN / product.layout.block_len * product.layout.block_bytes;
    let (mut panels, mut tile) = ([0; STREAMS * PANEL_ROWS * STRIDE], [0; TILE_ROWS * STRIDE]);
    let tile = &mut tile[..steps * product.tile_step_bytes];
    for (index, panel) in panels.chunks_exact_mut(size).take(STREAMS).enumerate() {
        (product.pack)(Strided { bytes: &rows[index % 2 * PANEL_ROWS * STRIDE..], stride: STRIDE }, panel, &mut none);
        (product.unpack)(panel, codebook, tile, index % 2, &mut none);
    }
    let (mut prepared, mut alone) = ([[0; STRIDE]; MOST_TOKENS], Sums::default());
    for ((token, prepared), alone) in tokens.iter().zip(&mut prepared).zip(&mut alone) {
        (product.prepare)(token, prepared);
        let (panels, token) = (Strided { bytes: &panels, stride: size }, &prepared[..steps * product.token_step_bytes]);
        let mut streams = [[0.0; PANEL_ROWS]; STREAMS];
        (product.multiply_panels)(panels, codebook, token, cast_slice_mut(alone), &mut none);
        (product.multiply_panels)(panels, codebook, token, &mut streams, &mut none);
        assert_eq!(streams[2..].as_flattened(), alone);
    }
    for count in 1..=MOST_TOKENS {
        let (tokens, mut together) = (Strided { bytes: prepared.as_flattened(), stride: STRIDE }, Sums::default());
        let sums = StridedMut { bytes: bytes_of_mut(&mut together), stride: 4 * TILE_ROWS };
        (product.multiply_tile)(tile, tokens, count, sums, &mut none);
        assert_eq!(together[..count], alone[..count]);
        if let Some(multiply) = product.multiply_rows {
            together.iter_mut().for_each(|sums| sums[..PANEL_ROWS].fill(0.0));
            let sums = StridedMut { bytes: bytes_of_mut(&mut together), stride: 4 * TILE_ROWS };
            multiply(Strided { bytes: rows, stride: STRIDE }, LEN, tokens, count, sums, &mut none);
            assert_eq!(together[..count], alone[..count]);
        }
    }
    alone
}

/// The softmax of some scores, after a round trip through halves, a tile of those halves, and weighted sums of them.
fn row_kernels(kernels: &Kernels, values: &[f32; LEN]) -> [f32; LEN] {
    let (mut halves, mut results) = ([0; 2 * LEN], [0.0; LEN]);
    (kernels.narrow_to_halves)(&values[..LEN - 3], &mut halves);
    (kernels.widen_halves)(&halves, &mut results[..LEN - 3]);
    halves[6..8].copy_from_slice(&0xFC00u16.to_le_bytes());
    let Weighed { highest, total } = (kernels.weigh)(&mut results[..128], &halves, 3.0, 0.5);
    (kernels.halves_to_tile)(Strided { bytes: &halves[10..], stride: 70 }, cast_slice_mut(&mut results[128..256]));
    let (rows, weights) =
        (Strided { bytes: &halves[10..], stride: 70 }, Strided { bytes: bytemuck::cast_slice(values), stride: 40 });
    let sums = StridedMut { bytes: cast_slice_mut(&mut results[288..]), stride: 4 * TILE_ROWS };
    (kernels.sum_halves)(rows, 9, weights, 5, sums, &mut { Prefetch::NOTHING });
    results[256..258].copy_from_slice(&[highest, total / 128.0]);
    results
}

fn assert_near(actual: &[f32], expected: &[f32]) {
    let largest = expected.iter().fold(0.0, |largest, value| value.abs().max(largest));
    assert!(largest > 0.0 && largest.is_finite());
    for (actual, expected) in actual.iter().zip(expected) {
        assert!((actual - expected).abs() <= 1e-5 * largest, "{actual}, not {expected}");
    }
}

fn run() {
    let mut random = Random(1);
    let sets = [InstructionSet::AvxVnni, InstructionSet::Avx512];
    // SAFETY: the emulated CPU has AVX-512 with VNNI, and this build's AVX-VNNI needs no more.
    let (plain, fast) = unsafe { (Kernels::new(InstructionSet::Portable), sets.map(|set| Kernels::new(set))) };
    let codebook = Codebook::new::<8>(&from_fn::<_, 2048, _>(|_| from_fn(|_| (random.next() % 3) as i8)));
    let tokens = from_fn(|_| from_fn(|_| random.float()));
    for &format in WeightFormat::ALL {
        // Without bit 6 in every other byte, no float is infinite, wherever a format keeps it.
        let spared = match format {
            WeightFormat::MXFP4 | WeightFormat::F8_E4M3 | WeightFormat::F32 | WeightFormat::BF16 => [0x3F; 2],
            _ => [0xFF, 0xBF],
        };
        let lowest = if format == WeightFormat::MXFP4 { 0x40 } else { 0 };
        let rows: [u8; TILE_ROWS * STRIDE] = from_fn(|at| random.next() as u8 & spared[at % 2] | lowest);
        let expected = multiply((plain.product)(format), &codebook, &rows, &tokens);
        for (set, kernels) in sets.iter().zip(&fast) {
            let _ = writeln!(machine::console(), "{format:?} on {set:?}");
            assert_near(
                multiply((kernels.product)(format), &codebook, &rows, &tokens).as_flattened(),
                expected.as_flattened(),
            );
        }
    }
    fast.iter().for_each(|kernels| assert_near(&row_kernels(kernels, &tokens[0]), &row_kernels(&plain, &tokens[0])));
    let _ = writeln!(machine::console(), "every kernel agrees");
}
