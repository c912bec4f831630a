//! AVX-512 with VNNI: Ice Lake, Zen 4 and later.

use core::arch::asm;
use core::arch::x86_64::*;

use crate::vectors::{Vectors, repeating, word_at};

#[derive(Clone, Copy)]
pub struct Avx512(());

/// `vpdpbusd` as a statement that the compiler cannot move. Left free, it finishes one accumulator after another,
/// and spills every operand on the way.
#[inline]
#[target_feature(enable = "avx512f,avx512vnni")]
fn dot_in_order(mut sum: __m512i, weights: __m512i, values: __m512i) -> __m512i {
    // SAFETY: the instruction belongs to the enabled features and uses only its operands.
    unsafe {
        asm!("vpdpbusd {}, {}, {}", inout(zmm_reg) sum, in(zmm_reg) weights, in(zmm_reg) values,
            options(nostack, preserves_flags));
    }
    sum
}

/// # Safety
/// Each index must lie in the table.
#[cfg(feature = "for-bochs")]
#[target_feature(enable = "avx512f")]
unsafe fn gather_by_low_register(table: &[u32; 2048], index: __m512i) -> __m512i {
    let entries;
    // SAFETY: the caller has promised that each index lies in the table.
    unsafe {
        asm!("kxnorw k1, k1, k1", "vpgatherdd zmm0{{k1}}, [{} + 4 * zmm1]", in(reg) table, in("zmm1") index,
            out("zmm0") entries, out("k1") _, options(readonly, nostack));
    }
    entries
}

/// Makes the compiler have `value` in a register at this point. Left free, it merges simple shuffles into slow ones.
#[inline]
#[target_feature(enable = "avx512f")]
fn keep_in_register(mut value: __m512i) -> __m512i {
    // SAFETY: there is no instruction.
    unsafe { asm!("/* {} */", inout(zmm_reg) value, options(pure, nomem, nostack, preserves_flags)) };
    value
}

/// The same, and it stays in its place among the stores.
#[inline]
#[target_feature(enable = "avx512f")]
fn pin(mut value: __m512) -> __m512 {
    // SAFETY: there is no instruction.
    unsafe { asm!("/* {} */", inout(zmm_reg) value, options(nostack, preserves_flags)) };
    value
}

/// Transposes four by four words in each quarter of four vectors.
#[inline]
#[target_feature(enable = "avx512f")]
fn transpose_words([a, b, c, d]: [__m512i; 4]) -> [__m512i; 4] {
    let ab_low = _mm512_unpacklo_epi32(a, b);
    let ab_high = _mm512_unpackhi_epi32(a, b);
    let cd_low = _mm512_unpacklo_epi32(c, d);
    let cd_high = _mm512_unpackhi_epi32(c, d);
    [
        _mm512_unpacklo_epi64(ab_low, cd_low),
        _mm512_unpackhi_epi64(ab_low, cd_low),
        _mm512_unpacklo_epi64(ab_high, cd_high),
        _mm512_unpackhi_epi64(ab_high, cd_high),
    ]
}

/// The even quarters of `a` and `b`, and their odd ones.
#[inline]
#[target_feature(enable = "avx512f")]
fn unzip_quarters(a: __m512i, b: __m512i) -> [__m512i; 2] {
    [_mm512_shuffle_i32x4::<0b10_00_10_00>(a, b), _mm512_shuffle_i32x4::<0b11_01_11_01>(a, b)]
}

impl Avx512 {
    /// The first 64 bytes of 16 rows.
    #[inline(always)]
    fn load_lines(self, rows: &[u8], stride: usize) -> [__m512i; 16] {
        assert!(stride <= isize::MAX as usize / 16 && rows.len() >= 15 * stride + 64);
        let mut lines = [self.splat(0); 16];
        for row in 0..16 {
            // SAFETY: `self` proves the instructions, and the assertion covers 64 bytes of each of the 16 rows.
            lines[row] = unsafe { keep_in_register(_mm512_loadu_si512(rows.as_ptr().add(row * stride).cast())) };
        }
        lines
    }
}

impl Vectors for Avx512 {
    type Int = __m512i;
    type Float = __m512;

