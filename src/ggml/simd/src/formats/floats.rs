//! Formats that store each weight by itself. A block is one step of 32 weights.
#![allow(non_camel_case_types)]

use crate::mul_mat::STEP;
use crate::panel::BlockLayout;
use crate::vectors::Vectors;

pub trait Floats: 'static {
    const PER_WORD: usize;
    const LAYOUT: BlockLayout = BlockLayout::new(STEP, 0, STEP / Self::PER_WORD, 0);

    /// The weight at `index` of each lane's word.
    fn weight<S: Vectors>(s: S, word: S::Int, index: usize) -> S::Float;

    /// Turns a cache line of as many rows as a vector has lanes into the 16 vectors that [`Self::column`] reads.
    #[inline(always)]
    fn stage<S: Vectors>(s: S, rows: &[u8], stride: usize, staged: &mut [u8]) {
        s.transpose_line(rows, stride, staged, S::BYTES);
    }

    #[inline(always)]
    fn column<S: Vectors>(s: S, staged: &[u8], column: usize) -> S::Float {
        Self::weight(s, s.load(&staged[column / Self::PER_WORD * S::BYTES..]), column % Self::PER_WORD)
    }
}

pub struct F32;

impl Floats for F32 {
    const PER_WORD: usize = 1;

    #[inline(always)]
    fn weight<S: Vectors>(s: S, word: S::Int, _index: usize) -> S::Float {
        s.as_float(word)
    }
}

pub struct F16;

impl Floats for F16 {
    const PER_WORD: usize = 2;

    #[inline(always)]
    fn weight<S: Vectors>(s: S, word: S::Int, index: usize) -> S::Float {
        s.split_f16(word)[index]
    }

    #[inline(always)]
    fn stage<S: Vectors>(s: S, rows: &[u8], stride: usize, staged: &mut [u8]) {
        s.stage_f16(rows, stride, staged);
    }

    #[inline(always)]
    fn column<S: Vectors>(s: S, staged: &[u8], column: usize) -> S::Float {
        s.f16_column(staged, column)
    }
}

pub struct BF16;

impl Floats for BF16 {
    const PER_WORD: usize = 2;

    #[inline(always)]
    fn weight<S: Vectors>(s: S, word: S::Int, index: usize) -> S::Float {
        s.as_float(s.bits(word, 16 * index, 16, 0xFFFF_0000))
    }
}

pub struct F8_E4M3;

impl Floats for F8_E4M3 {
    const PER_WORD: usize = 4;

    #[inline(always)]
    fn weight<S: Vectors>(s: S, word: S::Int, index: usize) -> S::Float {
        // An `f16` with the same bits is 256 times smaller, subnormals included. Two bytes are converted at a time.
        let magnitudes = s.bits(word, 8 * (index % 2), 7, 0x3F80_3F80);
        // The code of NaN carries into the exponent's top bit, which makes it the `f16` code of NaN.
        let nans = s.and(s.add(magnitudes, s.splat(0x0080_0080)), s.splat(0x4000_4000));
        let signs = s.bits(word, 8 * (index % 2), 8, 0x8000_8000);
        s.mul_float(s.split_f16(s.or(s.or(magnitudes, nans), signs))[index / 2], s.splat_float(256.0))
    }
}

/// The value of an E4M3 code without its sign, as if no code were NaN.
#[inline(always)]
pub(super) fn e4m3_magnitude<S: Vectors>(s: S, code: S::Int) -> S::Float {
    s.mul_float(s.split_f16(s.shift_left(code, 7))[0], s.splat_float(256.0))
}
