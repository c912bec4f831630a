//! The I-quants, which store indices into a codebook of points with 4 or 8 coordinates, and signs apart.
#![allow(non_camel_case_types)]

use super::{IntegerScales, Quantized, Scaled, quads};
use crate::panel::{Block, BlockLayout};
use crate::vectors::Vectors;

/// A format's points, with each coordinate as its rank among the format's distinct coordinates. Coordinates 0 to 3
/// are the low nibbles of an entry's bytes, and 4 to 7 the high ones. A sign then goes in a nibble's top bit, and one
/// table lookup gives the weights.
pub struct Codebook([u32; 2048]);

impl Codebook {
    /// For the formats that have none.
    pub const EMPTY: Self = Self([0; 2048]);

    pub fn new<const N: usize>(points: &[[i8; N]]) -> Self {
        let mut is_used = [false; 256];
        let slot = |coordinate: i8| (i32::from(coordinate) + 128) as usize;
        for &coordinate in points.as_flattened() {
            is_used[slot(coordinate)] = true;
        }
        let mut codebook = Self::EMPTY;
        for (entry, point) in codebook.0.iter_mut().zip(points) {
            for (axis, &coordinate) in point.iter().enumerate() {
                let rank = is_used[..slot(coordinate)].iter().filter(|&&is_used| is_used).count() as u32;
                *entry |= rank << (axis % 4 * 8 + axis / 4 * 4);
            }
        }
        codebook
    }
}

macro_rules! points {
    ($s:ident, $point:ident => $value:expr) => {{
        let mut all = [$s.splat(0); 4];
        for $point in 0..4 {
            all[$point] = $value;
        }
        all
    }};
}

/// The lookup table for ascending magnitudes: `bias + magnitude`, and from index 8 on `bias - magnitude`.
const fn signed_levels(magnitudes: &[u8], bias: i32) -> [u8; 16] {
    let mut table = [0; 16];
    let mut rank = 0;
    while rank < magnitudes.len() {
        table[rank] = bias as u8 + magnitudes[rank];
        table[8 + rank] = bias as u8 - magnitudes[rank];
        rank += 1;
    }
    table
}

pub(super) const TWO_BIT_LEVELS: [u8; 16] = signed_levels(&[8, 25, 43], IQ2_XS::BIAS);
pub(super) const IQ3_XXS_LEVELS: [u8; 16] = signed_levels(&[4, 12, 20, 28, 36, 44, 52, 62], IQ3_XXS::BIAS);
pub(super) const IQ3_S_LEVELS: [u8; 16] = signed_levels(&[1, 3, 5, 7, 9, 11, 13, 15], IQ3_S::BIAS);
/// Eight times -1, 0 and 1, plus or minus the shift of an eighth, plus 9.
const ONE_BIT_LEVELS: [u8; 16] = [2, 10, 18, 0, 0, 0, 0, 0, 0, 8, 16, 0, 0, 0, 0, 0];

/// Thirty-two sign bits from four groups of seven: each eighth bit makes its group's parity even.
#[inline(always)]
fn with_parity<S: Vectors>(s: S, sevens: S::Int) -> S::Int {
    let parity = s.xor(sevens, s.shift_left(sevens, 4));
    let parity = s.xor(parity, s.shift_left(parity, 2));
    s.or(sevens, s.and(s.xor(parity, s.shift_left(parity, 1)), s.splat(0x8080_8080)))
}

/// The same, from 28 packed bits.
#[inline(always)]
fn packed_signs<S: Vectors>(s: S, packed: S::Int) -> S::Int {
    let mut sevens = s.splat(0);
    for group in 0..4 {
        sevens = s.or(sevens, s.bits(packed, 7 * group, 8 * group, 0x7F << (8 * group)));
    }
    with_parity(s, sevens)
}

