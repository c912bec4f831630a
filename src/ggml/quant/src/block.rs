//! What all quantized formats have in common.

use bytemuck::Pod;
use ggml_abi::ggml_type;

/// The longest block of any format.
pub(crate) const MAX_LEN: usize = 256;

/// One block of a quantized format, as it lies in memory. It has no alignment.
///
/// A block is a few groups of values, and a value is exactly `scale * integer + offset`, with its group's scale and
/// offset. The methods are always inlined, so that a kernel compiles them for its own instruction set.
pub trait Block: Pod {
    const TYPE: ggml_type;
    /// Values in a block.
    const LEN: usize = Self::TYPE.block_len();
    /// Values in a group: 16 or 32.
    const GROUP_LEN: usize;
    /// Groups in a block.
    const GROUPS: usize = Self::LEN / Self::GROUP_LEN;
    /// Whether an offset can be other than zero.
    const HAS_OFFSETS: bool = false;
    /// The least and the greatest integer.
    const RANGE: (i8, i8);
    /// The integer for each code, where the two differ.
    const TABLE: Option<[i8; 16]> = None;

    /// Writes [`LEN`](Self::LEN) codes: indices into [`TABLE`](Self::TABLE) if there is one, which a kernel can look
    /// up with a byte shuffle, and otherwise the integers themselves.
    fn codes(&self, codes: &mut [i8]);

    fn scale(&self, group: usize) -> f32;

    #[inline(always)]
    fn offset(&self, _group: usize) -> f32 {
        0.0
    }

    /// Writes [`LEN`](Self::LEN) integers.
    #[inline(always)]
    fn integers(&self, integers: &mut [i8]) {
        let integers = &mut integers[..Self::LEN];
        self.codes(integers);
        if let Some(table) = &Self::TABLE {
            for integer in integers {
                *integer = table[*integer as usize % 16];
            }
        }
    }

    /// Writes the integers, the scale of each group and, if the format has them, the offsets.
    #[inline(always)]
    fn unpack(&self, integers: &mut [i8], scales: &mut [f32], offsets: &mut [f32]) {
        self.integers(integers);
        for group in 0..Self::GROUPS {
            scales[group] = self.scale(group);
            if Self::HAS_OFFSETS {
                offsets[group] = self.offset(group);
            }
        }
    }

    /// Whether the block's floats are numbers. Every group's scale is a multiple of the same one.
    #[inline(always)]
    fn is_finite(&self) -> bool {
        self.scale(0).is_finite() && self.offset(0).is_finite()
    }

    /// # Panics
    /// If `bytes` are not whole blocks.
    #[inline(always)]
    fn from_bytes(bytes: &[u8]) -> &[Self] {
        const { assert!(size_of::<Self>() == Self::TYPE.block_bytes() && align_of::<Self>() == 1) };
        bytemuck::cast_slice(bytes)
    }

    /// Writes the values of whole blocks.
    #[inline(always)]
    fn decode_all(bytes: &[u8], values: &mut [f32]) {
        let mut integers = [0; MAX_LEN];
        for (block, values) in Self::from_bytes(bytes).iter().zip(values.chunks_exact_mut(Self::LEN)) {
            block.integers(&mut integers);
            let groups = values.chunks_exact_mut(Self::GROUP_LEN).zip(integers.chunks_exact(Self::GROUP_LEN));
            for (group, (values, integers)) in groups.enumerate() {
                let scale = block.scale(group);
                let offset = block.offset(group);
                for (value, &integer) in values.iter_mut().zip(integers) {
                    // Adding a zero offset would lose the sign of a zero.
                    let scaled = scale * f32::from(integer);
                    *value = if Self::HAS_OFFSETS { scaled + offset } else { scaled };
                }
            }
        }
    }
}

pub(crate) trait Encode: Block {
    /// The block that stands for [`LEN`](Block::LEN) values. `importance` is as long.
    fn encode(values: &[f32], importance: Option<&[f32]>) -> Self;

    fn encode_all(values: &[f32], bytes: &mut [u8], importance: Option<&[f32]>) {
        let mut importances = importance.unwrap_or_default().chunks_exact(Self::LEN).cycle();
        for (block, values) in bytemuck::cast_slice_mut(bytes).iter_mut().zip(values.chunks_exact(Self::LEN)) {
            *block = Self::encode(values, importances.next());
        }
    }
}

/// Declares a block's layout: byte arrays without padding.
macro_rules! layout {
    ($(#[$doc:meta])* $name:ident { $($(#[$field_doc:meta])* $field:ident: $ty:ty),+ $(,)? }) => {
        $(#[$doc])*
        #[repr(C)]
        #[derive(Clone, Copy, Debug, bytemuck::Pod, bytemuck::Zeroable)]
        pub struct $name {
            $($(#[$field_doc])* pub $field: $ty),+
        }
    };
}
pub(crate) use layout;
