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
    for (activation, prepared) in activations.iter().zip(&mut prepared) {
        (mul_mat.prepare)(activation, prepared);
    }
    let activations = Strided { bytes: prepared.as_flattened(), stride: STRIDE };
    let mut block = [0; PANEL_ROWS * 256];
    let n_blocks = LEN / mul_mat.layout.block_len;
    let upcoming = Streams { next: rows.as_ptr(), gap: 0 };
    for count in 1..=MAX_ACTIVATIONS {
        let mut packed = [PanelSums::ZERO; MAX_ACTIVATIONS];
        let all = Panels { bytes: &panels, gap: size, count: STREAMS, n_blocks, unpacked: None, codebook, upcoming };
        (mul_mat.multiply_panels)(all, activations, &mut packed[..count]);
        alone[count - 1].copy_from_slice(packed[count - 1].0[2..].as_flattened());

        let mut mapped = [PanelSums::ZERO; MAX_ACTIVATIONS];
        let unpacked = Some(Unpacked { row_stride: STRIDE, block: &mut block });
        let first = Panels { bytes: rows, gap: 0, count: 1, n_blocks, unpacked, codebook, upcoming };
        (mul_mat.multiply_panels)(first, activations, &mut mapped[..count]);

        let mut tiled = Sums::default();
        let sums = StridedMut { bytes: bytes_of_mut(&mut tiled), stride: 4 * TILE_ROWS };
        (mul_mat.multiply_tile)(tile, activations, count, sums, &mut none);
        for at in 0..count {
            assert_eq!(packed[at].0[..2].as_flattened(), alone[at]);
            assert_eq!(mapped[at].0[0], alone[at][..PANEL_ROWS]);
            assert_eq!(tiled[at], alone[at]);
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

/// A transposed matrix as a state, after two tokens of each recurrence, and the outputs of those.
fn scan_kernels(kernels: &Kernels, values: &[[f32; LEN]; MAX_ACTIVATIONS]) -> [f32; 2 * LEN] {
    const D_STATE: usize = LEN / SCAN_ROWS;
    let rows = |operand: usize, len: usize| Strided { bytes: bytemuck::cast_slice(&values[operand]), stride: 4 * len };
    let mut results = [0.0; 2 * LEN];
    let (state, outputs) = results.split_at_mut(LEN);
    let outputs = outputs.as_chunks_mut::<{ 2 * SCAN_ROWS }>().0;
    (kernels.transpose)(rows(0, TRANSPOSED), state);
    let [x, b, c, decay] = [1, 2, 3, 4].map(|operand| rows(operand, D_STATE));
    let dt = Strided { bytes: bytemuck::cast_slice(&[0.3f32; SCAN_ROWS]), stride: 0 };
    for (decay, outputs) in [Decay::Shared(&[0.5, 0.9]), Decay::PerValue(&values[5])].into_iter().zip(&mut *outputs) {
        (kernels.ssm_scan)(state, &SsmTokens { d_state: D_STATE, dt, x, b, c, decay }, outputs);
    }
    let tokens = DeltaNetTokens { d_state: D_STATE, q: b, k: c, v: x, beta: dt, decay, scale: 0.5 };
    (kernels.gated_delta_net)(state, &tokens, &mut outputs[2]);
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
        assert_near(&scan_kernels(kernels, &activations), &scan_kernels(&plain, &activations));
    }
    let _ = writeln!(machine::console(), "every kernel agrees");
}