/// Spreads the bits of byte `which` to the top bits of the nibbles: the low four to the low nibbles.
#[inline(always)]
fn sign_nibbles<S: Vectors>(s: S, signs: S::Int, which: usize) -> S::Int {
    // Each nibble keeps its own bit, and the addition carries that to the top.
    let own = s.and(s.repeat_byte(signs, which), s.splat(0x8844_2211));
    s.and(s.add(own, s.splat(0x0044_6677)), s.splat(0x8888_8888))
}

/// The 32 weights of four entries with 8 coordinates each.
#[inline(always)]
fn with_signs<S: Vectors>(s: S, levels: [u8; 16], mut entries: [S::Int; 4], signs: S::Int) -> [S::Int; 8] {
    for point in 0..4 {
        entries[point] = s.or(entries[point], sign_nibbles(s, signs, point));
    }
    quads!(s, quad => s.look_up(levels, s.nibbles(entries[quad / 2], quad % 2)))
}

/// The 32 weights of four points of 8 coordinates.
#[inline(always)]
fn from_eights<S: Vectors>(s: S, codebook: &Codebook, indices: [S::Int; 4], signs: S::Int) -> [S::Int; 8] {
    with_signs(s, TWO_BIT_LEVELS, points!(s, point => s.gather(&codebook.0, indices[point])), signs)
}

/// The 32 weights of eight points of 4 coordinates.
#[inline(always)]
fn from_fours<S: Vectors>(
    s: S,
    codebook: &Codebook,
    levels: [u8; 16],
    indices: [S::Int; 8],
    signs: S::Int,
) -> [S::Int; 8] {
    let entries = points!(s, pair => {
        s.or(s.gather(&codebook.0, indices[2 * pair]), s.shift_left(s.gather(&codebook.0, indices[2 * pair + 1]), 4))
    });
    with_signs(s, levels, entries, signs)
}

/// The 32 weights of four ternary points, each shifted down where its lane of `is_down` is all ones, and else up.
#[inline(always)]
fn from_ternary<S: Vectors>(s: S, codebook: &Codebook, indices: [S::Int; 4], is_down: [S::Int; 4]) -> [S::Int; 8] {
    let mut points = indices;
    for point in 0..4 {
        points[point] = s.or(s.gather(&codebook.0, indices[point]), s.and(is_down[point], s.splat(0x8888_8888)));
    }
    quads!(s, quad => s.look_up(ONE_BIT_LEVELS, s.nibbles(points[quad / 2], quad % 2)))
}

/// All ones in the lanes where bit `bit` is set.
#[inline(always)]
fn bit_mask<S: Vectors>(s: S, word: S::Int, bit: usize) -> S::Int {
    s.shift_right_signed(s.shift_left(word, 31 - bit), 31)
}

/// `2 * level + 1`.
#[inline(always)]
pub(super) fn odd<S: Vectors>(s: S, level: S::Int) -> S::Int {
    s.or(s.shift_left(level, 1), s.splat(1))
}

#[inline(always)]
fn eighth<S: Vectors>(s: S, factor: S::Float) -> S::Float {
    s.mul_float(factor, s.splat_float(0.125))
}

pub struct IQ2_XXS;

impl Quantized for IQ2_XXS {
    const LAYOUT: BlockLayout = BlockLayout::new(256, 2, 16, 0);
    type Arithmetic = Scaled<127, 32>;
    const BIAS: i32 = 43;

    #[inline(always)]
    fn integers<S: Vectors>(s: S, block: Block<S>, step: usize, codebook: &Codebook) -> [S::Int; 8] {
        let indices = points!(s, point => block.bits(2 + 8 * step, 8 * point, 8));
        from_eights(s, codebook, indices, packed_signs(s, block.word(6 + 8 * step)))
    }
}

impl IntegerScales for IQ2_XXS {
    const IS_UNROLLED: bool = false;

    #[inline(always)]
    fn scale_factor<S: Vectors>(s: S, block: Block<S>) -> S::Float {
        eighth(s, block.f16(0))
    }

