//! The types of whole model files, from before GGUF.

/// The type of most of a model's matrices.
/// cbindgen:prefix-with-name
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum ggml_ftype {
    UNKNOWN = -1,
    ALL_F32 = 0,
    MOSTLY_F16 = 1,
    MOSTLY_Q4_0 = 2,
    MOSTLY_Q4_1 = 3,
    MOSTLY_Q4_1_SOME_F16 = 4,
    MOSTLY_Q8_0 = 7,
    MOSTLY_Q5_0 = 8,
    MOSTLY_Q5_1 = 9,
    MOSTLY_Q2_K = 10,
    MOSTLY_Q3_K = 11,
    MOSTLY_Q4_K = 12,
    MOSTLY_Q5_K = 13,
    MOSTLY_Q6_K = 14,
    MOSTLY_IQ2_XXS = 15,
    MOSTLY_IQ2_XS = 16,
    MOSTLY_IQ3_XXS = 17,
    MOSTLY_IQ1_S = 18,
    MOSTLY_IQ4_NL = 19,
    MOSTLY_IQ3_S = 20,
    MOSTLY_IQ2_S = 21,
    MOSTLY_IQ4_XS = 22,
    MOSTLY_IQ1_M = 23,
    MOSTLY_BF16 = 24,
    MOSTLY_MXFP4 = 25,
    MOSTLY_NVFP4 = 26,
    MOSTLY_Q1_0 = 27,
    MOSTLY_Q2_0 = 28,
    MOSTLY_F8_E4M3 = 29,
}

crate::enumeration!(ggml_ftype:
    UNKNOWN ALL_F32 MOSTLY_F16 MOSTLY_Q4_0 MOSTLY_Q4_1 MOSTLY_Q4_1_SOME_F16 MOSTLY_Q8_0 MOSTLY_Q5_0 MOSTLY_Q5_1
    MOSTLY_Q2_K MOSTLY_Q3_K MOSTLY_Q4_K MOSTLY_Q5_K MOSTLY_Q6_K MOSTLY_IQ2_XXS MOSTLY_IQ2_XS MOSTLY_IQ3_XXS
    MOSTLY_IQ1_S MOSTLY_IQ4_NL MOSTLY_IQ3_S MOSTLY_IQ2_S MOSTLY_IQ4_XS MOSTLY_IQ1_M MOSTLY_BF16 MOSTLY_MXFP4
    MOSTLY_NVFP4 MOSTLY_Q1_0 MOSTLY_Q2_0 MOSTLY_F8_E4M3);

/// The first four bytes of a model file from before GGUF.
pub const GGML_FILE_MAGIC: u32 = 0x67676d6c;
/// The last version of that format.
pub const GGML_FILE_VERSION: u32 = 2;
/// The version of the quantized block formats.
pub const GGML_QNT_VERSION: u32 = 2;
/// Old files store `GGML_QNT_VERSION` times this, plus the `ggml_ftype`.
pub const GGML_QNT_VERSION_FACTOR: u32 = 1000;
