//! Four-bit floats (E2M1) under eight-bit scales. The integers are twice the floats, so the scales are halved.

use std::array;

use ggml_abi::ggml_type;

use crate::bits::Fields;
use crate::block::{Block, Encode, layout};
use crate::codebooks::FP4_VALUES;
use crate::floats::{f32_to_ue4m3, ue4m3_to_f32};
use crate::search::max_magnitude;

layout! {
    /// 32 floats times a power of two.
    MXFP4 { exponent: u8, nibbles: [u8; 16] }
}
layout! {
    /// Four groups of 16 floats, each with an unsigned E4M3 scale.
    NVFP4 { scales: [u8; 4], nibbles: [u8; 32] }
}

impl Block for MXFP4 {
    const TYPE: ggml_type = ggml_type::MXFP4;
    const GROUP_LEN: usize = 32;
    const RANGE: (i8, i8) = (-12, 12);
    const TABLE: Option<[i8; 16]> = Some(FP4_VALUES);

    #[inline(always)]
    fn codes(&self, codes: &mut [i8]) {
        Fields::<4, 16>::unpack(&self.nibbles, 0, codes);
    }

    #[inline(always)]
    fn scale(&self, _group: usize) -> f32 {
        // 2^(exponent - 128), which is subnormal for the two least exponents.
        let exponent = u32::from(self.exponent);
        f32::from_bits(if exponent < 2 { (exponent + 1) << 21 } else { (exponent - 1) << 23 })
    }

    fn is_finite(&self) -> bool {
        self.exponent != u8::MAX
    }
}

impl Encode for MXFP4 {
    fn encode(values: &[f32], _importance: Option<&[f32]>) -> Self {
        // The greatest magnitude lands in E2M1's top binade, from 4 to 8.
        let exponent = (max_magnitude(values).log2().floor() + 125.0) as u8;
        let scale = Self { exponent, nibbles: [0; 16] }.scale(0);
        Self { exponent, nibbles: Fields::<4, 16>::pack(&nearest_codes::<32>(values, scale), 0) }
    }
}

impl Block for NVFP4 {
    const TYPE: ggml_type = ggml_type::NVFP4;
    const GROUP_LEN: usize = 16;
    const RANGE: (i8, i8) = MXFP4::RANGE;
    const TABLE: Option<[i8; 16]> = Some(FP4_VALUES);

    #[inline(always)]
    fn codes(&self, codes: &mut [i8]) {
        Fields::<4, 8>::unpack(&self.nibbles, 0, codes);
    }

    #[inline(always)]
    fn scale(&self, group: usize) -> f32 {
        0.5 * ue4m3_to_f32(self.scales[group])
    }
}

impl Encode for NVFP4 {
    fn encode(values: &[f32], _importance: Option<&[f32]>) -> Self {
        let groups = values.as_chunks::<16>().0;
        let scales = array::from_fn(|group| f32_to_ue4m3(max_magnitude(&groups[group]) / 6.0));
        let codes: [[u8; 16]; 4] = array::from_fn(|i| nearest_codes(&groups[i], 0.5 * ue4m3_to_f32(scales[i])));
        Self { scales, nibbles: Fields::<4, 8>::pack(codes.as_flattened(), 0) }
    }
}

/// Ties go towards zero, which has no sign.
fn nearest_codes<const LEN: usize>(values: &[f32], scale: f32) -> [u8; LEN] {
    if scale == 0.0 {
        return [0; LEN];
    }
    let values = &values[..LEN];
    let mut magnitudes = [0u32; LEN];
    for pair in FP4_VALUES[..8].windows(2) {
        let midpoint = f32::from(pair[0] + pair[1]) * 0.5 * scale;
        for (magnitude, value) in magnitudes.iter_mut().zip(values) {
            *magnitude += u32::from(value.abs() > midpoint);
        }
    }
    array::from_fn(|i| magnitudes[i] as u8 | u8::from((values[i] < 0.0) & (magnitudes[i] > 0)) << 3)
}
