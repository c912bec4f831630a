//! Under two bits a value: each eight are a ternary point of a grid, shifted up or down by an eighth.

use std::array;
use std::sync::LazyLock;

use ggml_abi::ggml_type;

use super::iq2::odd_multiple;
use crate::bits::Fields;
use crate::block::{Block, Encode, layout};
use crate::codebooks::IQ1_GRID;
use crate::floats::Half;
use crate::search::{Lattice, Signs};

/// The integers count eighths.
const UNIT: f32 = 0.125;

layout! {
    /// One shift and one scale for 32 values.
    IQ1_S {
        scale: Half,
        points_low: [u8; 32],
        /// From the bottom: the top three bits of four points, a multiple of three bits, and the shift's sign.
        words: [[u8; 2]; 8],
    }
}
layout! {
    /// A shift for every vector, and a scale for 16 values.
    IQ1_M {
        points_low: [u8; 32],
        /// A nibble for each vector: the top three bits of its point, below the shift's sign.
        points_high: [u8; 16],
        /// From the bottom: four multiples of three bits, and a nibble of the block's scale.
        words: [[u8; 2]; 4],
    }
}

/// Writes 32 vectors, given the index of each one's point and whether it is shifted down.
#[inline(always)]
fn shifted_vectors(codes: &mut [i8], vector: impl Fn(usize) -> (u16, bool)) {
    const ONES: u64 = u64::MAX / 0xff;
    for (i, codes) in codes[..256].as_chunks_mut::<8>().0.iter_mut().enumerate() {
        let (point, down) = vector(i);
        let eighths = (bytemuck::cast::<_, u64>(IQ1_GRID.points[usize::from(point)]) << 3) & (0xf8 * ONES);
        // Eight bytes at once. Their top bits are set aside, so that none borrows from the next.
        let lowered = ((eighths | (0x80 * ONES)) - ONES) ^ (!eighths & (0x80 * ONES));
        *codes = bytemuck::cast(if down { lowered } else { eighths | ONES });
    }
}

/// A word with four fields of three bits, below `top`.
fn word(fields: &[u8], top: u8) -> [u8; 2] {
    fields[..4].iter().rfold(u16::from(top), |word, &field| word << 3 | u16::from(field & 7)).to_le_bytes()
}

#[inline(always)]
fn field(word: [u8; 2], index: usize) -> u8 {
    (u16::from_le_bytes(word) >> (3 * index)) as u8 & 7
}

impl Block for IQ1_S {
    const TYPE: ggml_type = ggml_type::IQ1_S;
    const GROUP_LEN: usize = 32;
    const RANGE: (i8, i8) = (-9, 9);

    #[inline(always)]
    fn codes(&self, codes: &mut [i8]) {
        shifted_vectors(codes, |i| {
            let word = self.words[i / 4];
            (u16::from_le_bytes([self.points_low[i], field(word, i % 4)]), word[1] >= 0x80)
        });
    }

    #[inline(always)]
    fn scale(&self, group: usize) -> f32 {
        odd_multiple(self.scale.get() * UNIT, field(self.words[group], 4))
    }
}

impl Encode for IQ1_S {
    fn encode(values: &[f32], importance: Option<&[f32]>) -> Self {
        static LATTICE: LazyLock<Lattice<8>> = LazyLock::new(|| Lattice::new(&IQ1_GRID, Signs::ShiftPerGroup, 1.0));
        let fit = LATTICE.fit::<8>(values, importance);
        Self {
            scale: fit.scale,
            points_low: array::from_fn(|i| fit.points_low[i]),
            words: array::from_fn(|i| word(&fit.points_high[4 * i..], fit.multiples[i] | fit.signs[4 * i] << 3)),
        }
    }
}

impl Block for IQ1_M {
    const TYPE: ggml_type = ggml_type::IQ1_M;
    const GROUP_LEN: usize = 16;
    const RANGE: (i8, i8) = IQ1_S::RANGE;

    #[inline(always)]
    fn codes(&self, codes: &mut [i8]) {
        shifted_vectors(codes, |i| {
            let nibble = Fields::<4, 1>::get(&self.points_high, i);
            (u16::from_le_bytes([self.points_low[i], nibble & 7]), nibble >= 8)
        });
    }

    #[inline(always)]
    fn scale(&self, group: usize) -> f32 {
        let byte = |i: usize| self.words[i][1] >> 4 | self.words[i + 1][1] & 0xf0;
        odd_multiple(Half([byte(0), byte(2)]).get() * UNIT, field(self.words[group / 4], group % 4))
    }
}

impl Encode for IQ1_M {
    fn encode(values: &[f32], importance: Option<&[f32]>) -> Self {
        static LATTICE: LazyLock<Lattice<8>> = LazyLock::new(|| Lattice::new(&IQ1_GRID, Signs::ShiftPerVector, 1.0));
        let fit = LATTICE.fit::<16>(values, importance);
        let nibbles: [u8; 32] = array::from_fn(|i| fit.points_high[i] | fit.signs[i] << 3);
        Self {
            points_low: array::from_fn(|i| fit.points_low[i]),
            points_high: Fields::<4, 1>::pack(&nibbles, 0),
            words: array::from_fn(|i| word(&fit.multiples[4 * i..], Fields::<4, 1>::get(&fit.scale.0, i))),
        }
    }
}
