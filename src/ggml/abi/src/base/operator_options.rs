//! The options that operators keep in `op_params`.

use std::ffi::{c_int, c_void};

use crate::ggml_tensor;

/// RoPE rotates neighbouring elements as a pair.
pub const GGML_ROPE_TYPE_NORMAL: c_int = 0;
/// RoPE pairs each element with the one half the rotated width further on.
pub const GGML_ROPE_TYPE_NEOX: c_int = 2;
/// RoPE with up to four positions a token, each rotating its own section of the pairs.
pub const GGML_ROPE_TYPE_MROPE: c_int = 8;
/// Like `MROPE` for images: the frequencies start again in each section.
pub const GGML_ROPE_TYPE_VISION: c_int = 24;
/// Like `MROPE`, with the sections' pairs interleaved.
pub const GGML_ROPE_TYPE_IMROPE: c_int = 40;
/// Positions a token in the RoPE types that have several.
pub const GGML_MROPE_SECTIONS: usize = 4;
/// As a custom operator's `n_tasks`: run on every thread.
pub const GGML_N_TASKS_MAX: c_int = -1;

/// The lowest precision that a backend may use for a sum or an operand. Lower values ask for more.
/// cbindgen:prefix-with-name
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum ggml_prec {
    /// The backend chooses.
    UNDEFINED = 0,
    F32 = 10,
    BF16 = 15,
    F16 = 20,
    Q8 = 30,
    Q4 = 40,
}

crate::enumeration!(ggml_prec: UNDEFINED F32 BF16 F16 Q8 Q4);

/// Something known about a `mul_mat` that a backend may exploit.
/// cbindgen:prefix-with-name
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum ggml_op_hint {
    NONE = 0,
    /// The first operand is a normalised Hadamard matrix.
    SRC0_IS_HADAMARD = 1,
}

crate::enumeration!(ggml_op_hint: NONE SRC0_IS_HADAMARD);

/// The part of a square matrix that `ggml_tri` keeps. `DIAG` includes the diagonal.
/// cbindgen:prefix-with-name
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum ggml_tri_type {
    UPPER_DIAG = 0,
    UPPER = 1,
    LOWER_DIAG = 2,
    LOWER = 3,
}

crate::enumeration!(ggml_tri_type: UPPER_DIAG UPPER LOWER_DIAG LOWER);

/// How a pooling window is reduced.
/// cbindgen:prefix-with-name
/// cbindgen:enum-trailing-values=[COUNT]
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum ggml_op_pool {
    MAX,
    AVG,
}

crate::enumeration!(ggml_op_pool: MAX AVG);

/// How an image is resampled.
/// cbindgen:prefix-with-name
/// cbindgen:enum-trailing-values=[COUNT]
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum ggml_scale_mode {
    NEAREST,
    BILINEAR,
    BICUBIC,
}

crate::enumeration!(ggml_scale_mode: NEAREST BILINEAR BICUBIC);

/// Bits to add to a `ggml_scale_mode`.
/// cbindgen:prefix-with-name
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum ggml_scale_flag {
    /// The centres of the corner pixels stay in place.
    ALIGN_CORNERS = 256,
    /// Widen the filter when shrinking. Bilinear only.
    ANTIALIAS = 512,
}

crate::enumeration!(ggml_scale_flag: ALIGN_CORNERS ANTIALIAS);

/// The direction of a sort.
/// cbindgen:prefix-with-name
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum ggml_sort_order {
    ASC,
    DESC,
}

crate::enumeration!(ggml_sort_order: ASC DESC);

/// Computes part `ith` of `nth` of `dst` from one source.
pub type ggml_custom1_op_t = Option<
    unsafe extern "C" fn(dst: *mut ggml_tensor, a: *const ggml_tensor, ith: c_int, nth: c_int, userdata: *mut c_void),
>;
/// Computes part `ith` of `nth` of `dst` from two sources.
pub type ggml_custom2_op_t = Option<
    unsafe extern "C" fn(
        dst: *mut ggml_tensor,
        a: *const ggml_tensor,
        b: *const ggml_tensor,
        ith: c_int,
        nth: c_int,
        userdata: *mut c_void,
    ),
>;
/// Computes part `ith` of `nth` of `dst` from three sources.
pub type ggml_custom3_op_t = Option<
    unsafe extern "C" fn(
        dst: *mut ggml_tensor,
        a: *const ggml_tensor,
        b: *const ggml_tensor,
        c: *const ggml_tensor,
        ith: c_int,
        nth: c_int,
        userdata: *mut c_void,
    ),
>;
/// Computes part `ith` of `nth` of `dst` from the sources in `dst->src`.
pub type ggml_custom_op_t =
    Option<unsafe extern "C" fn(dst: *mut ggml_tensor, ith: c_int, nth: c_int, userdata: *mut c_void)>;
