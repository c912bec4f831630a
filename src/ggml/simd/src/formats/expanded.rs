//! IQ2 and IQ3 with their codebook looked up, as `ggml_quant::Expansion` lays them out. They give the same integers and
//! scales as the formats that they come from.
#![allow(non_camel_case_types)]

use super::i_quants::{IQ2_XS, IQ3_S, IQ3_S_LEVELS, IQ3_XXS, IQ3_XXS_LEVELS, TWO_BIT_LEVELS, odd};
use super::{Codebook, IntegerScales, Quantized, quads, split_nibbles};
use crate::panel::{Block, BlockLayout};
use crate::vectors::Vectors;

/// For all three IQ2 types.
pub struct IQ2_EXPANDED;

impl Quantized for IQ2_EXPANDED {
    const LAYOUT: BlockLayout = BlockLayout::new(256, 2, 26, 0);
    type Arithmetic = <IQ2_XS as Quantized>::Arithmetic;
    const BIAS: i32 = IQ2_XS::BIAS;

    #[inline(always)]
    fn integers<S: Vectors>(s: S, block: Block<S>, step: usize, _: &Codebook) -> [S::Int; 8] {
        // A nibble's top bit belongs to another code, so both halves of the table are the same.
        const LEVELS: [u8; 16] = {
            let [a, b, c, _, _, _, _, _, d, e, f, ..] = TWO_BIT_LEVELS;
            [a, b, c, c, d, e, f, f, a, b, c, c, d, e, f, f]
        };
        let mut words = [s.splat(0); 4];
        for bit in 0..3 {
            words[bit] = block.word(2 + 12 * step + 4 * bit);
            words[3] = s.or(words[3], s.bits(words[bit], 3, bit, 0x1111_1111 << bit));
        }
        quads!(s, quad => s.look_up(LEVELS, s.nibbles(words[quad % 4], quad / 4)))
    }
}

impl IntegerScales for IQ2_EXPANDED {
    #[inline(always)]
    fn scale_factor<S: Vectors>(s: S, block: Block<S>) -> S::Float {
        IQ2_XS::scale_factor(s, block)
    }

    #[inline(always)]
    fn scale<S: Vectors>(s: S, block: Block<S>, group: usize) -> S::Int {
        odd(s, block.bits(98, 4 * group, 4))
    }
}

macro_rules! expanded_iq3 {
    ($name:ident, $original:ident, $levels:ident) => {
        pub struct $name;

        impl Quantized for $name {
            const LAYOUT: BlockLayout = BlockLayout::new(256, 2, 33, 0);
            type Arithmetic = <$original as Quantized>::Arithmetic;
            const BIAS: i32 = $original::BIAS;

            #[inline(always)]
            fn integers<S: Vectors>(s: S, block: Block<S>, step: usize, _: &Codebook) -> [S::Int; 8] {
                quads!(s, quad => s.look_up($levels, split_nibbles(s, block, 2 + 16 * step, quad)))
            }
        }

        impl IntegerScales for $name {
            #[inline(always)]
            fn scale_factor<S: Vectors>(s: S, block: Block<S>) -> S::Float {
                $original::scale_factor(s, block)
            }

            #[inline(always)]
            fn scale<S: Vectors>(s: S, block: Block<S>, group: usize) -> S::Int {
                odd(s, block.bits(130, 4 * group, 4))
            }
        }
    };
}

expanded_iq3!(IQ3_XXS_EXPANDED, IQ3_XXS, IQ3_XXS_LEVELS);
expanded_iq3!(IQ3_S_EXPANDED, IQ3_S, IQ3_S_LEVELS);
