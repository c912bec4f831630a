//! Tests the kernels for AVX-512 and AVX-VNNI against the portable ones, which the ordinary tests compare with the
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
/// Every length of a run of activation rows, and two runs.
const MAX_ACTIVATIONS: usize = 9;

type Sums = [[f32; TILE_ROWS]; MAX_ACTIVATIONS];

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
fn multiply(
    mul_mat: &MulMatKernels,
    codebook: &Codebook,
    rows: &[u8],
    activations: &[[f32; LEN]; MAX_ACTIVATIONS],
) -> Sums {
    let steps = LEN / STEP;
    let mut none = Prefetch::NOTHING;
    let size = PANEL_ROWS * LEN / mul_mat.layout.block_len * mul_mat.layout.block_bytes;
    let mut panels = [0; STREAMS * PANEL_ROWS * STRIDE];
    let mut tile = [0; TILE_ROWS * STRIDE];
    let tile = &mut tile[..steps * mul_mat.tile_step_bytes];
    for (index, panel) in panels.chunks_exact_mut(size).take(STREAMS).enumerate() {
        (mul_mat.pack)(Strided { bytes: &rows[index % 2 * PANEL_ROWS * STRIDE..], stride: STRIDE }, panel, &mut none);
        (mul_mat.unpack)(panel, codebook, tile, index % 2, &mut none);
    }
    let mut prepared = [[0; STRIDE]; MAX_ACTIVATIONS];
    let mut alone = Sums::default();
    for ((activation, prepared), alone) in activations.iter().zip(&mut prepared).zip(&mut alone) {
        (mul_mat.prepare)(activation, prepared);
        let panels = Strided { bytes: &panels, stride: size };
        let activation = &prepared[..steps * mul_mat.activation_step_bytes];
        let mut streams = [[0.0; PANEL_ROWS]; STREAMS];
        (mul_mat.multiply_panels)(panels, codebook, activation, cast_slice_mut(alone), &mut none);
        (mul_mat.multiply_panels)(panels, codebook, activation, &mut streams, &mut none);
        assert_eq!(streams[2..].as_flattened(), alone);
    }
    for count in 1..=MAX_ACTIVATIONS {
        let activations = Strided { bytes: prepared.as_flattened(), stride: STRIDE };
        let mut together = Sums::default();
        let sums = StridedMut { bytes: bytes_of_mut(&mut together), stride: 4 * TILE_ROWS };
        (mul_mat.multiply_tile)(tile, activations, count, sums, &mut none);
        assert_eq!(together[..count], alone[..count]);
        if let Some(multiply) = mul_mat.multiply_rows {
            for sums in together.iter_mut() {
                sums[..PANEL_ROWS].fill(0.0);
            }
            let sums = StridedMut { bytes: bytes_of_mut(&mut together), stride: 4 * TILE_ROWS };
            multiply(Strided { bytes: rows, stride: STRIDE }, LEN, activations, count, sums, &mut none);
            assert_eq!(together[..count], alone[..count]);
        }
    }
    alone
}

/// The softmax of some scores, after a round trip through `f16`, a tile of those, and weighted sums of them.
fn row_kernels(kernels: &Kernels, values: &[f32; LEN]) -> [f32; LEN] {
    let mut f16_bytes = [0; 2 * LEN];
    let mut results = [0.0; LEN];
    (kernels.f32_to_f16)(&values[..LEN - 3], &mut f16_bytes);
    (kernels.f16_to_f32)(&f16_bytes, &mut results[..LEN - 3]);
    f16_bytes[6..8].copy_from_slice(&0xFC00u16.to_le_bytes());
    let SoftMaxStats { max, sum } = (kernels.soft_max_terms)(&mut results[..128], &f16_bytes, 3.0, 0.5);
    (kernels.f16_to_tile)(Strided { bytes: &f16_bytes[10..], stride: 70 }, cast_slice_mut(&mut results[128..256]));
    let rows = Strided { bytes: &f16_bytes[10..], stride: 70 };
    let weights = Strided { bytes: bytemuck::cast_slice(values), stride: 40 };
    let sums = StridedMut { bytes: cast_slice_mut(&mut results[288..]), stride: 4 * TILE_ROWS };
    (kernels.weighted_sum_f16)(rows, 9, weights, 5, sums, &mut { Prefetch::NOTHING });
    results[256..258].copy_from_slice(&[max, sum / 128.0]);
    results
}

fn assert_near(actual: &[f32], expected: &[f32]) {
    let max_abs = expected.iter().fold(0.0, |max_abs, value| value.abs().max(max_abs));
    assert!(max_abs > 0.0 && max_abs.is_finite());
    for (actual, expected) in actual.iter().zip(expected) {
        assert!((actual - expected).abs() <= 1e-5 * max_abs, "{actual}, not {expected}");
    }
}

fn run() {
    let mut random = Random(1);
    let sets = [InstructionSet::AvxVnni, InstructionSet::Avx512];
    // SAFETY: the emulated CPU has AVX-512 with VNNI, and this build's AVX-VNNI needs no more.
    let (plain, fast) = unsafe { (Kernels::new(InstructionSet::Portable), sets.map(|set| Kernels::new(set))) };
    let codebook = Codebook::new::<8>(&from_fn::<_, 2048, _>(|_| from_fn(|_| (random.next() % 3) as i8)));
    let activations = from_fn(|_| from_fn(|_| random.float()));
    for &format in WeightFormat::ALL {
        // Without bit 6 in every other byte, no float is infinite, wherever a format keeps it.
        let spared = match format {
            WeightFormat::MXFP4 | WeightFormat::F8_E4M3 | WeightFormat::F32 | WeightFormat::BF16 => [0x3F; 2],
            _ => [0xFF, 0xBF],
        };
        let lowest = if format == WeightFormat::MXFP4 { 0x40 } else { 0 };
        let rows: [u8; TILE_ROWS * STRIDE] = from_fn(|at| random.next() as u8 & spared[at % 2] | lowest);
        let expected = multiply((plain.mul_mat)(format), &codebook, &rows, &activations);
        for (set, kernels) in sets.iter().zip(&fast) {
            let _ = writeln!(machine::console(), "{format:?} on {set:?}");
            assert_near(
                multiply((kernels.mul_mat)(format), &codebook, &rows, &activations).as_flattened(),
                expected.as_flattened(),
            );
        }
    }
    for kernels in fast.iter() {
        assert_near(&row_kernels(kernels, &activations[0]), &row_kernels(&plain, &activations[0]));
    }
    let _ = writeln!(machine::console(), "every kernel agrees");
}
