//! AVX2 with FMA and F16C (Haswell, Zen and later), without and with AVX-VNNI (Alder Lake and later).

use core::arch::asm;
#[cfg(feature = "for-bochs")]
use core::arch::x86_64::_mm256_dpbusd_epi32 as _mm256_dpbusd_avx_epi32;
use core::arch::x86_64::*;

use crate::vectors::{Vectors, add_scaled, repeating, word_at};

#[derive(Clone, Copy)]
pub struct Ymm<const VNNI: bool>(());

pub type Avx2 = Ymm<false>;
pub type AvxVnni = Ymm<true>;

/// Makes the compiler have `value` in a register at this point. Left free, it turns a kernel's sums into
/// trees, and spills their leaves.
#[inline]
#[target_feature(enable = "avx2")]
fn keep_in_register(mut value: __m256i) -> __m256i {
    // SAFETY: there is no instruction.
    unsafe { asm!("/* {} */", inout(ymm_reg) value, options(nostack, preserves_flags)) };
    value
}

/// Transposes four by four words in each half of four vectors.
#[inline]
#[target_feature(enable = "avx2")]
fn transpose_halves([a, b, c, d]: [__m256i; 4]) -> [__m256i; 4] {
    let ab_low = _mm256_unpacklo_epi32(a, b);
    let ab_high = _mm256_unpackhi_epi32(a, b);
    let cd_low = _mm256_unpacklo_epi32(c, d);
    let cd_high = _mm256_unpackhi_epi32(c, d);
    [
        _mm256_unpacklo_epi64(ab_low, cd_low),
        _mm256_unpackhi_epi64(ab_low, cd_low),
        _mm256_unpacklo_epi64(ab_high, cd_high),
        _mm256_unpackhi_epi64(ab_high, cd_high),
    ]
}

impl<const VNNI: bool> Vectors for Ymm<VNNI> {
    type Int = __m256i;
    type Float = __m256;

    const LANES: usize = 8;
    const INT8_ACTIVATIONS: usize = if VNNI { 6 } else { 4 };
    const FLOAT_ACTIVATIONS: usize = 6;
    const MAX_STREAMED: usize = 12;
    const SIGNED_BIAS: i32 = 128;
    const BOUNDS_PAIRS: bool = !VNNI;
    const PREFERS_SIGNED: bool = false;

    #[inline(always)]
    fn enter<R>(kernel: impl FnOnce(Self) -> R) -> R {
        #[target_feature(enable = "avx2,fma,f16c")]
        fn plain<S, R>(proof: S, kernel: impl FnOnce(S) -> R) -> R {
            kernel(proof)
        }
        #[cfg_attr(not(feature = "for-bochs"), target_feature(enable = "avx2,fma,f16c,avxvnni"))]
        #[cfg_attr(feature = "for-bochs", target_feature(enable = "avx2,fma,f16c,avx512vl,avx512vnni"))]
        fn with_vnni<S, R>(proof: S, kernel: impl FnOnce(S) -> R) -> R {
            kernel(proof)
        }
        // SAFETY: the caller of `Kernels::new` has promised that the CPU has this instruction set.
        unsafe { if VNNI { with_vnni(Self(()), kernel) } else { plain(Self(()), kernel) } }
    }

    #[inline(always)]
    fn load(self, bytes: &[u8]) -> __m256i {
        // SAFETY: `self` proves the instruction, and the slice holds the bytes read.
        unsafe { _mm256_loadu_si256(bytes[..32].as_ptr().cast()) }
    }

    #[inline(always)]
    fn store(self, value: __m256i, bytes: &mut [u8]) {
        // SAFETY: `self` proves the instruction, and the slice holds the bytes written.
        unsafe { _mm256_storeu_si256(bytes[..32].as_mut_ptr().cast(), value) }
    }

    #[inline(always)]
    fn load_columns(self, rows: &[u8], stride: usize) -> [__m256i; 4] {
        assert!(stride <= isize::MAX as usize / 8 && rows.len() >= 7 * stride + 16);
        // SAFETY: `self` proves the instructions, and the assertion covers 16 bytes of each of the 8 rows.
        unsafe {
            let mut halves = [_mm256_setzero_si256(); 4];
            for first in 0..4 {
                let row = rows.as_ptr().add(first * stride);
                halves[first] = _mm256_loadu2_m128i(row.add(4 * stride).cast(), row.cast());
            }
            transpose_halves(halves)
        }
    }

