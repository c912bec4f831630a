//! IQ2 and IQ3 blocks with their grid looked up, for kernels that have no fast gather. Nothing is lost, so the blocks
//! can be had back.
//!
//! An expanded block is its `f16` scale, a code for each value, and four bits for each group's multiple. A code is the
//! rank of the value's magnitude among the grid's levels, below a sign bit. Each 32 codes are 16 bytes, of which the low
//! nibbles are the first 16. IQ2 has groups of 16 and codes of three bits, so it keeps only the first three words of
//! those four: bit `n` of each code in the last word is the top bit of the same nibble in word `n`.

use std::array;

use ggml_abi::ggml_type;

use crate::bits::Fields;
use crate::block::{Block, MAX_LEN};
use crate::codebooks::{Grid, IQ2_S_GRID, IQ2_XS_GRID, IQ2_XXS_GRID, IQ3_S_GRID, IQ3_XXS_GRID};
use crate::floats::Half;
use crate::formats::{IQ2_S, IQ2_XS, IQ2_XXS, IQ3_S, IQ3_XXS};
use crate::search::LatticeFit;

const TOP_BITS: u32 = 0x8888_8888;

/// A block of 256 values in `GROUPS` groups, whose magnitudes are points of a grid.
pub(crate) trait GridBlock<const GROUPS: usize>: Block {
    /// The bits of an expanded code, with the sign.
    const CODE_BITS: usize;
    /// A magnitude without this many low bits is its rank.
    const RANK_SHIFT: u32;

    fn block_scale(&self) -> Half;
    fn multiple(&self, group: usize) -> u8;
    fn from_fit(fit: &LatticeFit<GROUPS>) -> Self;
}

/// Converts whole blocks of one type to their expanded form and back.
pub struct Expansion {
    pub expand: fn(blocks: &[u8], expanded: &mut [u8]),
    pub contract: fn(expanded: &[u8], blocks: &mut [u8]),
    pub block_bytes: usize,
}

impl Expansion {
    /// No expanded block is longer.
    pub const MAX_BLOCK_BYTES: usize = block_bytes(4);

    /// `None` for the types that have no expanded form.
    pub fn of(ty: ggml_type) -> Option<&'static Self> {
        macro_rules! expansion {
            ($block:ident, $grid:ident) => {
                Some(&Self {
                    expand: expand::<$block, _>,
                    contract: |expanded, blocks| contract::<$block, _, _, _>(&$grid, expanded, blocks),
                    block_bytes: const { block_bytes($block::CODE_BITS) },
                })
            };
        }
        match ty {
            ggml_type::IQ2_XXS => expansion!(IQ2_XXS, IQ2_XXS_GRID),
            ggml_type::IQ2_XS => expansion!(IQ2_XS, IQ2_XS_GRID),
            ggml_type::IQ2_S => expansion!(IQ2_S, IQ2_S_GRID),
            ggml_type::IQ3_XXS => expansion!(IQ3_XXS, IQ3_XXS_GRID),
            ggml_type::IQ3_S => expansion!(IQ3_S, IQ3_S_GRID),
            _ => None,
        }
    }
}

const fn n_multiples(code_bits: usize) -> usize {
    if code_bits == 3 { 16 } else { 8 }
}

const fn block_bytes(code_bits: usize) -> usize {
    size_of::<Half>() + MAX_LEN * code_bits / 8 + n_multiples(code_bits) / 2
}

fn expand<B: GridBlock<GROUPS>, const GROUPS: usize>(blocks: &[u8], expanded: &mut [u8]) {
    for (block, expanded) in B::from_bytes(blocks).iter().zip(expanded.chunks_exact_mut(block_bytes(B::CODE_BITS))) {
        let (scale, rest) = expanded.split_at_mut(size_of::<Half>());
        let (packed, multiples) = rest.split_at_mut(MAX_LEN * B::CODE_BITS / 8);
        scale.copy_from_slice(&block.block_scale().0);

        let mut integers = [0; MAX_LEN];
        block.codes(&mut integers);
        let code = |integer: i8| integer.unsigned_abs() >> B::RANK_SHIFT | u8::from(integer < 0) << (B::CODE_BITS - 1);
        for (integers, packed) in integers.as_chunks::<32>().0.iter().zip(packed.chunks_exact_mut(4 * B::CODE_BITS)) {
            let nibbles: [u8; 16] = array::from_fn(|at| code(integers[at]) | code(integers[16 + at]) << 4);
            let mut words: [u32; 4] = bytemuck::cast(nibbles);
            if B::CODE_BITS == 3 {
                for bit in 0..3 {
                    words[bit] |= words[3] << (3 - bit) & TOP_BITS;
                }
            }
            packed.copy_from_slice(bytemuck::cast_slice(&words[..B::CODE_BITS]));
        }

        let multiple = |index: usize| block.multiple(index * GROUPS / n_multiples(B::CODE_BITS));
        for (pair, byte) in multiples.iter_mut().enumerate() {
            *byte = multiple(2 * pair) | multiple(2 * pair + 1) << 4;
        }
    }
}

fn contract<B: GridBlock<GROUPS>, const GROUPS: usize, const DIM: usize, const POINTS: usize>(
    grid: &Grid<DIM, POINTS>,
    expanded: &[u8],
    blocks: &mut [u8],
) {
    let blocks = bytemuck::cast_slice_mut::<u8, B>(blocks);
    for (expanded, block) in expanded.chunks_exact(block_bytes(B::CODE_BITS)).zip(blocks) {
        let (packed, multiples) = expanded[size_of::<Half>()..].split_at(MAX_LEN * B::CODE_BITS / 8);
        let mut codes = [0; MAX_LEN];
        for (packed, codes) in packed.chunks_exact(4 * B::CODE_BITS).zip(codes.as_chunks_mut::<32>().0) {
            let mut words = [0u32; 4];
            bytemuck::cast_slice_mut(&mut words[..B::CODE_BITS]).copy_from_slice(packed);
            if B::CODE_BITS == 3 {
                for bit in 0..3 {
                    words[3] |= (words[bit] & TOP_BITS) >> (3 - bit);
                    words[bit] &= !TOP_BITS;
                }
            }
            Fields::<4, 16>::unpack(bytemuck::cast_slice(&words), 0, codes);
        }

        let sign_bit = B::CODE_BITS - 1;
        let per_group = n_multiples(B::CODE_BITS) / GROUPS;
        let mut fit = LatticeFit {
            scale: Half([expanded[0], expanded[1]]),
            multiples: array::from_fn(|group| Fields::<4, 1>::get(multiples, group * per_group)),
            points_low: [0; 64],
            points_high: [0; 64],
            signs: array::from_fn(|at| (0..8).map(|bit| (codes[8 * at + bit] as u8 >> sign_bit) << bit).sum()),
        };
        for (vector, codes) in codes.as_chunks::<DIM>().0.iter().enumerate() {
            let magnitudes =
                codes.map(|code| grid.levels[(code as usize % (1 << sign_bit)).min(grid.levels.len() - 1)]);
            // Memory that was never set holds codes that are no point.
            let index = grid.index_of(magnitudes).unwrap_or(0);
            [fit.points_low[vector], fit.points_high[vector]] = (index as u16).to_le_bytes();
        }
        *block = B::from_fit(&fit);
    }
}
