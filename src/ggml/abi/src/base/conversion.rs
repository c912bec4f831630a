//! Small floats, and the functions that convert rows.

use std::ffi::{c_char, c_void};

/// The bits of an IEEE 754 binary16 number.
pub type ggml_fp16_t = u16;

/// The upper half of an IEEE 754 binary32 number.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ggml_bf16_t {
    pub bits: u16,
}

/// An OCP FP8 number with four bits of exponent and three of mantissa.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ggml_fp8_e4m3_t {
    pub bits: u8,
}

/// Dequantizes `k` elements, which must be whole blocks.
pub type ggml_to_float_t = Option<unsafe extern "C" fn(x: *const c_void, y: *mut f32, k: i64)>;
/// Quantizes `k` elements, which must be whole blocks.
pub type ggml_from_float_t = Option<unsafe extern "C" fn(x: *const f32, y: *mut c_void, k: i64)>;

/// The facts of a `ggml_type`.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct ggml_type_traits {
    pub type_name: *const c_char,
    /// Elements in a block. 0 for a retired type.
    pub blck_size: i64,
    /// Always 0: no stored type interleaves rows.
    pub blck_size_interleave: i64,
    /// Bytes in a block.
    pub type_size: usize,
    pub is_quantized: bool,
    /// NULL for `F32`, `F64`, the integers and the types that only hold activations.
    pub to_float: ggml_to_float_t,
    /// NULL also for types that need an importance matrix.
    pub from_float_ref: ggml_from_float_t,
}
