//! Integer dot products for the three generations of NEON. The intrinsics of the later two are not stable.
//!
//! Each function adds, to every activation row's sums, the product of four quads of weights with the activation row's
//! 16 values.

use core::arch::aarch64::*;
use core::arch::asm;

type Sums<const V: usize, const T: usize> = [[int32x4_t; V]; T];

#[inline]
#[target_feature(enable = "dotprod")]
fn sdot<const QUAD: usize>(mut sum: int32x4_t, weights: int32x4_t, values: int32x4_t) -> int32x4_t {
    // SAFETY: the instruction belongs to the enabled feature and uses only its operands.
    unsafe {
        asm!("sdot {:v}.4s, {:v}.16b, {:v}.4b[{}]", inout(vreg) sum, in(vreg) weights, in(vreg) values, const QUAD,
            options(pure, nomem, nostack, preserves_flags));
    }
    sum
}

#[inline]
#[target_feature(enable = "i8mm")]
fn smmla(mut sum: int32x4_t, values: int32x4_t, weights: int32x4_t) -> int32x4_t {
    // SAFETY: the instruction belongs to the enabled feature and uses only its operands.
    unsafe {
        asm!("smmla {:v}.4s, {:v}.16b, {:v}.16b", inout(vreg) sum, in(vreg) values, in(vreg) weights,
            options(pure, nomem, nostack, preserves_flags));
    }
    sum
}

/// The low and the high 64 bits of `a` and `b`, joined.
#[inline]
#[target_feature(enable = "neon")]
fn join_halves(a: int32x4_t, b: int32x4_t) -> [int32x4_t; 2] {
    let a = vreinterpretq_s64_s32(a);
    let b = vreinterpretq_s64_s32(b);
    [vreinterpretq_s32_s64(vzip1q_s64(a, b)), vreinterpretq_s32_s64(vzip2q_s64(a, b))]
}

/// Widening multiplications. Two products fit 16 bits, since no value is -128.
#[inline]
#[target_feature(enable = "neon")]
pub fn by_widening(sum: int32x4_t, weights: [int32x4_t; 4], values: int32x4_t) -> int32x4_t {
    let quads = [
        vdupq_laneq_s32::<0>(values),
        vdupq_laneq_s32::<1>(values),
        vdupq_laneq_s32::<2>(values),
        vdupq_laneq_s32::<3>(values),
    ];
    let mut low = vdupq_n_s32(0);
    let mut high = vdupq_n_s32(0);
    for first in [0, 2] {
        let w0 = vreinterpretq_s8_s32(weights[first]);
        let w1 = vreinterpretq_s8_s32(weights[first + 1]);
        let v0 = vreinterpretq_s8_s32(quads[first]);
        let v1 = vreinterpretq_s8_s32(quads[first + 1]);
        let low_rows = vmull_s8(vget_low_s8(w0), vget_low_s8(v0));
        low = vpadalq_s16(low, vmlal_s8(low_rows, vget_low_s8(w1), vget_low_s8(v1)));
        high = vpadalq_s16(high, vmlal_high_s8(vmull_high_s8(w0, v0), w1, v1));
    }
    vaddq_s32(sum, vpaddq_s32(low, high))
}

#[inline]
#[target_feature(enable = "dotprod")]
pub fn by_sdot(sum: int32x4_t, weights: [int32x4_t; 4], values: int32x4_t) -> int32x4_t {
    let sum = sdot::<1>(sdot::<0>(sum, weights[0], values), weights[1], values);
    sdot::<3>(sdot::<2>(sum, weights[2], values), weights[3], values)
}

/// `smmla` multiplies two activation rows by two weight rows, eight values deep, for an even `T`. It keeps the sums of
/// a pair of activation rows as 2 by 2 squares: [`swap_squares`] goes to that form and back.
#[inline]
#[target_feature(enable = "neon,i8mm")]
pub fn by_smmla<const V: usize, const T: usize>(
    squares: &mut Sums<V, T>,
    weights: [[int32x4_t; 4]; V],
    values: [int32x4_t; T],
) {
    for pair in 0..T / 2 {
        let eights = join_halves(values[2 * pair], values[2 * pair + 1]);
        for v in 0..V {
            for half in 0..2 {
                let first = weights[v][2 * half];
                let second = weights[v][2 * half + 1];
                squares[2 * pair][v] = smmla(squares[2 * pair][v], eights[half], vzip1q_s32(first, second));
                squares[2 * pair + 1][v] = smmla(squares[2 * pair + 1][v], eights[half], vzip2q_s32(first, second));
            }
        }
    }
}

#[inline]
#[target_feature(enable = "neon")]
pub fn swap_squares<const V: usize, const T: usize>(sums: &mut Sums<V, T>) {
    for pair in 0..T / 2 {
        for v in 0..V {
            [sums[2 * pair][v], sums[2 * pair + 1][v]] = join_halves(sums[2 * pair][v], sums[2 * pair + 1][v]);
        }
    }
}