    /// Loads whole vectors, since loads are scarcer than shuffles.
    #[inline(always)]
    fn load_eight_columns(self, rows: &[u8], stride: usize) -> [__m256i; 8] {
        assert!(stride <= isize::MAX as usize / 8 && rows.len() >= 7 * stride + 32);
        // SAFETY: `self` proves the instructions, and the assertion covers 32 bytes of each of the 8 rows.
        unsafe {
            let mut halves = [[_mm256_setzero_si256(); 4]; 2];
            for first in 0..4 {
                let upper = _mm256_loadu_si256(rows.as_ptr().add(first * stride).cast());
                let lower = _mm256_loadu_si256(rows.as_ptr().add((first + 4) * stride).cast());
                let crossed = keep_in_register(_mm256_permute2x128_si256::<0x21>(upper, lower));
                halves[0][first] = _mm256_blend_epi32::<0xF0>(upper, crossed);
                halves[1][first] = _mm256_blend_epi32::<0xF0>(crossed, lower);
            }
            bytemuck::cast([transpose_halves(halves[0]), transpose_halves(halves[1])])
        }
    }

    #[inline(always)]
    fn transpose_line(self, rows: &[u8], stride: usize, columns: &mut [u8], gap: usize) {
        for half in 0..2 {
            let words = self.load_eight_columns(&rows[32 * half..], stride);
            for word in 0..8 {
                self.store(words[word], &mut columns[(8 * half + word) * gap..]);
            }
        }
    }

    /// Transposes within each half of the registers, since crossing them is slow. Of each eight vectors, number `n` has
    /// columns `n` and `n + 8`.
    #[inline(always)]
    fn stage_f16(self, rows: &[u8], stride: usize, staged: &mut [u8]) {
        assert!(stride <= isize::MAX as usize / 8 && rows.len() >= 7 * stride + 64);
        for half in 0..2 {
            let mut lines = [self.splat(0); 8];
            // SAFETY: `self` proves the instructions, and the assertion covers 64 bytes of each of the 8 rows.
            unsafe {
                for row in 0..8 {
                    lines[row] = _mm256_loadu_si256(rows.as_ptr().add(row * stride + 32 * half).cast());
                }
                // Three perfect shuffles transpose eight by eight.
                for _ in 0..3 {
                    let before = lines;
                    for row in 0..4 {
                        lines[2 * row] = keep_in_register(_mm256_unpacklo_epi16(before[row], before[row + 4]));
                        lines[2 * row + 1] = keep_in_register(_mm256_unpackhi_epi16(before[row], before[row + 4]));
                    }
                }
            }
            for vector in 0..8 {
                self.store(lines[vector], &mut staged[32 * (8 * half + vector)..]);
            }
        }
    }

    #[inline(always)]
    fn f16_column(self, staged: &[u8], column: usize) -> __m256 {
        self.load_f16(&staged[column / 16 * 256 + column % 8 * 32 + column / 8 % 2 * 16..])
    }

    #[inline(always)]
    fn gather(self, table: &[u32; 2048], index: __m256i) -> __m256i {
        // SAFETY: `self` proves the instruction, and the mask keeps each index inside the table.
        unsafe { _mm256_i32gather_epi32::<4>(table.as_ptr().cast(), self.and(index, self.splat(2047))) }
    }

