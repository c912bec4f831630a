//! Binary, ternary and two-bit weights with one scale for a long block.
#![allow(non_camel_case_types)]

use super::{Codebook, FloatScales, IntegerScales, Quantized, Scaled, quads, two_bit_planes};
use crate::panel::{Block, BlockLayout};
use crate::vectors::Vectors;

pub struct Q1_0;

impl Quantized for Q1_0 {
    const LAYOUT: BlockLayout = BlockLayout::new(128, 2, 4, 0);
    type Arithmetic = Scaled<15, 32>;
    const BIAS: i32 = 1;

    #[inline(always)]
    fn integers<S: Vectors>(s: S, block: Block<S>, step: usize, _: &Codebook) -> [S::Int; 8] {
        quads!(s, quad => s.spread_bits(block.word(2 + 4 * step), 4 * quad, 1))
    }
}

impl FloatScales for Q1_0 {
    #[inline(always)]
    fn scale<S: Vectors>(_s: S, block: Block<S>, _group: usize) -> S::Float {
        block.f16(0)
    }
}

pub struct Q2_0;

impl Quantized for Q2_0 {
    const LAYOUT: BlockLayout = BlockLayout::new(64, 2, 4, 0);
    type Arithmetic = Scaled<15, 32>;
    const BIAS: i32 = 1;

    #[inline(always)]
    fn integers<S: Vectors>(s: S, block: Block<S>, step: usize, _: &Codebook) -> [S::Int; 8] {
        quads!(s, quad => {
            // Even and odd pairs of bits move apart separately, so that the copies never overlap.
            let word = block.word(2 + 8 * step + quad / 4 * 4);
            let even = s.mul(s.bits(word, quad % 4 * 8, 0, 0x33), s.splat(1 | 1 << 12));
            let odd = s.mul(s.bits(word, quad % 4 * 8, 0, 0xCC), s.splat(1 << 6 | 1 << 18));
            s.or(s.and(even, s.splat(0x0003_0003)), s.and(odd, s.splat(0x0300_0300)))
        })
    }
}

impl FloatScales for Q2_0 {
    #[inline(always)]
    fn scale<S: Vectors>(_s: S, block: Block<S>, _group: usize) -> S::Float {
        block.f16(0)
    }
}

/// Five weights to a byte, as the leading digits of a fraction in base 3.
pub struct TQ1_0;

impl Quantized for TQ1_0 {
    const LAYOUT: BlockLayout = BlockLayout::new(256, 0, 13, 2);
    type Arithmetic = Scaled<15, 32>;
    const BIAS: i32 = 1;

    #[inline(always)]
    fn integers<S: Vectors>(s: S, block: Block<S>, step: usize, _: &Codebook) -> [S::Int; 8] {
        quads!(s, quad => {
            let (offset, digit) = match 8 * step + quad {
                at @ 0..40 => (at % 8 * 4, at / 8),
                at @ 40..60 => (32 + at % 4 * 4, (at - 40) / 4),
                at => (48, at - 60),
            };
            // Every other byte, so that each has room to be multiplied.
            let mut digits = [s.splat(0); 2];
            for odd in 0..2 {
                let bytes = s.bits(block.word(offset), 8 * odd, 0, 0x00FF_00FF);
                let rest = s.and(s.mul(bytes, s.splat([1, 3, 9, 27, 81][digit])), s.splat(0x00FF_00FF));
                digits[odd] = s.bits(s.mul(rest, s.splat(3)), 8, 8 * odd, 0x0003_0003 << (8 * odd));
            }
            s.or(digits[0], digits[1])
        })
    }
}

impl IntegerScales for TQ1_0 {
    #[inline(always)]
    fn scale_factor<S: Vectors>(_s: S, block: Block<S>) -> S::Float {
        block.f16(52)
    }

    #[inline(always)]
    fn scale<S: Vectors>(s: S, _block: Block<S>, _group: usize) -> S::Int {
        s.splat(1)
    }
}

pub struct TQ2_0;

impl Quantized for TQ2_0 {
    const LAYOUT: BlockLayout = BlockLayout::new(256, 0, 16, 2);
    type Arithmetic = Scaled<15, 32>;
    const BIAS: i32 = 1;

    #[inline(always)]
    fn integers<S: Vectors>(s: S, block: Block<S>, step: usize, _: &Codebook) -> [S::Int; 8] {
        quads!(s, quad => two_bit_planes(s, block, 0, step, quad))
    }
}

impl IntegerScales for TQ2_0 {
    #[inline(always)]
    fn scale_factor<S: Vectors>(_s: S, block: Block<S>) -> S::Float {
        block.f16(64)
    }

    #[inline(always)]
    fn scale<S: Vectors>(s: S, _block: Block<S>, _group: usize) -> S::Int {
        s.splat(1)
    }
}
