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

impl Vectors for Avx512 {
    type Int = __m512i;
    type Float = __m512;

    const LANES: usize = 16;
    const INT8_ACTIVATIONS: usize = 6;
    const FLOAT_ACTIVATIONS: usize = 8;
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
            let [a, b, c, d] = quarters;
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