    register_operations! {
        fn load_u8(bytes: &[u8]) -> __m256i =
            _mm256_cvtepu8_epi32(_mm_cvtsi64_si128(bytemuck::pod_read_unaligned(&bytes[..8])));
        fn load_u16(bytes: &[u8]) -> __m256i = _mm256_cvtepu16_epi32(bytemuck::pod_read_unaligned(&bytes[..16]));
        fn load_f16(bytes: &[u8]) -> __m256 = _mm256_cvtph_ps(bytemuck::pod_read_unaligned(&bytes[..16]));
        fn store_i8(value: __m256i, bytes: &mut [u8]) -> () = {
            let shorts = _mm_packs_epi32(_mm256_castsi256_si128(value), _mm256_extracti128_si256::<1>(value));
            bytes[..8].copy_from_slice(&_mm_cvtsi128_si64(_mm_packs_epi16(shorts, shorts)).to_ne_bytes());
        };
        fn store_u16(value: __m256i, bytes: &mut [u8]) -> () = {
            let low = _mm256_and_si256(value, _mm256_set1_epi32(0xFFFF));
            let shorts = _mm_packus_epi32(_mm256_castsi256_si128(low), _mm256_extracti128_si256::<1>(low));
            bytes[..16].copy_from_slice(bytemuck::bytes_of(&shorts));
        };
        fn pinned(sum: __m256) -> __m256 = _mm256_castsi256_ps(keep_in_register(_mm256_castps_si256(sum)));
        fn store_f16(value: __m256, bytes: &mut [u8]) -> () =
            bytes[..16].copy_from_slice(bytemuck::bytes_of(&_mm256_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(value)));
        fn look_up(table: [u8; 16], index: __m256i) -> __m256i =
            _mm256_shuffle_epi8(_mm256_broadcastsi128_si256(bytemuck::cast(table)), index);
        fn repeat_byte(a: __m256i, which: usize) -> __m256i =
            _mm256_shuffle_epi8(a, _mm256_broadcastsi128_si256(bytemuck::cast(repeating(which))));

        fn splat(value: u32) -> __m256i = _mm256_set1_epi32(value as i32);
        fn and(a: __m256i, b: __m256i) -> __m256i = _mm256_and_si256(a, b);
        fn or(a: __m256i, b: __m256i) -> __m256i = _mm256_or_si256(a, b);
        fn xor(a: __m256i, b: __m256i) -> __m256i = _mm256_xor_si256(a, b);
        fn add(a: __m256i, b: __m256i) -> __m256i = _mm256_add_epi32(a, b);
        fn mul(a: __m256i, b: __m256i) -> __m256i = _mm256_mullo_epi32(a, b);
        fn dot_i16(a: __m256i, b: __m256i) -> __m256i = _mm256_madd_epi16(a, b);
        fn max(a: __m256i, b: __m256i) -> __m256i = _mm256_max_epi32(a, b);
        fn shift_left(a: __m256i, bits: usize) -> __m256i = _mm256_sll_epi32(a, _mm_cvtsi32_si128(bits as i32));
        fn shift_right(a: __m256i, bits: usize) -> __m256i = _mm256_srl_epi32(a, _mm_cvtsi32_si128(bits as i32));
        fn shift_right_signed(a: __m256i, bits: usize) -> __m256i = _mm256_sra_epi32(a, _mm_cvtsi32_si128(bits as i32));
        fn sum_lanes(a: __m256i) -> i32 = {
            let four = _mm_add_epi32(_mm256_castsi256_si128(a), _mm256_extracti128_si256::<1>(a));
            let two = _mm_add_epi32(four, _mm_unpackhi_epi64(four, four));
            _mm_cvtsi128_si32(_mm_add_epi32(two, _mm_shuffle_epi32::<1>(two)))
        };
        fn max_lane(a: __m256i) -> i32 = {
            let four = _mm_max_epi32(_mm256_castsi256_si128(a), _mm256_extracti128_si256::<1>(a));
            let two = _mm_max_epi32(four, _mm_unpackhi_epi64(four, four));
            _mm_cvtsi128_si32(_mm_max_epi32(two, _mm_shuffle_epi32::<1>(two)))
        };

        fn to_float(a: __m256i) -> __m256 = _mm256_cvtepi32_ps(a);
        fn round(a: __m256) -> __m256i = _mm256_cvtps_epi32(a);
        fn to_bits(a: __m256) -> __m256i = _mm256_castps_si256(a);
        fn as_float(bits: __m256i) -> __m256 = _mm256_castsi256_ps(bits);
        fn split_f16(a: __m256i) -> [__m256; 2] = {
            let within_halves = _mm_setr_epi8(0, 1, 4, 5, 8, 9, 12, 13, 2, 3, 6, 7, 10, 11, 14, 15);
            let sorted = _mm256_shuffle_epi8(a, _mm256_broadcastsi128_si256(within_halves));
            let sorted = _mm256_permute4x64_epi64::<0b11_01_10_00>(sorted);
            [_mm256_cvtph_ps(_mm256_castsi256_si128(sorted)), _mm256_cvtph_ps(_mm256_extracti128_si256::<1>(sorted))]
        };
        fn add_float(a: __m256, b: __m256) -> __m256 = _mm256_add_ps(a, b);
        fn mul_float(a: __m256, b: __m256) -> __m256 = _mm256_mul_ps(a, b);
        fn sum_pairs(values: __m256) -> __m256 = _mm256_add_ps(values, _mm256_permute_ps::<0b10_11_00_01>(values));
        fn add_neighbours(a: __m256, b: __m256) -> __m256 = {
            let sums = _mm256_add_ps(_mm256_shuffle_ps::<0b10_00_10_00>(a, b), _mm256_shuffle_ps::<0b11_01_11_01>(a, b));
            _mm256_castpd_ps(_mm256_permute4x64_pd::<0b11_01_10_00>(_mm256_castps_pd(sums)))
        };
        fn max_float(a: __m256, b: __m256) -> __m256 = _mm256_max_ps(a, b);
        fn mul_add(a: __m256, b: __m256, c: __m256) -> __m256 = _mm256_fmadd_ps(a, b, c);
        fn select_less(a: __m256, b: __m256, then: __m256, otherwise: __m256) -> __m256 =
            _mm256_blendv_ps(otherwise, then, _mm256_cmp_ps::<_CMP_LT_OQ>(a, b));
    }

