//! The K-quants: super-blocks of 256 values whose groups' scales and minimums are small multiples of the block's.

use std::array;

use ggml_abi::ggml_type;

use crate::bits::Fields;
use crate::block::{Block, Encode, layout};
use crate::floats::Half;
use crate::search::{Uniform, fit_block};

layout! {
    /// Two bits a value. A group's byte holds the multiples of `scale` (low) and of `min` (high).
    Q2_K { multiples: [u8; 16], pairs: [u8; 64], scale: Half, min: Half }
}
layout! {
    /// Three bits a value, with signed multiples of six bits.
    Q3_K { third_bits: [u8; 32], pairs: [u8; 64], multiples_low: [u8; 8], multiples_high: [u8; 4], scale: Half }
}
layout! {
    /// Four bits a value.
    Q4_K { scales: SixBitScales, nibbles: [u8; 128] }
}
layout! {
    /// Five bits a value.
    Q5_K { scales: SixBitScales, fifth_bits: [u8; 32], nibbles: [u8; 128] }
}
layout! {
    /// Six bits a value, with signed multiples of eight bits.
    Q6_K { nibbles: [u8; 128], top_pairs: [u8; 64], multiples: [i8; 16], scale: Half }
}
layout! {
    /// The scales and minimums of eight groups, as multiples of six bits.
    SixBitScales {
        scale: Half,
        min: Half,
        /// For `scale`, then for `min`: the first four groups' multiples, below the top two bits of the last four's.
        first: [[u8; 4]; 2],
        /// The low four bits of the last four groups' multiples: of `scale` (low) and of `min` (high).
        last: [u8; 4],
    }
}

impl Block for Q2_K {
    const TYPE: ggml_type = ggml_type::Q2_K;
    const GROUP_LEN: usize = 16;
    const HAS_OFFSETS: bool = true;
    const RANGE: (i8, i8) = (0, 3);

    #[inline(always)]
    fn codes(&self, codes: &mut [i8]) {
        Fields::<2, 32>::unpack(&self.pairs, 0, codes);
    }

    #[inline(always)]
    fn scale(&self, group: usize) -> f32 {
        self.scale.get() * f32::from(self.multiples[group] & 15)
    }

    #[inline(always)]
    fn offset(&self, group: usize) -> f32 {
        -(self.min.get() * f32::from(self.multiples[group] >> 4))
    }
}

impl Encode for Q2_K {
    fn encode(values: &[f32], importance: Option<&[f32]>) -> Self {
        let fit = fit_block::<16, 16, 16>(values, importance, Uniform::of::<Self>(), (0, 15));
        let multiples = array::from_fn(|group| fit.scales[group] | fit.mins[group] << 4);
        Self { multiples, pairs: Fields::<2, 32>::pack(&fit.codes, 0), scale: fit.scale, min: fit.min }
    }
}

impl Block for Q3_K {
    const TYPE: ggml_type = ggml_type::Q3_K;
    const GROUP_LEN: usize = 16;
    const RANGE: (i8, i8) = (-4, 3);

    #[inline(always)]
    fn codes(&self, codes: &mut [i8]) {
        Fields::<2, 32>::unpack(&self.pairs, -4, codes);
        Fields::<1, 32>::add(&self.third_bits, 2, codes);
    }

    #[inline(always)]
    fn scale(&self, group: usize) -> f32 {
        let low = Fields::<4, 8>::get(&self.multiples_low, group);
        let high = Fields::<2, 4>::get(&self.multiples_high, group);
        self.scale.get() * f32::from((low | high << 4) as i8 - 32)
    }
}

impl Encode for Q3_K {
    fn encode(values: &[f32], importance: Option<&[f32]>) -> Self {
        // Under even weights, eight levels leave little to find.
        let search = if importance.is_some() { fit_block::<16, 16, 8> } else { fit_block::<16, 4, 4> };
        let fit = search(values, importance, Uniform::of::<Self>(), (-32, 31));
        Self {
            third_bits: Fields::<1, 32>::pack(&fit.codes, 2),
            pairs: Fields::<2, 32>::pack(&fit.codes, 0),
            multiples_low: Fields::<4, 8>::pack(&fit.scales, 0),
            multiples_high: Fields::<2, 4>::pack(&fit.scales, 4),
            scale: fit.scale,
        }
    }
}

