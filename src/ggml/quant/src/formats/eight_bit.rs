//! Formats of eight bits a value. Q8_1 and Q8_K exist for activations, and carry sums that dot products need.

use std::array;

use ggml_abi::ggml_type;

use crate::block::{Block, Encode, layout};
use crate::floats::{Half, inverse, nearest_integer, round_away};
use crate::search::{max_magnitude, peak};

layout! {
    /// 32 int8 values and a scale.
    Q8_0 { scale: Half, integers: [i8; 32] }
}
layout! {
    /// 32 int8 values, a scale, and the sum of the values.
    Q8_1 { scale: Half, sum: Half, integers: [i8; 32] }
}
layout! {
    /// 256 int8 values, an f32 scale, and the sum of each 16 integers as an i16.
    Q8_K { scale: [u8; 4], integers: [i8; 256], sums: [[u8; 2]; 16] }
}

macro_rules! int8_block {
    ($name:ident, $read_scale:path) => {
        impl Block for $name {
            const TYPE: ggml_type = ggml_type::$name;
            const GROUP_LEN: usize = 32;
            const RANGE: (i8, i8) = (i8::MIN, i8::MAX);

            #[inline(always)]
            fn codes(&self, codes: &mut [i8]) {
                codes[..Self::LEN].copy_from_slice(&self.integers);
            }

            #[inline(always)]
            fn scale(&self, _group: usize) -> f32 {
                $read_scale(self.scale)
            }
        }
    };
}

int8_block!(Q8_0, Half::get);
int8_block!(Q8_1, Half::get);
int8_block!(Q8_K, f32::from_le_bytes);

#[inline(always)]
fn to_int8(values: &[f32]) -> (f32, [i8; 32]) {
    let values = &values[..32];
    let scale = max_magnitude(values) / 127.0;
    let steps = inverse(scale);
    (scale, array::from_fn(|i| round_away(values[i] * steps) as i8))
}

fn sum(integers: &[i8]) -> i16 {
    integers.iter().map(|&integer| i16::from(integer)).sum()
}

impl Encode for Q8_0 {
    fn encode(values: &[f32], _importance: Option<&[f32]>) -> Self {
        let (scale, integers) = to_int8(values);
        Self { scale: Half::new(scale), integers }
    }
}

impl Encode for Q8_1 {
    fn encode(values: &[f32], _importance: Option<&[f32]>) -> Self {
        let (scale, integers) = to_int8(values);
        Self { scale: Half::new(scale), sum: Half::new(f32::from(sum(&integers)) * scale), integers }
    }
}

impl Encode for Q8_K {
    fn encode(values: &[f32], _importance: Option<&[f32]>) -> Self {
        let values = &values[..Self::LEN];
        let peak = peak(values);
        let steps = if peak == 0.0 { 0.0 } else { -127.0 / peak };
        let integers: [i8; 256] = array::from_fn(|i| nearest_integer(values[i] * steps) as i8);
        let sums = array::from_fn(|i| sum(&integers[16 * i..][..16]).to_le_bytes());
        Self { scale: inverse(steps).to_le_bytes(), integers, sums }
    }
}