    #[inline(always)]
    fn dot<const V: usize, const T: usize>(
        self,
        bound: u8,
        quads: usize,
        weights: impl Fn(usize, usize) -> __m256i,
        activations: [&[u8]; T],
        start: [u32; T],
    ) -> [[__m256i; V]; T] {
        let mut sums = [[self.splat(0); V]; T];
        if const { !VNNI } {
            self.add_narrow_dot(
                bound,
                quads,
                weights,
                #[inline(always)]
                |_| self.splat(0x0001_0001),
                activations,
                &mut sums,
            );
            for t in 0..T {
                for v in 0..V {
                    sums[t][v] = self.add(sums[t][v], self.splat(start[t]));
                }
            }
            return sums;
        }
        for t in 0..T {
            sums[t] = [self.splat(start[t]); V];
        }
        unroll!(quad < quads => {
            let mut rows = [self.splat(0); V];
            for v in 0..V {
                rows[v] = weights(quad, v);
            }
            for t in 0..T {
                let values = self.splat(word_at(activations[t], 4 * quad));
                for v in 0..V {
                    // SAFETY: `self` proves the instructions.
                    sums[t][v] = unsafe { keep_in_register(_mm256_dpbusd_avx_epi32(sums[t][v], rows[v], values)) };
                }
            }
        });
        sums
    }

    #[inline(always)]
    fn multiplied_dot<const V: usize, const T: usize>(
        self,
        weights: impl Fn(usize, usize) -> __m256i,
        multipliers: impl Fn(usize, usize) -> u32,
        activations: [&[u8]; T],
        start: [u32; T],
    ) -> [[__m256i; V]; T] {
        let mut sums = [[self.splat(0); V]; T];
        for t in 0..T {
            sums[t] = [self.splat(start[t]); V];
        }
        let mut multiplier = self.splat(0);
        unroll!(quad < 8 => {
            let mut rows = [self.splat(0); V];
            for v in 0..V {
                rows[v] = weights(quad, v);
            }
            for t in 0..T {
                let values = self.splat(word_at(activations[t], 4 * quad));
                // Two quads have the same.
                if T > 1 || quad.is_multiple_of(2) {
                    multiplier = self.splat(multipliers(t, quad));
                }
                for v in 0..V {
                    // SAFETY: `self` proves the instructions.
                    unsafe {
                        let pairs = _mm256_maddubs_epi16(rows[v], values);
                        sums[t][v] = keep_in_register(self.add(sums[t][v], self.dot_i16(pairs, multiplier)));
                    }
                }
            }
        });
        sums
    }

    #[inline(always)]
    fn scale_operand(self, scale: __m256i) -> __m256i {
        const LOW_HALVES: [u8; 16] = [0, 1, 0, 1, 4, 5, 4, 5, 8, 9, 8, 9, 12, 13, 12, 13];
        // SAFETY: `self` proves the instructions.
        if VNNI { scale } else { unsafe { _mm256_shuffle_epi8(scale, bytemuck::cast([LOW_HALVES; 2])) } }
    }

    #[inline(always)]
    fn add_scaled_dot<const V: usize, const T: usize>(
        self,
        bound: u8,
        quads: usize,
        weights: impl Fn(usize, usize) -> __m256i,
        scales: impl Fn(usize) -> __m256i,
        activations: [&[u8]; T],
        sums: &mut [[__m256i; V]; T],
    ) {
        if const { VNNI } {
            add_scaled(self, self.dot(bound, quads, weights, activations, [0; T]), scales, sums);
        } else {
            self.add_narrow_dot(bound, quads, weights, scales, activations, sums);
        }
    }
}

