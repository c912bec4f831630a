//! How each weight format is read from a panel, for all of a vector's rows at once.
//!
//! A quantized format says where its integers and scales lie, and nothing else: the kernels in
//! [`crate::mul_mat`] are built from that. Formats keep four neighbouring weights in the four bytes of a word, or
//! nearly so, which is the operand that every CPU's dot-product instruction wants.

pub mod expanded;
pub mod floats;
pub mod i_quants;
pub mod k_quants;
pub mod legacy;
pub mod low_bit;
pub mod mapped_nibbles;

use crate::panel::{Block, BlockLayout};
use crate::vectors::Vectors;

pub use i_quants::Codebook;

macro_rules! formats {
    ($($name:ident)+) => {
        /// The formats that can be the weights of a `mul_mat`.
        #[allow(non_camel_case_types)]
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub enum WeightFormat {
            $($name),+
        }

        impl WeightFormat {
            pub const ALL: &[Self] = &[$(Self::$name),+];
        }
    };
}

formats!(F32 F16 BF16 F8_E4M3 Q4_0 Q4_1 Q5_0 Q5_1 Q8_0 Q2_K Q3_K Q4_K Q5_K Q6_K IQ4_NL IQ4_XS MXFP4 NVFP4
    Q1_0 Q2_0 TQ1_0 TQ2_0 IQ1_S IQ1_M IQ2_XXS IQ2_XS IQ2_S IQ3_XXS IQ3_S
    IQ2_EXPANDED IQ3_XXS_EXPANDED IQ3_S_EXPANDED);

/// What the arithmetic needs to know of a format. Formats that agree on it share one tile kernel.
pub trait Arithmetic: 'static {
    /// No integer is larger; or [`crate::vectors::SIGNED`].
    const BOUND: u8;
    /// Weights that share a scale: 16 or 32.
    const GROUP: usize;
    /// Whether a group has a minimum, which is subtracted from each of its weights.
    const HAS_MINIMUM: bool;
}

pub struct Scaled<const BOUND: u8, const GROUP: usize>;
pub struct Shifted<const BOUND: u8, const GROUP: usize>;

impl<const BOUND: u8, const GROUP: usize> Arithmetic for Scaled<BOUND, GROUP> {
    const BOUND: u8 = BOUND;
    const GROUP: usize = GROUP;
    const HAS_MINIMUM: bool = false;
}

impl<const BOUND: u8, const GROUP: usize> Arithmetic for Shifted<BOUND, GROUP> {
    const BOUND: u8 = BOUND;
    const GROUP: usize = GROUP;
    const HAS_MINIMUM: bool = true;
}

/// A format whose weights are `scale * (integer - BIAS) - minimum`.
pub trait Quantized: 'static {
    const LAYOUT: BlockLayout;
    type Arithmetic: Arithmetic;
    /// Zero for signed integers and for formats with a minimum.
    const BIAS: i32 = 0;

    /// The integers of weights `32 * step..32 * step + 32` of a block, four to a lane.
    fn integers<S: Vectors>(s: S, block: Block<S>, step: usize, codebook: &Codebook) -> [S::Int; 8];
}

/// A format whose groups each have a float scale, and perhaps a float minimum.
pub trait FloatScales: Quantized {
    /// The scale of a block's `group`th group.
    fn scale<S: Vectors>(s: S, block: Block<S>, group: usize) -> S::Float;

    #[inline(always)]
    fn minimum<S: Vectors>(s: S, _block: Block<S>, _group: usize) -> S::Float {
        s.splat_float(0.0)
    }
}

/// A format whose blocks have 256 weights, and whose groups' scales and minimums are small integers times a float that
/// the block shares. A whole block is then summed in integers.
pub trait IntegerScales: Quantized {
    /// Whether reading the integers takes few enough instructions to have a copy of them for each step.
    const IS_UNROLLED: bool = true;

    fn scale_factor<S: Vectors>(s: S, block: Block<S>) -> S::Float;

    /// The scale of a block's `group`th group. Times [`Quantized::BIAS`] or 128, it must fit 16 bits.
    fn scale<S: Vectors>(s: S, block: Block<S>, group: usize) -> S::Int;

    #[inline(always)]
    fn minimum_factor<S: Vectors>(s: S, _block: Block<S>) -> S::Float {
        s.splat_float(0.0)
    }

    #[inline(always)]
    fn minimum<S: Vectors>(s: S, _block: Block<S>, _group: usize) -> S::Int {
        s.splat(0)
    }
}

/// Builds the result of [`Quantized::integers`] from an expression for one quad.
macro_rules! quads {
    ($s:ident, $quad:ident => $value:expr) => {{
        let mut all = [$s.splat(0); 8];
        for $quad in 0..8 {
            all[$quad] = $value;
        }
        all
    }};
}
use quads;

/// A scale that is stored with 32 added.
#[inline(always)]
fn minus_32<S: Vectors>(s: S, six_bits: S::Int) -> S::Int {
    s.add(six_bits, s.splat(32u32.wrapping_neg()))
}

/// Quad `quad` of 16 bytes at `offset` whose low nibbles are the first 16 weights.
#[inline(always)]
fn split_nibbles<S: Vectors>(s: S, block: Block<S>, offset: usize, quad: usize) -> S::Int {
    s.nibbles(block.word(offset + quad % 4 * 4), quad / 4)
}

/// Quad `quad` of step `step`, where each 32 bytes from `offset` hold four steps of two bits.
#[inline(always)]
fn two_bit_planes<S: Vectors>(s: S, block: Block<S>, offset: usize, step: usize, quad: usize) -> S::Int {
    s.bits(block.word(offset + step / 4 * 32 + 4 * quad), step % 4 * 2, 0, 0x0303_0303)
}
