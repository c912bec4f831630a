//! Floats narrower than 32 bits, as elements and as the scales of blocks.

use ggml_abi::ggml_type;
use half::slice::HalfFloatSliceExt;
use half::{bf16, f16};

/// An IEEE half-precision float without alignment.
#[repr(transparent)]
#[derive(Clone, Copy, Debug, bytemuck::Pod, bytemuck::Zeroable)]
pub struct Half(pub [u8; 2]);

impl Half {
    pub fn new(value: f32) -> Self {
        Self(f16::from_f32(value).to_le_bytes())
    }

    /// The nearest finite `f16`.
    pub(crate) fn saturating(value: f32) -> Self {
        let limit = f16::MAX.to_f32_const();
        Self::new(value.clamp(-limit, limit))
    }

    /// Free of branches and calls, unlike `half`'s conversion, so that it vectorizes inside a kernel.
    #[inline(always)]
    pub fn get(self) -> f32 {
        const REBIAS: u32 = (127 - 15) << 23;
        let bits = u32::from(u16::from_le_bytes(self.0));
        let shifted = (bits & 0x7fff) << 13;
        let subnormal = ((bits & 0x3ff) as i32 as f32 / (1 << 24) as f32).to_bits();
        let normal = shifted + if bits & 0x7c00 == 0x7c00 { 2 * REBIAS } else { REBIAS };
        f32::from_bits(if bits & 0x7c00 == 0 { subnormal } else { normal } | (bits & 0x8000) << 16)
    }
}

/// E4M3's spacing below its least normal number, 2^-6.
const E4M3_STEP: f32 = 1.0 / 512.0;
const E4M3_MAX: u8 = 0x7e;
const E4M3_NAN: u8 = 0x7f;
/// What lies between an E4M3 code and bits 20 to 30 of the same number in f32.
const E4M3_REBIAS: u32 = (127 - 7) << 3;

/// The number in the low seven bits, reading the code of NaN as any other.
#[inline(always)]
fn e4m3_magnitude(code: u8) -> f32 {
    let code = code & 0x7f;
    if code < 8 { f32::from(code) * E4M3_STEP } else { f32::from_bits((u32::from(code) + E4M3_REBIAS) << 20) }
}

/// The value of an OCP E4M3 float.
#[inline(always)]
pub fn e4m3_to_f32(code: u8) -> f32 {
    let signed = f32::from_bits(e4m3_magnitude(code).to_bits() | u32::from(code & 0x80) << 24);
    if code & 0x7f == E4M3_NAN { f32::NAN } else { signed }
}

/// The nearest finite E4M3 float, with ties to even.
#[inline(always)]
pub fn f32_to_e4m3(value: f32) -> u8 {
    let magnitude = value.abs().min(e4m3_magnitude(E4M3_MAX));
    let bits = magnitude.to_bits();
    let code = if magnitude < 8.0 * E4M3_STEP {
        round_to_even(magnitude / E4M3_STEP) as u8
    } else {
        (((bits + 0x7ffff + (bits >> 20 & 1)) >> 20) - E4M3_REBIAS) as u8
    };
    if value.is_nan() { E4M3_NAN } else { code | (value.to_bits() >> 24) as u8 & 0x80 }
}

/// The value of NVFP4's unsigned E4M3 scale, in which NaN stands for zero.
#[inline(always)]
pub fn ue4m3_to_f32(code: u8) -> f32 {
    if code == E4M3_NAN { 0.0 } else { e4m3_magnitude(code) }
}

/// NVFP4's scale as ggml rounds it: ties go up, subnormals stay subnormal, and the top binade is all 448.
pub(crate) fn f32_to_ue4m3(value: f32) -> u8 {
    if value >= 8.0 * E4M3_STEP {
        let code = ((value.to_bits() + 0x80000) >> 20) - E4M3_REBIAS;
        if code >= 15 << 3 { E4M3_MAX } else { code as u8 }
    } else {
        ((value / E4M3_STEP + 0.5) as u8).min(7)
    }
}

/// Adding this leaves no bits for a fraction.
const ROUNDER: f32 = (3 << 22) as f32;

/// `round_ties_even` for magnitudes below 2^22, without the call that it costs on x86-64's baseline.
#[inline(always)]
pub(crate) fn round_to_even(value: f32) -> f32 {
    value + ROUNDER - ROUNDER
}