    #[inline(always)]
    fn scale<S: Vectors>(s: S, block: Block<S>, group: usize) -> S::Int {
        odd(s, block.bits(6 + 8 * group, 28, 4))
    }
}

pub struct IQ2_XS;

impl Quantized for IQ2_XS {
    const LAYOUT: BlockLayout = BlockLayout::new(256, 2, 18, 0);
    type Arithmetic = Scaled<127, 16>;
    const BIAS: i32 = 43;

    #[inline(always)]
    fn integers<S: Vectors>(s: S, block: Block<S>, step: usize, codebook: &Codebook) -> [S::Int; 8] {
        let mut sevens = s.splat(0);
        for point in 0..4 {
            sevens = s.or(sevens, s.shift_left(block.bits(2 + 8 * step, 16 * point + 9, 7), 8 * point));
        }
        let indices = points!(s, point => block.bits(2 + 8 * step, 16 * point, 9));
        from_eights(s, codebook, indices, with_parity(s, sevens))
    }
}

impl IntegerScales for IQ2_XS {
    const IS_UNROLLED: bool = false;

    #[inline(always)]
    fn scale_factor<S: Vectors>(s: S, block: Block<S>) -> S::Float {
        eighth(s, block.f16(0))
    }

    #[inline(always)]
    fn scale<S: Vectors>(s: S, block: Block<S>, group: usize) -> S::Int {
        odd(s, block.bits(66, 4 * group, 4))
    }
}

pub struct IQ2_S;

impl Quantized for IQ2_S {
    const LAYOUT: BlockLayout = BlockLayout::new(256, 2, 20, 0);
    type Arithmetic = Scaled<127, 16>;
    const BIAS: i32 = 43;

    #[inline(always)]
    fn integers<S: Vectors>(s: S, block: Block<S>, step: usize, codebook: &Codebook) -> [S::Int; 8] {
        let high_bits = block.bits(66, 8 * step, 8);
        let indices =
            points!(s, point => s.or(block.bits(2 + 4 * step, 8 * point, 8), s.bits(high_bits, 2 * point, 8, 0x300)));
        from_eights(s, codebook, indices, block.word(34 + 4 * step))
    }
}

impl IntegerScales for IQ2_S {
    const IS_UNROLLED: bool = false;

    #[inline(always)]
    fn scale_factor<S: Vectors>(s: S, block: Block<S>) -> S::Float {
        eighth(s, block.f16(0))
    }

    #[inline(always)]
    fn scale<S: Vectors>(s: S, block: Block<S>, group: usize) -> S::Int {
        odd(s, block.bits(74, 4 * group, 4))
    }
}

pub struct IQ3_XXS;

impl Quantized for IQ3_XXS {
    const LAYOUT: BlockLayout = BlockLayout::new(256, 2, 24, 0);
    type Arithmetic = Scaled<127, 32>;
    const BIAS: i32 = 62;

    #[inline(always)]
    fn integers<S: Vectors>(s: S, block: Block<S>, step: usize, codebook: &Codebook) -> [S::Int; 8] {
        let signs = packed_signs(s, block.word(66 + 4 * step));
        from_fours(s, codebook, IQ3_XXS_LEVELS, quads!(s, quad => block.bits(2 + 8 * step, 8 * quad, 8)), signs)
    }
}

impl IntegerScales for IQ3_XXS {
    const IS_UNROLLED: bool = false;

    #[inline(always)]
    fn scale_factor<S: Vectors>(s: S, block: Block<S>) -> S::Float {
        s.mul_float(block.f16(0), s.splat_float(0.25))
    }

    #[inline(always)]
    fn scale<S: Vectors>(s: S, block: Block<S>, group: usize) -> S::Int {
        odd(s, block.bits(66 + 4 * group, 28, 4))
    }
}

pub struct IQ3_S;

