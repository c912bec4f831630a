//! NEON: plain (every 64-bit Arm), with dotprod (Armv8.2, Apple M1), and with i8mm (Armv8.6, Apple M2).

use core::arch::aarch64::*;
use core::arch::asm;

use super::dot;
use crate::vectors::{Vectors, repeating, word_at};

#[derive(Clone, Copy)]
pub struct Generation<const DOTPROD: bool, const I8MM: bool>(());

pub type Neon = Generation<false, false>;
pub type NeonDotprod = Generation<true, false>;
pub type NeonI8mm = Generation<true, true>;

#[inline(always)]
fn f16_to_f32(halves: int16x4_t) -> float32x4_t {
    let floats;
    // SAFETY: every 64-bit Arm has the instruction, and it uses only its operands.
    unsafe {
        asm!("fcvtl {:v}.4s, {:v}.4h", lateout(vreg) floats, in(vreg) halves, options(pure, nomem, nostack));
    }
    floats
}

#[inline(always)]
fn f32_to_f16(floats: float32x4_t) -> int16x4_t {
    let halves;
    // SAFETY: every 64-bit Arm has the instruction, and it uses only its operands.
    unsafe {
        asm!("fcvtn {:v}.4h, {:v}.4s", lateout(vreg) halves, in(vreg) floats, options(pure, nomem, nostack));
    }
    halves
}

impl<const DOTPROD: bool, const I8MM: bool> Vectors for Generation<DOTPROD, I8MM> {
    type Int = int32x4_t;
    type Float = float32x4_t;

    const LANES: usize = 4;
    const INT8_ACTIVATIONS: usize = 4;
    const FLOAT_ACTIVATIONS: usize = 8;
    const MAX_STREAMED: usize = 4;
    const SIGNED_BIAS: i32 = 0;
    const PREFERS_SIGNED: bool = true;

    #[inline(always)]
    fn enter<R>(kernel: impl FnOnce(Self) -> R) -> R {
        #[target_feature(enable = "dotprod")]
        fn with_dotprod<S, R>(proof: S, kernel: impl FnOnce(S) -> R) -> R {
            kernel(proof)
        }
        #[target_feature(enable = "dotprod,i8mm")]
        fn with_i8mm<S, R>(proof: S, kernel: impl FnOnce(S) -> R) -> R {
            kernel(proof)
        }
        if !DOTPROD {
            return kernel(Self(()));
        }
        // SAFETY: the caller of `Kernels::new` has promised that the CPU has this instruction set.
        unsafe { if I8MM { with_i8mm(Self(()), kernel) } else { with_dotprod(Self(()), kernel) } }
    }

    #[inline(always)]
    fn load(self, bytes: &[u8]) -> int32x4_t {
        // SAFETY: the slice holds the bytes read.
        unsafe { vreinterpretq_s32_u8(vld1q_u8(bytes[..16].as_ptr())) }
    }

    #[inline(always)]
    fn store(self, value: int32x4_t, bytes: &mut [u8]) {
        // SAFETY: the slice holds the bytes written.
        unsafe { vst1q_u8(bytes[..16].as_mut_ptr(), vreinterpretq_u8_s32(value)) }
    }

    #[inline(always)]
    fn load_columns(self, rows: &[u8], stride: usize) -> [int32x4_t; 4] {
        let a = self.load(rows);
        let b = self.load(&rows[stride..]);
        let c = self.load(&rows[2 * stride..]);
        let d = self.load(&rows[3 * stride..]);
        // SAFETY: every 64-bit Arm has these instructions, and they work on registers alone.
        unsafe {
            let ac = vzipq_s32(a, c);
            let bd = vzipq_s32(b, d);
            let low = vzipq_s32(ac.0, bd.0);
            let high = vzipq_s32(ac.1, bd.1);
            [low.0, low.1, high.0, high.1]
        }
    }

    #[inline(always)]
    fn gather(self, table: &[u32; 2048], index: int32x4_t) -> int32x4_t {
        bytemuck::cast(bytemuck::cast::<_, [u32; 4]>(index).map(|index| table[index as usize % 2048]))
    }

