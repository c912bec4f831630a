//! About two bits a value: each eight magnitudes are a point of a grid, and their signs are stored apart.

use std::array;
use std::sync::LazyLock;

use ggml_abi::ggml_type;

use crate::bits::{Fields, spread};
use crate::block::{Block, Encode, layout};
use crate::codebooks::{IQ2_S_GRID, IQ2_XS_GRID, IQ2_XXS_GRID, even_signs};
use crate::expansion::GridBlock;
use crate::floats::Half;
use crate::search::{Lattice, LatticeFit, Signs};

/// What an odd multiple of the block's scale is worth.
const UNIT: f32 = 0.125;

layout! {
    /// 32 values share four points of eight bits, and a word of signs and scale.
    IQ2_XXS { scale: Half, groups: [PointsAndSigns; 8] }
}
layout! {
    /// One group of [`IQ2_XXS`].
    PointsAndSigns { points: [u8; 4], word: SignsAndScale }
}
layout! {
    /// A little-endian word with seven signs for each of four vectors, below a group's scale of four bits.
    SignsAndScale { bytes: [u8; 4] }
}
layout! {
    /// Each vector is a word of 16 bits: a point in the low nine, and seven signs.
    IQ2_XS { scale: Half, vectors: [[u8; 2]; 32], multiples: [u8; 8] }
}
layout! {
    /// Points of ten bits, and a sign for every value.
    IQ2_S { scale: Half, points_low: [u8; 32], signs: [u8; 32], points_high: [u8; 8], multiples: [u8; 8] }
}

impl SignsAndScale {
    pub(super) fn new(signs: &[u8], multiple: u8) -> Self {
        let word = signs[..4].iter().rfold(u32::from(multiple), |word, &signs| word << 7 | u32::from(signs & 0x7f));
        Self { bytes: word.to_le_bytes() }
    }

    #[inline(always)]
    pub fn signs(self, vector: usize) -> u8 {
        even_signs((u32::from_le_bytes(self.bytes) >> (7 * vector)) as u8)
    }

    #[inline(always)]
    pub fn multiple(self) -> u8 {
        self.bytes[3] >> 4
    }
}

/// `scale` times the odd number that `code` counts up to.
#[inline(always)]
pub(super) fn odd_multiple(scale: f32, code: u8) -> f32 {
    scale * f32::from(2 * code + 1)
}

/// Writes 32 vectors, given the magnitudes and sign bits of each.
#[inline(always)]
pub(super) fn signed_vectors(codes: &mut [i8], vector: impl Fn(usize) -> ([i8; 8], u8)) {
    for (i, codes) in codes[..256].as_chunks_mut::<8>().0.iter_mut().enumerate() {
        let (magnitudes, signs) = vector(i);
        let negative = u64::from_ne_bytes(spread(signs));
        // Two's complement of eight bytes at once. No magnitude is zero, so nothing carries into the next.
        *codes = bytemuck::cast((bytemuck::cast::<_, u64>(magnitudes) ^ (negative * 0xff)) + negative);
    }
}

impl Block for IQ2_XXS {
    const TYPE: ggml_type = ggml_type::IQ2_XXS;
    const GROUP_LEN: usize = 32;
    const RANGE: (i8, i8) = (-43, 43);

    #[inline(always)]
    fn codes(&self, codes: &mut [i8]) {
        signed_vectors(codes, |i| {
            let group = &self.groups[i / 4];
            (IQ2_XXS_GRID.points[usize::from(group.points[i % 4])], group.word.signs(i % 4))
        });
    }

    #[inline(always)]
    fn scale(&self, group: usize) -> f32 {
        odd_multiple(self.scale.get() * UNIT, self.multiple(group))
    }
}

impl Encode for IQ2_XXS {
    fn encode(values: &[f32], importance: Option<&[f32]>) -> Self {
        static LATTICE: LazyLock<Lattice<8>> = LazyLock::new(|| Lattice::new(&IQ2_XXS_GRID, Signs::Even, UNIT));
        Self::from_fit(&LATTICE.fit(values, importance))
    }
}

impl GridBlock<8> for IQ2_XXS {
    const CODE_BITS: usize = 3;
    const RANK_SHIFT: u32 = 4;