impl SixBitScales {
    /// The eight groups' multiples of `scale`, and those of `min`.
    #[inline(always)]
    pub fn multiples(&self) -> [[u8; 8]; 2] {
        let last = u32::from_le_bytes(self.last);
        let join = |first: [u8; 4], last: u32| {
            let first = u32::from_le_bytes(first);
            let last = last & 0x0f0f_0f0f | first >> 2 & 0x3030_3030;
            (u64::from(first & 0x3f3f_3f3f) | u64::from(last) << 32).to_le_bytes()
        };
        [join(self.first[0], last), join(self.first[1], last >> 4)]
    }

    fn fit(values: &[f32], importance: Option<&[f32]>, levels: Uniform) -> (Self, [u8; 256]) {
        let fit = fit_block::<8, 16, 16>(values, importance, levels, (0, 63));
        let first = [fit.scales, fit.mins].map(|all| array::from_fn(|i| all[i] | all[i + 4] >> 4 << 6));
        let last = array::from_fn(|i| fit.scales[i + 4] & 15 | fit.mins[i + 4] << 4);
        (Self { scale: fit.scale, min: fit.min, first, last }, fit.codes)
    }
}

macro_rules! six_bit_scaled_block {
    ($name:ident, $greatest:expr $(, $high:ident)?) => {
        impl Block for $name {
            const TYPE: ggml_type = ggml_type::$name;
            const GROUP_LEN: usize = 32;
            const HAS_OFFSETS: bool = true;
            const RANGE: (i8, i8) = (0, $greatest);

            #[inline(always)]
            fn codes(&self, codes: &mut [i8]) {
                Fields::<4, 32>::unpack(&self.nibbles, 0, codes);
                $(Fields::<1, 32>::add(&self.$high, 4, codes);)?
            }

            #[inline(always)]
            fn scale(&self, group: usize) -> f32 {
                self.scales.scale.get() * f32::from(self.scales.multiples()[0][group])
            }

            #[inline(always)]
            fn offset(&self, group: usize) -> f32 {
                -(self.scales.min.get() * f32::from(self.scales.multiples()[1][group]))
            }
        }

        impl Encode for $name {
            fn encode(values: &[f32], importance: Option<&[f32]>) -> Self {
                let (scales, codes) = SixBitScales::fit(values, importance, Uniform::of::<Self>());
                Self { scales, $($high: Fields::<1, 32>::pack(&codes, 4),)? nibbles: Fields::<4, 32>::pack(&codes, 0) }
            }
        }
    };
}

six_bit_scaled_block!(Q4_K, 15);
six_bit_scaled_block!(Q5_K, 31, fifth_bits);

impl Block for Q6_K {
    const TYPE: ggml_type = ggml_type::Q6_K;
    const GROUP_LEN: usize = 16;
    const RANGE: (i8, i8) = (-32, 31);

    #[inline(always)]
    fn codes(&self, codes: &mut [i8]) {
        Fields::<4, 64>::unpack(&self.nibbles, -32, codes);
        Fields::<2, 32>::add(&self.top_pairs, 4, codes);
    }

    #[inline(always)]
    fn scale(&self, group: usize) -> f32 {
        self.scale.get() * f32::from(self.multiples[group])
    }
}

impl Encode for Q6_K {
    fn encode(values: &[f32], importance: Option<&[f32]>) -> Self {
        let fit = fit_block::<16, 16, 16>(values, importance, Uniform::of::<Self>(), (i8::MIN, i8::MAX));
        Self {
            nibbles: Fields::<4, 64>::pack(&fit.codes, 0),
            top_pairs: Fields::<2, 32>::pack(&fit.codes, 4),
            multiples: fit.scales.map(|code| i8::MIN.wrapping_add_unsigned(code)),
            scale: fit.scale,
        }
    }
}