impl<const VNNI: bool> Ymm<VNNI> {
    /// `maddubs` gives sums of two products in 16 bits. As many of those as cannot overflow are added up before the one
    /// multiplication that widens and scales them: all eight for 4-bit weights.
    #[inline(always)]
    fn add_narrow_dot<const V: usize, const T: usize>(
        self,
        bound: u8,
        quads: usize,
        weights: impl Fn(usize, usize) -> __m256i,
        scales: impl Fn(usize) -> __m256i,
        activations: [&[u8]; T],
        sums: &mut [[__m256i; V]; T],
    ) {
        let run = match bound {
            ..=15 => quads,
            16..=31 => 4,
            32..=63 => return self.add_dot_in_pairs(quads, weights, scales, activations, sums),
            _ => 1,
        };
        if const { V * T == 1 } && run > 2 {
            return self.add_single_dot(run, quads, weights, scales(0), activations[0], &mut sums[0][0]);
        }
        let mut narrow = [[self.splat(0); V]; T];
        unroll!(quad < quads => {
            let mut rows = [self.splat(0); V];
            for v in 0..V {
                rows[v] = weights(quad, v);
            }
            for t in 0..T {
                let values = self.splat(word_at(activations[t], 4 * quad));
                // Additions that come between the multiplications take their pipes more often.
                let mut pairs = rows;
                for v in 0..V {
                    // SAFETY: `self` proves the instructions.
                    pairs[v] = unsafe { keep_in_register(_mm256_maddubs_epi16(rows[v], values)) };
                }
                for v in 0..V {
                    // SAFETY: `self` proves the instructions.
                    unsafe {
                        let is_first = quad.is_multiple_of(run);
                        let sum = if is_first { pairs[v] } else { _mm256_add_epi16(narrow[t][v], pairs[v]) };
                        narrow[t][v] = keep_in_register(sum);
                        if quad % run == run - 1 {
                            sums[t][v] = keep_in_register(self.add(sums[t][v], self.dot_i16(narrow[t][v], scales(v))));
                        }
                    }
                }
            }
        });
    }

    /// For one vector and one activation row, which add in a tree since nothing else would hide a chain's latency.
    #[inline(always)]
    #[allow(unused_assignments, reason = "the last copy of the unrolled body")]
    fn add_single_dot(
        self,
        run: usize,
        quads: usize,
        weights: impl Fn(usize, usize) -> __m256i,
        scale: __m256i,
        activation: &[u8],
        sum: &mut __m256i,
    ) {
        let mut partial = [self.splat(0); 3];
        unroll!(quad < quads => {
            // SAFETY: `self` proves the instructions.
            unsafe {
                let mut narrow = _mm256_maddubs_epi16(weights(quad, 0), self.splat(word_at(activation, 4 * quad)));
                let depth = (quad % run).trailing_ones() as usize;
                for level in 0..depth {
                    narrow = keep_in_register(_mm256_add_epi16(narrow, partial[level]));
                }
                if quad % run == run - 1 {
                    *sum = self.add(*sum, self.dot_i16(narrow, scale));
                } else {
                    partial[depth] = narrow;
                }
            }
        });
    }

    /// For weights of 6 bits. Finishing each pair of quads at once leaves the registers to the sums.
    #[inline(always)]
    fn add_dot_in_pairs<const V: usize, const T: usize>(
        self,
        quads: usize,
        weights: impl Fn(usize, usize) -> __m256i,
        scales: impl Fn(usize) -> __m256i,
        activations: [&[u8]; T],
        sums: &mut [[__m256i; V]; T],
    ) {
        unroll!(pair < quads / 2 => {
            let mut rows = [[self.splat(0); 2]; V];
            for v in 0..V {
                rows[v] = [weights(2 * pair, v), weights(2 * pair + 1, v)];
            }
            for t in 0..T {
                let row = activations[t];
                let values = [self.splat(word_at(row, 8 * pair)), self.splat(word_at(row, 8 * pair + 4))];
                for v in 0..V {
                    // SAFETY: `self` proves the instructions.
                    unsafe {
                        let first = _mm256_maddubs_epi16(rows[v][0], values[0]);
                        let narrow = _mm256_add_epi16(first, _mm256_maddubs_epi16(rows[v][1], values[1]));
                        sums[t][v] = keep_in_register(self.add(sums[t][v], self.dot_i16(narrow, scales(v))));
                    }
                }
            }
        });
    }
}