    register_operations! {
        fn load_u8(bytes: &[u8]) -> int32x4_t =
            vreinterpretq_s32_u32(vmovl_u16(vget_low_u16(vmovl_u8(vcreate_u8(word_at(bytes, 0).into())))));
        fn load_u16(bytes: &[u8]) -> int32x4_t =
            vreinterpretq_s32_u32(vmovl_u16(bytemuck::pod_read_unaligned(&bytes[..8])));
        fn load_f16(bytes: &[u8]) -> float32x4_t =
            f16_to_f32(vcreate_s16(bytemuck::pod_read_unaligned(&bytes[..8])));
        fn store_i8(value: int32x4_t, bytes: &mut [u8]) -> () = {
            let shorts = vmovn_s32(value);
            let narrow = vreinterpret_u32_s8(vmovn_s16(vcombine_s16(shorts, shorts)));
            bytes[..4].copy_from_slice(&vget_lane_u32::<0>(narrow).to_ne_bytes());
        };
        fn store_u16(value: int32x4_t, bytes: &mut [u8]) -> () =
            bytes[..8].copy_from_slice(&vget_lane_u64::<0>(vreinterpret_u64_s16(vmovn_s32(value))).to_ne_bytes());
        fn store_f16(value: float32x4_t, bytes: &mut [u8]) -> () =
            bytes[..8].copy_from_slice(bytemuck::bytes_of(&f32_to_f16(value)));
        fn look_up(table: [u8; 16], index: int32x4_t) -> int32x4_t =
            vreinterpretq_s32_u8(vqtbl1q_u8(bytemuck::cast(table), vreinterpretq_u8_s32(index)));
        fn repeat_byte(a: int32x4_t, which: usize) -> int32x4_t =
            vreinterpretq_s32_u8(vqtbl1q_u8(vreinterpretq_u8_s32(a), bytemuck::cast(repeating(which))));

        fn splat(value: u32) -> int32x4_t = vdupq_n_s32(value as i32);
        fn and(a: int32x4_t, b: int32x4_t) -> int32x4_t = vandq_s32(a, b);
        fn or(a: int32x4_t, b: int32x4_t) -> int32x4_t = vorrq_s32(a, b);
        fn xor(a: int32x4_t, b: int32x4_t) -> int32x4_t = veorq_s32(a, b);
        fn add(a: int32x4_t, b: int32x4_t) -> int32x4_t = vaddq_s32(a, b);
        fn mul(a: int32x4_t, b: int32x4_t) -> int32x4_t = vmulq_s32(a, b);
        fn dot_i16(a: int32x4_t, b: int32x4_t) -> int32x4_t = {
            let a = vreinterpretq_s16_s32(a);
            let b = vreinterpretq_s16_s32(b);
            vpaddq_s32(vmull_s16(vget_low_s16(a), vget_low_s16(b)), vmull_high_s16(a, b))
        };
        fn max(a: int32x4_t, b: int32x4_t) -> int32x4_t = vmaxq_s32(a, b);
        fn shift_left(a: int32x4_t, bits: usize) -> int32x4_t = vshlq_s32(a, vdupq_n_s32(bits as i32));
        fn shift_right(a: int32x4_t, bits: usize) -> int32x4_t =
            vreinterpretq_s32_u32(vshlq_u32(vreinterpretq_u32_s32(a), vdupq_n_s32(-(bits as i32))));
        fn shift_right_signed(a: int32x4_t, bits: usize) -> int32x4_t = vshlq_s32(a, vdupq_n_s32(-(bits as i32)));
        fn sum_lanes(a: int32x4_t) -> i32 = vaddvq_s32(a);
        fn max_lane(a: int32x4_t) -> i32 = vmaxvq_s32(a);

        fn to_float(a: int32x4_t) -> float32x4_t = vcvtq_f32_s32(a);
        fn round(a: float32x4_t) -> int32x4_t = vcvtnq_s32_f32(a);
        fn to_bits(a: float32x4_t) -> int32x4_t = vreinterpretq_s32_f32(a);
        fn as_float(bits: int32x4_t) -> float32x4_t = vreinterpretq_f32_s32(bits);
        fn split_f16(a: int32x4_t) -> [float32x4_t; 2] =
            [f16_to_f32(vmovn_s32(a)), f16_to_f32(vshrn_n_s32::<16>(a))];
        fn add_float(a: float32x4_t, b: float32x4_t) -> float32x4_t = vaddq_f32(a, b);
        fn mul_float(a: float32x4_t, b: float32x4_t) -> float32x4_t = vmulq_f32(a, b);
        fn add_neighbours(a: float32x4_t, b: float32x4_t) -> float32x4_t = vpaddq_f32(a, b);
        fn max_float(a: float32x4_t, b: float32x4_t) -> float32x4_t = vmaxq_f32(a, b);
        fn mul_add(a: float32x4_t, b: float32x4_t, c: float32x4_t) -> float32x4_t = vfmaq_f32(c, a, b);
        fn select_less(a: float32x4_t, b: float32x4_t, then: float32x4_t, otherwise: float32x4_t) -> float32x4_t =
            vbslq_f32(vcltq_f32(a, b), then, otherwise);
    }

    /// Unsigned weights are below 128, so one signed product serves every format.
    #[inline(always)]
    fn dot<const V: usize, const T: usize>(
        self,
        _bound: u8,
        quads: usize,
        weights: impl Fn(usize, usize) -> int32x4_t,
        activations: [&[u8]; T],
        start: [u32; T],
    ) -> [[int32x4_t; V]; T] {
        let in_squares = I8MM && T.is_multiple_of(2);
        let mut sums = [[self.splat(0); V]; T];
        for t in 0..T {
            sums[t] = [self.splat(start[t]); V];
        }
        // SAFETY: `self` proves the features that its parameters name.
        unsafe {
            if in_squares {
                dot::swap_squares(&mut sums);
            }
            unroll!(sixteen < quads / 4 => {
                let mut rows = [[self.splat(0); 4]; V];
                let mut values = [self.splat(0); T];
                for v in 0..V {
                    unroll!(quad < 4 => { rows[v][quad] = weights(4 * sixteen + quad, v) });
                }
                for t in 0..T {
                    values[t] = self.load(&activations[t][16 * sixteen..]);
                }
                if in_squares {
                    dot::by_smmla(&mut sums, rows, values);
                } else {
                    for t in 0..T {
                        for v in 0..V {
                            sums[t][v] = if DOTPROD {
                                dot::by_sdot(sums[t][v], rows[v], values[t])
                            } else {
                                dot::by_widening(sums[t][v], rows[v], values[t])
                            };
                        }
                    }
                }
            });
            if in_squares {
                dot::swap_squares(&mut sums);
            }
        }
        sums
    }
}
