//! The encoders and decoders under their own names: `ggml-quants.h`.

use crate::base::types::{decode, encode};
use crate::prelude::*;

/// Exports `dequantize_row_NAME`, `quantize_row_NAME_ref` and `quantize_NAME` for each type.
macro_rules! converters {
    ($($ty:ident $name:literal,)+) => {$(
        const _: () = {
            #[unsafe(export_name = concat!("dequantize_row_", $name))]
            unsafe extern "C" fn decode_row(from: *const c_void, to: *mut f32, len: i64) {
                // SAFETY: both arrays hold that many.
                unsafe { decode(ggml_type::$ty, from, to, len) }
            }

            #[unsafe(export_name = concat!("quantize_row_", $name, "_ref"))]
            unsafe extern "C" fn encode_row(from: *const f32, to: *mut c_void, len: i64) {
                // SAFETY: both arrays hold that many.
                unsafe { encode(ggml_type::$ty, from, to, 1, len, ptr::null()) };
            }

            #[unsafe(export_name = concat!("quantize_", $name))]
            unsafe extern "C" fn encode_rows(from: *const f32, to: *mut c_void, n_rows: i64, len: i64, importance: *const f32) -> usize {
                // SAFETY: both arrays hold that many rows, and the importances are null or one row.
                unsafe { encode(ggml_type::$ty, from, to, n_rows, len, importance) }
            }
        };
    )+};
}

converters! {
    Q1_0 "q1_0", Q2_0 "q2_0", Q4_0 "q4_0", Q4_1 "q4_1", Q5_0 "q5_0", Q5_1 "q5_1", Q8_0 "q8_0", Q8_1 "q8_1",
    Q2_K "q2_K", Q3_K "q3_K", Q4_K "q4_K", Q5_K "q5_K", Q6_K "q6_K", Q8_K "q8_K",
    TQ1_0 "tq1_0", TQ2_0 "tq2_0", MXFP4 "mxfp4", NVFP4 "nvfp4", F8_E4M3 "f8_e4m3",
    IQ1_S "iq1_s", IQ1_M "iq1_m", IQ2_XXS "iq2_xxs", IQ2_XS "iq2_xs", IQ2_S "iq2_s",
    IQ3_XXS "iq3_xxs", IQ3_S "iq3_s", IQ4_NL "iq4_nl", IQ4_XS "iq4_xs",
}

/// Does nothing, like `ggml_quantize_init`.
#[export]
pub extern "C" fn iq2xs_init_impl(_type: CEnum<ggml_type>) {}

/// Does nothing, like `ggml_quantize_free`.
#[export]
pub extern "C" fn iq2xs_free_impl(_type: CEnum<ggml_type>) {}

/// Does nothing, like `ggml_quantize_init`.
#[export]
pub extern "C" fn iq3xs_init_impl(_grid_size: c_int) {}

/// Does nothing, like `ggml_quantize_free`.
#[export]
pub extern "C" fn iq3xs_free_impl(_grid_size: c_int) {}
