//! The K-quants: super-blocks of 256 weights whose groups have small integer scales.
#![allow(non_camel_case_types)]

use super::{Codebook, IntegerScales, Quantized, Scaled, Shifted, minus_32, quads, two_bit_planes};
use crate::panel::{Block, BlockLayout};
use crate::vectors::Vectors;

pub struct Q2_K;

impl Quantized for Q2_K {
    const LAYOUT: BlockLayout = BlockLayout::new(256, 0, 20, 4);
    type Arithmetic = Shifted<15, 16>;

    #[inline(always)]
    fn integers<S: Vectors>(s: S, block: Block<S>, step: usize, _: &Codebook) -> [S::Int; 8] {
        quads!(s, quad => two_bit_planes(s, block, 16, step, quad))
    }
}

impl IntegerScales for Q2_K {
    #[inline(always)]
    fn scale_factor<S: Vectors>(_s: S, block: Block<S>) -> S::Float {
        block.f16(80)
    }

    #[inline(always)]
    fn minimum_factor<S: Vectors>(_s: S, block: Block<S>) -> S::Float {
        block.f16(82)
    }

    #[inline(always)]
    fn scale<S: Vectors>(_s: S, block: Block<S>, group: usize) -> S::Int {
        block.bits(0, 8 * group, 4)
    }

    #[inline(always)]
    fn minimum<S: Vectors>(_s: S, block: Block<S>, group: usize) -> S::Int {
        block.bits(0, 8 * group + 4, 4)
    }
}

pub struct Q3_K;

impl Quantized for Q3_K {
    const LAYOUT: BlockLayout = BlockLayout::new(256, 0, 27, 2);
    type Arithmetic = Scaled<15, 16>;
    const BIAS: i32 = 4;

    #[inline(always)]
    fn integers<S: Vectors>(s: S, block: Block<S>, step: usize, _: &Codebook) -> [S::Int; 8] {
        quads!(s, quad => {
            s.or(two_bit_planes(s, block, 32, step, quad), s.bits(block.word(4 * quad), step, 2, 0x0404_0404))
        })
    }
}

impl IntegerScales for Q3_K {
    #[inline(always)]
    fn scale_factor<S: Vectors>(_s: S, block: Block<S>) -> S::Float {
        block.f16(108)
    }

    #[inline(always)]
    fn scale<S: Vectors>(s: S, block: Block<S>, group: usize) -> S::Int {
        // Four groups at a time, a byte each.
        let low = s.nibbles(block.word(96 + group / 4 % 2 * 4), group / 8);
        let high = s.bits(block.word(104), group / 4 * 2, 4, 0x3030_3030);
        minus_32(s, s.field(s.or(low, high), group % 4 * 8, 8))
    }
}

/// The 6-bit scale (`which` 0) or minimum (1) of a group of Q4_K or Q5_K.
#[inline(always)]
fn six_bits<S: Vectors>(s: S, block: Block<S>, group: usize, which: usize) -> S::Int {
    let first_four = block.word(4 + 4 * which);
    let bytes = match group {
        0..4 => first_four,
        _ => s.or(s.nibbles(block.word(12), which), s.bits(first_four, 6, 4, 0x3030_3030)),
    };
    s.field(bytes, group % 4 * 8, 6)
}

pub struct Q4_K;

impl Quantized for Q4_K {
    const LAYOUT: BlockLayout = BlockLayout::new(256, 4, 35, 0);
    type Arithmetic = Shifted<15, 32>;

    #[inline(always)]
    fn integers<S: Vectors>(s: S, block: Block<S>, step: usize, _: &Codebook) -> [S::Int; 8] {
        quads!(s, quad => s.nibbles(block.word(16 + step / 2 * 32 + 4 * quad), step % 2))
    }
}

impl IntegerScales for Q4_K {
    #[inline(always)]
    fn scale_factor<S: Vectors>(_s: S, block: Block<S>) -> S::Float {
        block.f16(0)
    }

    #[inline(always)]
    fn minimum_factor<S: Vectors>(_s: S, block: Block<S>) -> S::Float {
        block.f16(2)
    }

    #[inline(always)]
    fn scale<S: Vectors>(s: S, block: Block<S>, group: usize) -> S::Int {
        six_bits(s, block, group, 0)
    }

    #[inline(always)]
    fn minimum<S: Vectors>(s: S, block: Block<S>, group: usize) -> S::Int {
        six_bits(s, block, group, 1)
    }
}

pub struct Q5_K;

impl Quantized for Q5_K {
    const LAYOUT: BlockLayout = BlockLayout::new(256, 4, 43, 0);
    type Arithmetic = Shifted<31, 32>;

    #[inline(always)]
    fn integers<S: Vectors>(s: S, block: Block<S>, step: usize, _: &Codebook) -> [S::Int; 8] {
        quads!(s, quad => {
            let low = s.nibbles(block.word(48 + step / 2 * 32 + 4 * quad), step % 2);
            s.or(low, s.bits(block.word(16 + 4 * quad), step, 4, 0x1010_1010))
        })
    }
}

impl IntegerScales for Q5_K {
    #[inline(always)]
    fn scale_factor<S: Vectors>(_s: S, block: Block<S>) -> S::Float {
        block.f16(0)
    }

    #[inline(always)]
    fn minimum_factor<S: Vectors>(_s: S, block: Block<S>) -> S::Float {
        block.f16(2)
    }

    #[inline(always)]
    fn scale<S: Vectors>(s: S, block: Block<S>, group: usize) -> S::Int {
        six_bits(s, block, group, 0)
    }

    #[inline(always)]
    fn minimum<S: Vectors>(s: S, block: Block<S>, group: usize) -> S::Int {
        six_bits(s, block, group, 1)
    }
}

pub struct Q6_K;

impl Quantized for Q6_K {
    const LAYOUT: BlockLayout = BlockLayout::new(256, 0, 52, 2);
    type Arithmetic = Scaled<63, 16>;
    const BIAS: i32 = 32;

    #[inline(always)]
    fn integers<S: Vectors>(s: S, block: Block<S>, step: usize, _: &Codebook) -> [S::Int; 8] {
        let half = step / 4;
        let quarter = step % 4;
        quads!(s, quad => {
            let low = s.nibbles(block.word(64 * half + quarter % 2 * 32 + 4 * quad), quarter / 2);
            s.or(low, s.bits(block.word(128 + 32 * half + 4 * quad), 2 * quarter, 4, 0x3030_3030))
        })
    }
}

impl IntegerScales for Q6_K {
    #[inline(always)]
    fn scale_factor<S: Vectors>(_s: S, block: Block<S>) -> S::Float {
        block.f16(208)
    }

    #[inline(always)]
    fn scale<S: Vectors>(s: S, block: Block<S>, group: usize) -> S::Int {
        let on_top = s.shift_left(block.word(192 + group / 4 * 4), 24 - group % 4 * 8);
        s.shift_right_signed(on_top, 24)
    }
}