    fn block_scale(&self) -> Half {
        self.scale
    }

    #[inline(always)]
    fn multiple(&self, group: usize) -> u8 {
        self.groups[group].word.multiple()
    }

    fn from_fit(fit: &LatticeFit<8>) -> Self {
        let groups = array::from_fn(|group| PointsAndSigns {
            points: array::from_fn(|i| fit.points_low[4 * group + i]),
            word: SignsAndScale::new(&fit.signs[4 * group..], fit.multiples[group]),
        });
        Self { scale: fit.scale, groups }
    }
}

impl Block for IQ2_XS {
    const TYPE: ggml_type = ggml_type::IQ2_XS;
    const GROUP_LEN: usize = 16;
    const RANGE: (i8, i8) = IQ2_XXS::RANGE;

    #[inline(always)]
    fn codes(&self, codes: &mut [i8]) {
        signed_vectors(codes, |i| {
            let word = u16::from_le_bytes(self.vectors[i]);
            (IQ2_XS_GRID.points[usize::from(word % 512)], even_signs((word / 512) as u8))
        });
    }

    #[inline(always)]
    fn scale(&self, group: usize) -> f32 {
        odd_multiple(self.scale.get() * UNIT, self.multiple(group))
    }
}

impl Encode for IQ2_XS {
    fn encode(values: &[f32], importance: Option<&[f32]>) -> Self {
        static LATTICE: LazyLock<Lattice<8>> = LazyLock::new(|| Lattice::new(&IQ2_XS_GRID, Signs::Even, UNIT));
        Self::from_fit(&LATTICE.fit(values, importance))
    }
}

impl GridBlock<16> for IQ2_XS {
    const CODE_BITS: usize = 3;
    const RANK_SHIFT: u32 = 4;

    fn block_scale(&self) -> Half {
        self.scale
    }

    #[inline(always)]
    fn multiple(&self, group: usize) -> u8 {
        Fields::<4, 1>::get(&self.multiples, group)
    }

    fn from_fit(fit: &LatticeFit<16>) -> Self {
        let vectors = array::from_fn(|i| [fit.points_low[i], fit.points_high[i] | fit.signs[i] << 1]);
        Self { scale: fit.scale, vectors, multiples: Fields::<4, 1>::pack(&fit.multiples, 0) }
    }
}

impl Block for IQ2_S {
    const TYPE: ggml_type = ggml_type::IQ2_S;
    const GROUP_LEN: usize = 16;
    const RANGE: (i8, i8) = IQ2_XXS::RANGE;

    #[inline(always)]
    fn codes(&self, codes: &mut [i8]) {
        signed_vectors(codes, |i| {
            let point = u16::from_le_bytes([self.points_low[i], Fields::<2, 1>::get(&self.points_high, i)]);
            (IQ2_S_GRID.points[usize::from(point)], self.signs[i])
        });
    }

    #[inline(always)]
    fn scale(&self, group: usize) -> f32 {
        odd_multiple(self.scale.get() * UNIT, self.multiple(group))
    }
}

impl Encode for IQ2_S {
    fn encode(values: &[f32], importance: Option<&[f32]>) -> Self {
        static LATTICE: LazyLock<Lattice<8>> = LazyLock::new(|| Lattice::new(&IQ2_S_GRID, Signs::Free, UNIT));
        Self::from_fit(&LATTICE.fit(values, importance))
    }
}

impl GridBlock<16> for IQ2_S {
    const CODE_BITS: usize = 3;
    const RANK_SHIFT: u32 = 4;

    fn block_scale(&self) -> Half {
        self.scale
    }

    #[inline(always)]
    fn multiple(&self, group: usize) -> u8 {
        Fields::<4, 1>::get(&self.multiples, group)
    }

    fn from_fit(fit: &LatticeFit<16>) -> Self {
        Self {
            scale: fit.scale,
            points_low: array::from_fn(|i| fit.points_low[i]),
            signs: fit.signs,
            points_high: Fields::<2, 1>::pack(&fit.points_high, 0),
            multiples: Fields::<4, 1>::pack(&fit.multiples, 0),
        }
    }
}
