//! About three bits a value: each four magnitudes are a point of a grid, and their signs are stored apart.

use std::array;
use std::sync::LazyLock;

use ggml_abi::ggml_type;

use super::iq2::{SignsAndScale, odd_multiple, signed_vectors};
use crate::bits::Fields;
use crate::block::{Block, Encode, layout};
use crate::codebooks::{IQ3_S_GRID, IQ3_XXS_GRID};
use crate::expansion::GridBlock;
use crate::floats::Half;
use crate::search::{Lattice, LatticeFit, Signs};

layout! {
    /// Points of eight bits, and seven signs for each eight values.
    IQ3_XXS { scale: Half, points: [u8; 64], words: [SignsAndScale; 8] }
}
layout! {
    /// Points of nine bits, and a sign for every value.
    IQ3_S { scale: Half, points_low: [u8; 64], points_high: [u8; 8], signs: [u8; 32], multiples: [u8; 4] }
}

impl IQ3_XXS {
    /// What an odd multiple of the block's scale is worth.
    const UNIT: f32 = 0.25;
}

impl Block for IQ3_XXS {
    const TYPE: ggml_type = ggml_type::IQ3_XXS;
    const GROUP_LEN: usize = 32;
    const RANGE: (i8, i8) = (-62, 62);

    #[inline(always)]
    fn codes(&self, codes: &mut [i8]) {
        let point = |i: usize| IQ3_XXS_GRID.points[usize::from(self.points[i])];
        signed_vectors(codes, |i| (bytemuck::cast([point(2 * i), point(2 * i + 1)]), self.words[i / 4].signs(i % 4)));
    }

    #[inline(always)]
    fn scale(&self, group: usize) -> f32 {
        odd_multiple(self.scale.get() * Self::UNIT, self.multiple(group))
    }
}

impl Encode for IQ3_XXS {
    fn encode(values: &[f32], importance: Option<&[f32]>) -> Self {
        static LATTICE: LazyLock<Lattice<4>> =
            LazyLock::new(|| Lattice::new(&IQ3_XXS_GRID, Signs::Even, IQ3_XXS::UNIT));
        Self::from_fit(&LATTICE.fit(values, importance))
    }
}

impl GridBlock<8> for IQ3_XXS {
    const CODE_BITS: usize = 4;
    const RANK_SHIFT: u32 = 3;

    fn block_scale(&self) -> Half {
        self.scale
    }

    #[inline(always)]
    fn multiple(&self, group: usize) -> u8 {
        self.words[group].multiple()
    }

    fn from_fit(fit: &LatticeFit<8>) -> Self {
        let words = array::from_fn(|group| SignsAndScale::new(&fit.signs[4 * group..], fit.multiples[group]));
        Self { scale: fit.scale, points: fit.points_low, words }
    }
}

impl Block for IQ3_S {
    const TYPE: ggml_type = ggml_type::IQ3_S;
    const GROUP_LEN: usize = 32;
    const RANGE: (i8, i8) = (-15, 15);

    #[inline(always)]
    fn codes(&self, codes: &mut [i8]) {
        let point = |i: usize| {
            let index = u16::from_le_bytes([self.points_low[i], Fields::<1, 1>::get(&self.points_high, i)]);
            IQ3_S_GRID.points[usize::from(index)]
        };
        signed_vectors(codes, |i| (bytemuck::cast([point(2 * i), point(2 * i + 1)]), self.signs[i]));
    }

    #[inline(always)]
    fn scale(&self, group: usize) -> f32 {
        odd_multiple(self.scale.get(), self.multiple(group))
    }
}

impl Encode for IQ3_S {
    fn encode(values: &[f32], importance: Option<&[f32]>) -> Self {
        static LATTICE: LazyLock<Lattice<4>> = LazyLock::new(|| Lattice::new(&IQ3_S_GRID, Signs::Free, 1.0));
        Self::from_fit(&LATTICE.fit(values, importance))
    }
}

impl GridBlock<8> for IQ3_S {
    const CODE_BITS: usize = 4;
    const RANK_SHIFT: u32 = 1;

    fn block_scale(&self) -> Half {
        self.scale
    }

    #[inline(always)]
    fn multiple(&self, group: usize) -> u8 {
        Fields::<4, 1>::get(&self.multiples, group)
    }

    fn from_fit(fit: &LatticeFit<8>) -> Self {
        Self {
            scale: fit.scale,
            points_low: fit.points_low,
            points_high: Fields::<1, 1>::pack(&fit.points_high, 0),
            signs: fit.signs,
            multiples: Fields::<4, 1>::pack(&fit.multiples, 0),
        }
    }
}
