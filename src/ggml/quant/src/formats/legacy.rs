//! The legacy quants: 32 integers of four or five bits, with a scale and perhaps a minimum.

use ggml_abi::ggml_type;

use crate::bits::Fields;
use crate::block::{Block, Encode, layout};
use crate::floats::{Half, floor, inverse};
use crate::search::{self, Uniform, extent, lesser, peak};

type Nibbles = Fields<4, 16>;
type FifthBits = Fields<1, 1>;

layout! {
    /// Four bits around zero.
    Q4_0 { scale: Half, nibbles: [u8; 16] }
}
layout! {
    /// Four bits above a minimum.
    Q4_1 { scale: Half, min: Half, nibbles: [u8; 16] }
}
layout! {
    /// Five bits around zero.
    Q5_0 { scale: Half, fifth_bits: [u8; 4], nibbles: [u8; 16] }
}
layout! {
    /// Five bits above a minimum.
    Q5_1 { scale: Half, min: Half, fifth_bits: [u8; 4], nibbles: [u8; 16] }
}

macro_rules! legacy_block {
    ($name:ident, $range:expr $(, min: $min:ident)? $(, high: $high:ident)?) => {
        impl Block for $name {
            const TYPE: ggml_type = ggml_type::$name;
            const GROUP_LEN: usize = 32;
            const HAS_OFFSETS: bool = Self::RANGE.0 == 0;
            const RANGE: (i8, i8) = $range;

            #[inline(always)]
            fn codes(&self, codes: &mut [i8]) {
                Nibbles::unpack(&self.nibbles, Self::RANGE.0, codes);
                $(FifthBits::add(&self.$high, 4, codes);)?
            }

            #[inline(always)]
            fn scale(&self, _group: usize) -> f32 {
                self.scale.get()
            }

            $(
                #[inline(always)]
                fn offset(&self, _group: usize) -> f32 {
                    self.$min.get()
                }
            )?
        }

        impl Encode for $name {
            fn encode(values: &[f32], importance: Option<&[f32]>) -> Self {
                let fit = fit::<Self>(values, importance);
                Self {
                    scale: fit.scale,
                    $($min: fit.min,)?
                    $($high: FifthBits::pack(&fit.codes, 4),)?
                    nibbles: Nibbles::pack(&fit.codes, 0),
                }
            }
        }
    };
}

legacy_block!(Q4_0, (-8, 7));
legacy_block!(Q4_1, (0, 15), min: min);
legacy_block!(Q5_0, (-16, 15), high: fifth_bits);
legacy_block!(Q5_1, (0, 31), min: min, high: fifth_bits);

#[inline(always)]
fn fit<B: Block>(values: &[f32], importance: Option<&[f32]>) -> search::GroupFit {
    if importance.is_some() {
        return search::fit_group(values, importance, Uniform::of::<B>());
    }
    // Without an importance matrix the extremes set the scale, and every writer of these formats gives the same bytes.
    let least = f32::from(B::RANGE.0);
    let greatest = f32::from(B::RANGE.1);
    let (scale, min) = if B::HAS_OFFSETS {
        let (min, max) = extent(values);
        ((max - min) / greatest, min)
    } else {
        (peak(values) / least, 0.0)
    };
    let steps = inverse(scale);
    let mut codes = [0; 32];
    for (code, value) in codes.iter_mut().zip(values) {
        *code = floor(lesser((value - min) * steps + (0.5 - least), greatest - least)) as u8;
    }
    search::GroupFit { scale: Half::new(scale), min: Half::new(min), codes }
}