    const LANES: usize = 16;
    const INT8_ACTIVATIONS: usize = 6;
    const FLOAT_ACTIVATIONS: usize = 8;
    const MAX_STREAMED: usize = 16;
    const SIGNED_BIAS: i32 = 128;
    const PREFERS_SIGNED: bool = false;

    #[inline(always)]
    fn enter<R>(kernel: impl FnOnce(Self) -> R) -> R {
        #[target_feature(enable = "avx2,fma,f16c,avx512f,avx512bw,avx512dq,avx512vl,avx512vnni")]
        fn compiled<R>(kernel: impl FnOnce(Avx512) -> R) -> R {
            kernel(Avx512(()))
        }
        // SAFETY: the caller of `Kernels::new` has promised that the CPU has this instruction set.
        unsafe { compiled(kernel) }
    }

    #[inline(always)]
    fn load(self, bytes: &[u8]) -> __m512i {
        // SAFETY: `self` proves the instruction, and the slice holds the bytes read.
        unsafe { _mm512_loadu_si512(bytes[..64].as_ptr().cast()) }
    }

    #[inline(always)]
    fn store(self, value: __m512i, bytes: &mut [u8]) {
        // SAFETY: `self` proves the instruction, and the slice holds the bytes written.
        unsafe { _mm512_storeu_si512(bytes[..64].as_mut_ptr().cast(), value) }
    }

    #[inline(always)]
    fn load_columns(self, rows: &[u8], stride: usize) -> [__m512i; 4] {
        assert!(stride <= isize::MAX as usize / 16 && rows.len() >= 15 * stride + 16);
        // SAFETY: `self` proves the instructions, and the assertion covers 16 bytes of each of the 16 rows.
        unsafe {
            let mut quarters = [_mm512_setzero_si512(); 4];
            for first in 0..4 {
                let row = rows.as_ptr().add(first * stride);
                let mut joined = _mm512_castsi128_si512(_mm_loadu_si128(row.cast()));
                joined = _mm512_inserti32x4::<1>(joined, _mm_loadu_si128(row.add(4 * stride).cast()));
                joined = _mm512_inserti32x4::<2>(joined, _mm_loadu_si128(row.add(8 * stride).cast()));
                quarters[first] = _mm512_inserti32x4::<3>(joined, _mm_loadu_si128(row.add(12 * stride).cast()));
            }
            transpose_words(quarters)
        }
    }

    #[inline(always)]
    fn load_eight_columns(self, rows: &[u8], stride: usize) -> [__m512i; 8] {
        assert!(stride <= isize::MAX as usize / 16 && rows.len() >= 15 * stride + 32);
        // SAFETY: `self` proves the instructions, and the assertion covers 32 bytes of each of the 16 rows.
        unsafe {
            let mut low = [_mm512_setzero_si512(); 4];
            let mut high = low;
            for first in 0..4 {
                let mut pairs = [_mm512_setzero_si512(); 2];
                for pair in 0..2 {
                    let row = rows.as_ptr().add((first + 8 * pair) * stride);
                    let half = _mm512_castsi256_si512(_mm256_loadu_si256(row.cast()));
                    pairs[pair] = _mm512_inserti64x4::<1>(half, _mm256_loadu_si256(row.add(4 * stride).cast()));
                }
                [low[first], high[first]] = unzip_quarters(pairs[0], pairs[1]);
            }
            bytemuck::cast([transpose_words(low), transpose_words(high)])
        }
    }

    /// Reads each line once: at some strides, the lines of sixteen rows do not fit one set of the cache.
    #[inline(always)]
    fn transpose_line(self, rows: &[u8], stride: usize, columns: &mut [u8], gap: usize) {
        let lines = self.load_lines(rows, stride);
        let mut quarters = [[self.splat(0); 4]; 4];
        // SAFETY: `self` proves the instructions.
        unsafe {
            for first in 0..4 {
                let [a, b] = unzip_quarters(lines[first], lines[first + 4]);
                let [c, d] = unzip_quarters(lines[first + 8], lines[first + 12]);
                [quarters[0][first], quarters[2][first]] = unzip_quarters(a, c);
                [quarters[1][first], quarters[3][first]] = unzip_quarters(b, d);
            }
            for group in 0..4 {
                let words = transpose_words(quarters[group]);
                for word in 0..4 {
                    self.store(words[word], &mut columns[(4 * group + word) * gap..]);
                }
            }
        }
    }