/// The nearest integer, with ties to even, for magnitudes below 2^22. Unlike a cast, it vectorizes.
#[inline(always)]
pub(crate) fn nearest_integer(value: f32) -> i32 {
    (value + ROUNDER).to_bits().wrapping_sub(ROUNDER.to_bits()) as i32
}

/// The greatest integer that is not above `value`.
#[inline(always)]
pub(crate) fn floor(value: f32) -> i32 {
    nearest_integer(value).wrapping_sub(i32::from(round_to_even(value) > value))
}

/// The nearest integer, with ties away from zero.
#[inline(always)]
pub(crate) fn round_away(value: f32) -> i32 {
    let nearest = nearest_integer(value);
    let tie_went_inward = value - nearest as f32 == 0.5f32.copysign(value);
    nearest
        + if !tie_went_inward {
            0
        } else if value < 0.0 {
            -1
        } else {
            1
        }
}

/// `1 / scale`, or 0 for a scale of 0.
#[inline(always)]
pub(crate) fn inverse(scale: f32) -> f32 {
    if scale == 0.0 { 0.0 } else { 1.0 / scale }
}

/// `half` converts aligned slices with vector instructions; this many elements go through the stack at a time.
const STAGE: usize = 256;

pub(crate) fn decode(ty: ggml_type, bytes: &[u8], values: &mut [f32]) {
    fn each<const N: usize>(bytes: &[u8], values: &mut [f32], convert: impl Fn([u8; N]) -> f32) {
        for (value, &bytes) in values.iter_mut().zip(bytes.as_chunks().0) {
            *value = convert(bytes);
        }
    }
    match ty {
        ggml_type::F32 => each(bytes, values, f32::from_le_bytes),
        ggml_type::F16 => each(bytes, values, |bytes| Half(bytes).get()),
        ggml_type::BF16 => each(bytes, values, |[low, high]| f32::from_le_bytes([0, 0, low, high])),
        ggml_type::F8_E4M3 => each(bytes, values, |[code]| e4m3_to_f32(code)),
        _ => panic!("{ty} cannot be decoded"),
    }
}

pub(crate) fn encode(ty: ggml_type, values: &[f32], bytes: &mut [u8]) {
    fn each<const N: usize>(values: &[f32], bytes: &mut [u8], convert: impl Fn(f32) -> [u8; N]) {
        for (bytes, &value) in bytes.as_chunks_mut().0.iter_mut().zip(values) {
            *bytes = convert(value);
        }
    }
    match ty {
        ggml_type::F32 => each(values, bytes, f32::to_le_bytes),
        ggml_type::F16 => {
            let mut stage = [f16::ZERO; STAGE];
            for (values, bytes) in values.chunks(STAGE).zip(bytes.chunks_mut(2 * STAGE)) {
                stage[..values.len()].convert_from_f32_slice(values);
                for (bytes, half) in bytes.as_chunks_mut().0.iter_mut().zip(&stage) {
                    *bytes = half.to_le_bytes();
                }
            }
        }
        ggml_type::BF16 => each(values, bytes, |value| bf16::from_f32(value).to_le_bytes()),
        ggml_type::F8_E4M3 => each(values, bytes, |value| [f32_to_e4m3(value)]),
        _ => panic!("{ty} cannot be encoded"),
    }
}

pub(crate) fn first_not_finite(ty: ggml_type, bytes: &[u8]) -> Option<usize> {
    fn find<const N: usize>(bytes: &[u8], is_finite: impl Fn([u8; N]) -> bool) -> Option<usize> {
        let elements = bytes.as_chunks().0;
        // A pass that cannot stop early vectorizes, and nearly all data is finite.
        let all_finite = elements.iter().fold(true, |all_finite, &element| all_finite & is_finite(element));
        if all_finite { None } else { elements.iter().position(|&element| !is_finite(element)) }
    }
    match ty {
        ggml_type::F64 => find(bytes, |bytes| f64::from_le_bytes(bytes).is_finite()),
        ggml_type::F32 => find(bytes, |bytes| f32::from_le_bytes(bytes).is_finite()),
        ggml_type::F16 => find(bytes, |bytes| f16::from_le_bytes(bytes).is_finite()),
        ggml_type::BF16 => find(bytes, |bytes| bf16::from_le_bytes(bytes).is_finite()),
        ggml_type::F8_E4M3 => find(bytes, |[code]| code & 0x7f != E4M3_NAN),
        _ => None,
    }
}