impl Quantized for IQ3_S {
    const LAYOUT: BlockLayout = BlockLayout::new(256, 2, 27, 0);
    type Arithmetic = Scaled<31, 32>;
    const BIAS: i32 = 15;

    #[inline(always)]
    fn integers<S: Vectors>(s: S, block: Block<S>, step: usize, codebook: &Codebook) -> [S::Int; 8] {
        let ninth_bits = block.bits(66, 8 * step, 8);
        let indices =
            quads!(s, quad => s.or(block.bits(2 + 8 * step, 8 * quad, 8), s.bits(ninth_bits, quad, 8, 0x100)));
        from_fours(s, codebook, IQ3_S_LEVELS, indices, block.word(74 + 4 * step))
    }
}

impl IntegerScales for IQ3_S {
    const IS_UNROLLED: bool = false;

    #[inline(always)]
    fn scale_factor<S: Vectors>(_s: S, block: Block<S>) -> S::Float {
        block.f16(0)
    }

    #[inline(always)]
    fn scale<S: Vectors>(s: S, block: Block<S>, group: usize) -> S::Int {
        odd(s, block.bits(106, 4 * group, 4))
    }
}

pub struct IQ1_S;

impl Quantized for IQ1_S {
    const LAYOUT: BlockLayout = BlockLayout::new(256, 2, 12, 0);
    type Arithmetic = Scaled<31, 32>;
    const BIAS: i32 = 9;

    #[inline(always)]
    fn integers<S: Vectors>(s: S, block: Block<S>, step: usize, codebook: &Codebook) -> [S::Int; 8] {
        let extra = block.bits(34, 16 * step, 16);
        let indices =
            points!(s, point => s.or(block.bits(2 + 4 * step, 8 * point, 8), s.bits(extra, 3 * point, 8, 0x700)));
        from_ternary(s, codebook, indices, [bit_mask(s, extra, 15); 4])
    }
}

impl IntegerScales for IQ1_S {
    const IS_UNROLLED: bool = false;

    #[inline(always)]
    fn scale_factor<S: Vectors>(s: S, block: Block<S>) -> S::Float {
        eighth(s, block.f16(0))
    }

    #[inline(always)]
    fn scale<S: Vectors>(s: S, block: Block<S>, group: usize) -> S::Int {
        odd(s, block.bits(34, 16 * group + 12, 3))
    }
}

pub struct IQ1_M;

impl Quantized for IQ1_M {
    const LAYOUT: BlockLayout = BlockLayout::new(256, 0, 14, 0);
    type Arithmetic = Scaled<31, 16>;
    const BIAS: i32 = 9;

    #[inline(always)]
    fn integers<S: Vectors>(s: S, block: Block<S>, step: usize, codebook: &Codebook) -> [S::Int; 8] {
        let extra = block.bits(32, 16 * step, 16);
        let indices = points!(s, point => s.or(block.bits(4 * step, 8 * point, 8), s.bits(extra, 4 * point, 8, 0x700)));
        from_ternary(s, codebook, indices, points!(s, point => bit_mask(s, extra, 4 * point + 3)))
    }
}

impl IntegerScales for IQ1_M {
    const IS_UNROLLED: bool = false;

    #[inline(always)]
    fn scale_factor<S: Vectors>(s: S, block: Block<S>) -> S::Float {
        // It is the top nibbles of the four 16-bit words of scales.
        let mut factor = s.splat(0);
        for nibble in 0..4 {
            factor = s.or(factor, s.shift_left(block.bits(48, 16 * nibble + 12, 4), 4 * nibble));
        }
        eighth(s, s.split_f16(factor)[0])
    }

    #[inline(always)]
    fn scale<S: Vectors>(s: S, block: Block<S>, group: usize) -> S::Int {
        odd(s, block.bits(48, group / 4 * 16 + group % 4 * 3, 3))
    }
}