    /// Vectors `2n` and `2n + 1` have columns `n`, `n + 8`, `n + 16` and `n + 24`.
    #[inline(always)]
    fn stage_f16(self, rows: &[u8], stride: usize, staged: &mut [u8]) {
        let mut lines = self.load_lines(rows, stride);
        // SAFETY: `self` proves the instructions.
        unsafe {
            // Three perfect shuffles transpose eight by eight, in each quarter of eight vectors.
            for first in [0, 8] {
                for _ in 0..3 {
                    let before = lines;
                    for row in 0..4 {
                        let [a, b] = [before[first + row], before[first + row + 4]];
                        lines[first + 2 * row] = keep_in_register(_mm512_unpacklo_epi16(a, b));
                        lines[first + 2 * row + 1] = keep_in_register(_mm512_unpackhi_epi16(a, b));
                    }
                }
            }
            let orders = [_mm512_setr_epi64(0, 1, 8, 9, 2, 3, 10, 11), _mm512_setr_epi64(4, 5, 12, 13, 6, 7, 14, 15)];
            for vector in 0..16 {
                let columns = _mm512_permutex2var_epi64(lines[vector / 2], orders[vector % 2], lines[8 + vector / 2]);
                self.store(columns, &mut staged[64 * vector..]);
            }
        }
    }

    #[inline(always)]
    fn f16_column(self, staged: &[u8], column: usize) -> __m512 {
        self.load_f16(&staged[column % 8 * 128 + column / 8 * 32..])
    }

    #[inline(always)]
    fn gather(self, table: &[u32; 2048], index: __m512i) -> __m512i {
        // SAFETY: `self` proves the instruction, and the mask keeps each index inside the table.
        unsafe {
            let index = self.and(index, self.splat(2047));
            #[cfg(feature = "for-bochs")]
            return gather_by_low_register(table, index);
            #[cfg(not(feature = "for-bochs"))]
            _mm512_i32gather_epi32::<4>(index, table.as_ptr().cast())
        }
    }

