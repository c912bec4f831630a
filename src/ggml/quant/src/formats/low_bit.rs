//! Formats for models that were trained to have binary or ternary weights.

use std::array;

use ggml_abi::ggml_type;

use crate::bits::Fields;
use crate::block::{Block, Encode, layout};
use crate::floats::{Half, inverse, round_away};
use crate::search::max_magnitude;

layout! {
    /// 128 signs: a set bit is plus.
    Q1_0 { scale: Half, bits: [u8; 16] }
}
layout! {
    /// 64 integers from -1 to 2.
    Q2_0 { scale: Half, pairs: [u8; 16] }
}
layout! {
    /// 256 ternary digits, up to five in a byte.
    TQ1_0 { digits: [u8; 52], scale: Half }
}
layout! {
    /// 256 ternary digits of two bits each.
    TQ2_0 { pairs: [u8; 64], scale: Half }
}

impl Block for Q1_0 {
    const TYPE: ggml_type = ggml_type::Q1_0;
    const GROUP_LEN: usize = 32;
    const RANGE: (i8, i8) = (-1, 1);

    #[inline(always)]
    fn codes(&self, codes: &mut [i8]) {
        codes[..Self::LEN].fill(-1);
        Fields::<1, 1>::add(&self.bits, 1, codes);
    }

    #[inline(always)]
    fn scale(&self, _group: usize) -> f32 {
        self.scale.get()
    }
}

impl Encode for Q1_0 {
    fn encode(values: &[f32], _importance: Option<&[f32]>) -> Self {
        let mean = values.iter().map(|value| value.abs()).sum::<f32>() / Self::LEN as f32;
        let signs: [u8; Self::LEN] = array::from_fn(|i| u8::from(values[i] >= 0.0));
        Self { scale: Half::new(mean), bits: Fields::<1, 1>::pack(&signs, 0) }
    }
}

/// The greatest magnitude, and each value as -1, 0 or 1 times it, plus one.
fn to_ternary<const LEN: usize>(values: &[f32]) -> (Half, [u8; LEN]) {
    let values = &values[..LEN];
    let scale = max_magnitude(values);
    let steps = inverse(scale);
    (Half::new(scale), array::from_fn(|i| (round_away(values[i] * steps).clamp(-1, 1) + 1) as u8))
}

macro_rules! two_bit_block {
    ($name:ident, $fields:ty) => {
        impl Block for $name {
            const TYPE: ggml_type = ggml_type::$name;
            const GROUP_LEN: usize = 32;
            const RANGE: (i8, i8) = (-1, 2);

            #[inline(always)]
            fn codes(&self, codes: &mut [i8]) {
                <$fields>::unpack(&self.pairs, -1, codes);
            }

            #[inline(always)]
            fn scale(&self, _group: usize) -> f32 {
                self.scale.get()
            }
        }

        impl Encode for $name {
            fn encode(values: &[f32], _importance: Option<&[f32]>) -> Self {
                let (scale, codes) = to_ternary::<{ Self::LEN }>(values);
                Self { scale, pairs: <$fields>::pack(&codes, 0) }
            }
        }
    };
}

two_bit_block!(Q2_0, Fields<2, 1>);
two_bit_block!(TQ2_0, Fields<2, 32>);

/// A run of TQ1_0's bytes. Each is a fraction of 256 whose ternary digits belong to values `bytes` apart.
struct Run {
    first_byte: usize,
    bytes: usize,
    digits: usize,
}

impl Run {
    const ALL: [Self; 3] = [
        Self { first_byte: 0, bytes: 32, digits: 5 },
        Self { first_byte: 32, bytes: 16, digits: 5 },
        Self { first_byte: 48, bytes: 4, digits: 4 },
    ];
    const POWERS: [u8; 5] = [1, 3, 9, 27, 81];

    #[inline(always)]
    fn first_value(&self, digit: usize) -> usize {
        5 * self.first_byte + digit * self.bytes
    }

    #[inline(always)]
    fn unpack(&self, bytes: &[u8; 52], codes: &mut [i8]) {
        for (digit, power) in Self::POWERS.into_iter().enumerate().take(self.digits) {
            let codes = &mut codes[self.first_value(digit)..][..self.bytes];
            for (code, byte) in codes.iter_mut().zip(&bytes[self.first_byte..]) {
                let fraction = byte.wrapping_mul(power);
                *code = i8::from(fraction > 170) - i8::from(fraction < 86);
            }
        }
    }
}

impl Block for TQ1_0 {
    const TYPE: ggml_type = ggml_type::TQ1_0;
    const GROUP_LEN: usize = 32;
    const RANGE: (i8, i8) = (-1, 1);

    #[inline(always)]
    fn codes(&self, codes: &mut [i8]) {
        // Spelled out, so that each run's length is a constant.
        let [long, medium, short] = Run::ALL;
        long.unpack(&self.digits, codes);
        medium.unpack(&self.digits, codes);
        short.unpack(&self.digits, codes);
    }

    #[inline(always)]
    fn scale(&self, _group: usize) -> f32 {
        self.scale.get()
    }
}

impl Encode for TQ1_0 {
    fn encode(values: &[f32], _importance: Option<&[f32]>) -> Self {
        let (scale, codes) = to_ternary::<{ Self::LEN }>(values);
        let mut digits = [0; 52];
        for run in Run::ALL {
            for (i, byte) in digits[run.first_byte..][..run.bytes].iter_mut().enumerate() {
                let number: u8 = (0..run.digits).map(|d| codes[run.first_value(d) + i] * Run::POWERS[4 - d]).sum();
                *byte = (u16::from(number) * 256).div_ceil(243) as u8;
            }
        }
        Self { digits, scale }
    }
}
