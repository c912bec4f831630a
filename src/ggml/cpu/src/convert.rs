//! Conversion between `f32` and every element type, with the fastest instructions that the CPU has.

use ggml_abi::ggml_type;
use ggml_quant::{Block, formats};

use crate::isa::kernels;
use crate::ops::math;

/// Evaluates `$body` with `$number` naming the Rust type of an integer type or of F64.
macro_rules! with_number {
    ($ty:expr, $number:ident => $body:expr, _ => $otherwise:expr) => {
        with_number!(@each $ty, $number, $body, $otherwise, I8 i8 I16 i16 I32 i32 I64 i64 F64 f64)
    };
    (@each $ty:expr, $number:ident, $body:expr, $otherwise:expr, $($name:ident $rust:ty)+) => {
        match $ty {
            $(ggml_type::$name => {
                type $number = $rust;
                $body
            })+
            _ => $otherwise,
        }
    };
}

pub fn to_floats(ty: ggml_type, bytes: &[u8], values: &mut [f32]) {
    match ty {
        ggml_type::F32 => bytemuck::cast_slice_mut(values).copy_from_slice(bytes),
        ggml_type::F16 => (kernels().f16_to_f32)(bytes, values),
        ggml_type::Q8_0 => vectorized! { formats::Q8_0::decode_all(bytes, values) },
        ggml_type::Q4_0 => vectorized! { formats::Q4_0::decode_all(bytes, values) },
        _ => with_number!(ty, Number => {
            for (value, bytes) in values.iter_mut().zip(bytes.as_chunks().0) {
                *value = Number::from_ne_bytes(*bytes) as f32;
            }
        }, _ => ggml_quant::decode(ty, bytes, values)),
    }
}

/// Integers are rounded towards zero.
pub fn from_floats(ty: ggml_type, values: &[f32], bytes: &mut [u8]) {
    match ty {
        ggml_type::F32 => bytes.copy_from_slice(bytemuck::cast_slice(values)),
        ggml_type::F16 => (kernels().f32_to_f16)(values, bytes),
        ggml_type::Q8_0 => quantize_q8_0(values, bytes),
        _ => with_number!(ty, Number => {
            for (&value, bytes) in values.iter().zip(bytes.as_chunks_mut().0) {
                *bytes = (value as Number).to_ne_bytes();
            }
        }, _ => ggml_quant::encode(ty, values, bytes, None)),
    }
}

/// Q8_0, the usual type of a quantized KV cache. Ties go to the even integer, as in llama.cpp's, where the encoder
/// for files sends them away from zero.
fn quantize_q8_0(values: &[f32], bytes: &mut [u8]) {
    vectorized! {
        for (values, block) in values.as_chunks::<32>().0.iter().zip(bytes.as_chunks_mut::<34>().0) {
            let mut magnitudes = *values;
            for value in magnitudes.iter_mut() {
                *value = value.abs();
            }
            let max_abs = math::max(&magnitudes);
            let inverse = if (127.0 / max_abs).is_finite() { 127.0 / max_abs } else { 0.0 };
            block[..2].copy_from_slice(&half::f16::from_f32(max_abs / 127.0).to_le_bytes());
            for (byte, value) in block[2..].iter_mut().zip(values) {
                *byte = (value * inverse + math::ROUNDER).to_bits() as u8;
            }
        }
    }
}