    register_operations! {
        fn load_u8(bytes: &[u8]) -> __m512i = _mm512_cvtepu8_epi32(bytemuck::pod_read_unaligned(&bytes[..16]));
        fn load_u16(bytes: &[u8]) -> __m512i = _mm512_cvtepu16_epi32(bytemuck::pod_read_unaligned(&bytes[..32]));
        fn load_f16(bytes: &[u8]) -> __m512 = _mm512_cvtph_ps(bytemuck::pod_read_unaligned(&bytes[..32]));
        fn store_i8(value: __m512i, bytes: &mut [u8]) -> () =
            bytes[..16].copy_from_slice(bytemuck::bytes_of(&_mm512_cvtepi32_epi8(value)));
        fn store_u16(value: __m512i, bytes: &mut [u8]) -> () =
            bytes[..32].copy_from_slice(bytemuck::bytes_of(&_mm512_cvtepi32_epi16(value)));
        fn pinned(sum: __m512) -> __m512 = pin(sum);
        fn store_f16(value: __m512, bytes: &mut [u8]) -> () =
            bytes[..32].copy_from_slice(bytemuck::bytes_of(&_mm512_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(value)));
        fn look_up(table: [u8; 16], index: __m512i) -> __m512i =
            _mm512_shuffle_epi8(_mm512_broadcast_i32x4(bytemuck::cast(table)), index);
        fn repeat_byte(a: __m512i, which: usize) -> __m512i =
            _mm512_shuffle_epi8(a, _mm512_broadcast_i32x4(bytemuck::cast(repeating(which))));

        fn splat(value: u32) -> __m512i = _mm512_set1_epi32(value as i32);
        fn and(a: __m512i, b: __m512i) -> __m512i = _mm512_and_si512(a, b);
        fn or(a: __m512i, b: __m512i) -> __m512i = _mm512_or_si512(a, b);
        fn xor(a: __m512i, b: __m512i) -> __m512i = _mm512_xor_si512(a, b);
        fn add(a: __m512i, b: __m512i) -> __m512i = _mm512_add_epi32(a, b);
        fn mul(a: __m512i, b: __m512i) -> __m512i = _mm512_mullo_epi32(a, b);
        fn dot_i16(a: __m512i, b: __m512i) -> __m512i = _mm512_madd_epi16(a, b);
        fn max(a: __m512i, b: __m512i) -> __m512i = _mm512_max_epi32(a, b);
        fn shift_left(a: __m512i, bits: usize) -> __m512i = _mm512_sll_epi32(a, _mm_cvtsi32_si128(bits as i32));
        fn shift_right(a: __m512i, bits: usize) -> __m512i = _mm512_srl_epi32(a, _mm_cvtsi32_si128(bits as i32));
        fn shift_right_signed(a: __m512i, bits: usize) -> __m512i = _mm512_sra_epi32(a, _mm_cvtsi32_si128(bits as i32));
        fn sum_lanes(a: __m512i) -> i32 = _mm512_reduce_add_epi32(a);
        fn max_lane(a: __m512i) -> i32 = _mm512_reduce_max_epi32(a);

        fn to_float(a: __m512i) -> __m512 = _mm512_cvtepi32_ps(a);
        fn round(a: __m512) -> __m512i = _mm512_cvtps_epi32(a);
        fn to_bits(a: __m512) -> __m512i = _mm512_castps_si512(a);
        fn as_float(bits: __m512i) -> __m512 = _mm512_castsi512_ps(bits);
        fn split_f16(a: __m512i) -> [__m512; 2] = {
            const ORDER: [u16; 32] = [
                0, 2, 4, 6, 8, 10, 12, 14, 16, 18, 20, 22, 24, 26, 28, 30,
                1, 3, 5, 7, 9, 11, 13, 15, 17, 19, 21, 23, 25, 27, 29, 31,
            ];
            let sorted = _mm512_permutexvar_epi16(bytemuck::cast(ORDER), a);
            [_mm512_cvtph_ps(_mm512_castsi512_si256(sorted)), _mm512_cvtph_ps(_mm512_extracti64x4_epi64::<1>(sorted))]
        };
        fn add_float(a: __m512, b: __m512) -> __m512 = _mm512_add_ps(a, b);
        fn mul_float(a: __m512, b: __m512) -> __m512 = _mm512_mul_ps(a, b);
        fn add_neighbours(a: __m512, b: __m512) -> __m512 = {
            let even = _mm512_setr_epi32(0, 2, 4, 6, 8, 10, 12, 14, 16, 18, 20, 22, 24, 26, 28, 30);
            let odd = _mm512_or_si512(even, _mm512_set1_epi32(1));
            _mm512_add_ps(_mm512_permutex2var_ps(a, even, b), _mm512_permutex2var_ps(a, odd, b))
        };
        fn max_float(a: __m512, b: __m512) -> __m512 = _mm512_max_ps(a, b);
        fn mul_add(a: __m512, b: __m512, c: __m512) -> __m512 = _mm512_fmadd_ps(a, b, c);
        fn select_less(a: __m512, b: __m512, then: __m512, otherwise: __m512) -> __m512 =
            _mm512_mask_blend_ps(_mm512_cmp_ps_mask::<_CMP_LT_OQ>(a, b), otherwise, then);
    }

    #[inline(always)]
    fn dot<const V: usize, const T: usize>(
        self,
        _bound: u8,
        quads: usize,
        weights: impl Fn(usize, usize) -> __m512i,
        activations: [&[u8]; T],
        start: [u32; T],
    ) -> [[__m512i; V]; T] {
        let mut sums = [[self.splat(0); V]; T];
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
                    sums[t][v] = unsafe {
                        match T {
                            1 => _mm512_dpbusd_epi32(sums[t][v], rows[v], values),
                            _ => dot_in_order(sums[t][v], rows[v], values),
                        }
                    };
                }
            }
        });
        sums
    }
}
