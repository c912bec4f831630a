//! Formats whose nibbles index a table of sixteen values.
#![allow(non_camel_case_types)]

use super::floats::e4m3_magnitude;
use super::{Codebook, FloatScales, IntegerScales, Quantized, Scaled, minus_32, quads, split_nibbles};
use crate::panel::{Block, BlockLayout};
use crate::vectors::{SIGNED, Vectors};

const NON_LINEAR: [i8; 16] = [-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113];

/// Twice the values of E2M1, plus 12.
const FP4: [u8; 16] = [12, 13, 14, 15, 16, 18, 20, 24, 12, 11, 10, 9, 8, 6, 4, 0];

pub struct IQ4_NL;

impl Quantized for IQ4_NL {
    const LAYOUT: BlockLayout = BlockLayout::new(32, 2, 4, 0);
    type Arithmetic = Scaled<SIGNED, 32>;

    #[inline(always)]
    fn integers<S: Vectors>(s: S, block: Block<S>, _step: usize, _: &Codebook) -> [S::Int; 8] {
        quads!(s, quad => s.look_up(bytemuck::cast(NON_LINEAR), split_nibbles(s, block, 2, quad)))
    }
}

impl FloatScales for IQ4_NL {
    #[inline(always)]
    fn scale<S: Vectors>(_s: S, block: Block<S>, _group: usize) -> S::Float {
        block.f16(0)
    }
}

pub struct IQ4_XS;

impl Quantized for IQ4_XS {
    const LAYOUT: BlockLayout = BlockLayout::new(256, 4, 33, 0);
    type Arithmetic = Scaled<SIGNED, 32>;

    #[inline(always)]
    fn integers<S: Vectors>(s: S, block: Block<S>, step: usize, _: &Codebook) -> [S::Int; 8] {
        quads!(s, quad => s.look_up(bytemuck::cast(NON_LINEAR), split_nibbles(s, block, 8 + 16 * step, quad)))
    }
}

impl IntegerScales for IQ4_XS {
    #[inline(always)]
    fn scale_factor<S: Vectors>(_s: S, block: Block<S>) -> S::Float {
        block.f16(0)
    }

    #[inline(always)]
    fn scale<S: Vectors>(s: S, block: Block<S>, group: usize) -> S::Int {
        let six_bits = s.or(block.bits(4, 4 * group, 4), s.bits(block.short(2), 2 * group, 4, 0x30));
        minus_32(s, six_bits)
    }
}

pub struct MXFP4;

impl Quantized for MXFP4 {
    const LAYOUT: BlockLayout = BlockLayout::new(32, 1, 4, 0);
    type Arithmetic = Scaled<31, 32>;
    const BIAS: i32 = 12;

    #[inline(always)]
    fn integers<S: Vectors>(s: S, block: Block<S>, _step: usize, _: &Codebook) -> [S::Int; 8] {
        quads!(s, quad => s.look_up(FP4, split_nibbles(s, block, 1, quad)))
    }
}

impl FloatScales for MXFP4 {
    #[inline(always)]
    fn scale<S: Vectors>(s: S, block: Block<S>, _group: usize) -> S::Float {
        // 2^(exponent - 128), as a product of two normal numbers: the lowest two are subnormal.
        let exponent = block.byte(0);
        let larger_half = s.shift_right(s.add(exponent, s.splat(127)), 1);
        let smaller_half = s.shift_right(s.add(exponent, s.splat(126)), 1);
        s.mul_float(s.as_float(s.shift_left(larger_half, 23)), s.as_float(s.shift_left(smaller_half, 23)))
    }
}

pub struct NVFP4;

impl Quantized for NVFP4 {
    const LAYOUT: BlockLayout = BlockLayout::new(64, 0, 9, 0);
    type Arithmetic = Scaled<31, 16>;
    const BIAS: i32 = 12;

    #[inline(always)]
    fn integers<S: Vectors>(s: S, block: Block<S>, step: usize, _: &Codebook) -> [S::Int; 8] {
        quads!(s, quad => {
            s.look_up(FP4, s.nibbles(block.word(4 + 16 * step + quad / 4 * 8 + quad % 2 * 4), quad / 2 % 2))
        })
    }
}

impl FloatScales for NVFP4 {
    #[inline(always)]
    fn scale<S: Vectors>(s: S, block: Block<S>, group: usize) -> S::Float {
        let code = block.bits(0, 8 * group, 8);
        let half_value = s.mul_float(e4m3_magnitude(s, s.field(code, 0, 7)), s.splat_float(0.5));
        // The code of NaN counts as zero.
        let from_nan = s.to_float(s.xor(code, s.splat(0x7F)));
        s.select_less(from_nan, s.splat_float(0.5), s.splat_float(0.0), half_value)
    }
}
