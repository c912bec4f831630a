//! Blocks of 32 weights with one `f16` scale.
#![allow(non_camel_case_types)]

use super::{Codebook, FloatScales, Quantized, Scaled, Shifted, quads, split_nibbles};
use crate::panel::{Block, BlockLayout};
use crate::vectors::{SIGNED, Vectors};

pub struct Q4_0;

impl Quantized for Q4_0 {
    const LAYOUT: BlockLayout = BlockLayout::new(32, 2, 4, 0);
    type Arithmetic = Scaled<15, 32>;
    const BIAS: i32 = 8;

    #[inline(always)]
    fn integers<S: Vectors>(s: S, block: Block<S>, _step: usize, _: &Codebook) -> [S::Int; 8] {
        quads!(s, quad => split_nibbles(s, block, 2, quad))
    }
}

impl FloatScales for Q4_0 {
    #[inline(always)]
    fn scale<S: Vectors>(_s: S, block: Block<S>, _group: usize) -> S::Float {
        block.f16(0)
    }
}

pub struct Q4_1;

impl Quantized for Q4_1 {
    const LAYOUT: BlockLayout = BlockLayout::new(32, 4, 4, 0);
    type Arithmetic = Shifted<15, 32>;

    #[inline(always)]
    fn integers<S: Vectors>(s: S, block: Block<S>, _step: usize, _: &Codebook) -> [S::Int; 8] {
        quads!(s, quad => split_nibbles(s, block, 4, quad))
    }
}

impl FloatScales for Q4_1 {
    #[inline(always)]
    fn scale<S: Vectors>(_s: S, block: Block<S>, _group: usize) -> S::Float {
        block.f16(0)
    }

    #[inline(always)]
    fn minimum<S: Vectors>(s: S, block: Block<S>, _group: usize) -> S::Float {
        s.mul_float(block.f16(2), s.splat_float(-1.0))
    }
}

/// A word of fifth bits at `offset`, and the nibbles after it.
#[inline(always)]
fn five_bits<S: Vectors>(s: S, block: Block<S>, offset: usize) -> [S::Int; 8] {
    let fifth = block.word(offset);
    quads!(s, quad => s.or(split_nibbles(s, block, offset + 4, quad), s.spread_bits(fifth, 4 * quad, 4)))
}

pub struct Q5_0;

impl Quantized for Q5_0 {
    const LAYOUT: BlockLayout = BlockLayout::new(32, 2, 5, 0);
    type Arithmetic = Scaled<31, 32>;
    const BIAS: i32 = 16;

    #[inline(always)]
    fn integers<S: Vectors>(s: S, block: Block<S>, _step: usize, _: &Codebook) -> [S::Int; 8] {
        five_bits(s, block, 2)
    }
}

impl FloatScales for Q5_0 {
    #[inline(always)]
    fn scale<S: Vectors>(_s: S, block: Block<S>, _group: usize) -> S::Float {
        block.f16(0)
    }
}

pub struct Q5_1;

impl Quantized for Q5_1 {
    const LAYOUT: BlockLayout = BlockLayout::new(32, 4, 5, 0);
    type Arithmetic = Shifted<31, 32>;

    #[inline(always)]
    fn integers<S: Vectors>(s: S, block: Block<S>, _step: usize, _: &Codebook) -> [S::Int; 8] {
        five_bits(s, block, 4)
    }
}

impl FloatScales for Q5_1 {
    #[inline(always)]
    fn scale<S: Vectors>(_s: S, block: Block<S>, _group: usize) -> S::Float {
        block.f16(0)
    }

    #[inline(always)]
    fn minimum<S: Vectors>(s: S, block: Block<S>, _group: usize) -> S::Float {
        s.mul_float(block.f16(2), s.splat_float(-1.0))
    }
}

pub struct Q8_0;

impl Quantized for Q8_0 {
    const LAYOUT: BlockLayout = BlockLayout::new(32, 2, 8, 0);
    type Arithmetic = Scaled<SIGNED, 32>;

    #[inline(always)]
    fn integers<S: Vectors>(s: S, block: Block<S>, _step: usize, _: &Codebook) -> [S::Int; 8] {
        quads!(s, quad => block.word(2 + 4 * quad))
    }
}

impl FloatScales for Q8_0 {
    #[inline(always)]
    fn scale<S: Vectors>(_s: S, block: Block<S>, _group: usize) -> S::Float {
        block.f16(0)
    }
}
