//! The types of model files, and how to quantize one.

use std::ffi::c_char;

use ggml_abi::{CEnum, enumeration, ggml_type};

use crate::llama_model_kv_override;

/// The type of most of a model's matrices. The `_S`, `_M` and `_L` mixes keep more and more of them in a larger type.
/// cbindgen:prefix-with-name
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum llama_ftype {
    ALL_F32 = 0,
    MOSTLY_F16 = 1,
    MOSTLY_Q4_0 = 2,
    MOSTLY_Q4_1 = 3,
    MOSTLY_Q8_0 = 7,
    MOSTLY_Q5_0 = 8,
    MOSTLY_Q5_1 = 9,
    MOSTLY_Q2_K = 10,
    MOSTLY_Q3_K_S = 11,
    MOSTLY_Q3_K_M = 12,
    MOSTLY_Q3_K_L = 13,
    MOSTLY_Q4_K_S = 14,
    MOSTLY_Q4_K_M = 15,
    MOSTLY_Q5_K_S = 16,
    MOSTLY_Q5_K_M = 17,
    MOSTLY_Q6_K = 18,
    MOSTLY_IQ2_XXS = 19,
    MOSTLY_IQ2_XS = 20,
    MOSTLY_Q2_K_S = 21,
    MOSTLY_IQ3_XS = 22,
    MOSTLY_IQ3_XXS = 23,
    MOSTLY_IQ1_S = 24,
    MOSTLY_IQ4_NL = 25,
    MOSTLY_IQ3_S = 26,
    MOSTLY_IQ3_M = 27,
    MOSTLY_IQ2_S = 28,
    MOSTLY_IQ2_M = 29,
    MOSTLY_IQ4_XS = 30,
    MOSTLY_IQ1_M = 31,
    MOSTLY_BF16 = 32,
    MOSTLY_TQ1_0 = 36,
    MOSTLY_TQ2_0 = 37,
    MOSTLY_MXFP4_MOE = 38,
    MOSTLY_NVFP4 = 39,
    MOSTLY_Q1_0 = 40,
    MOSTLY_Q2_0 = 41,
    MOSTLY_F8_E4M3 = 42,
    /// A flag: the file does not say, and the type was inferred from its tensors.
    GUESSED = 1024,
}

enumeration!(llama_ftype:
    ALL_F32 MOSTLY_F16 MOSTLY_Q4_0 MOSTLY_Q4_1 MOSTLY_Q8_0 MOSTLY_Q5_0 MOSTLY_Q5_1 MOSTLY_Q2_K MOSTLY_Q3_K_S
    MOSTLY_Q3_K_M MOSTLY_Q3_K_L MOSTLY_Q4_K_S MOSTLY_Q4_K_M MOSTLY_Q5_K_S MOSTLY_Q5_K_M MOSTLY_Q6_K MOSTLY_IQ2_XXS
    MOSTLY_IQ2_XS MOSTLY_Q2_K_S MOSTLY_IQ3_XS MOSTLY_IQ3_XXS MOSTLY_IQ1_S MOSTLY_IQ4_NL MOSTLY_IQ3_S MOSTLY_IQ3_M
    MOSTLY_IQ2_S MOSTLY_IQ2_M MOSTLY_IQ4_XS MOSTLY_IQ1_M MOSTLY_BF16 MOSTLY_TQ1_0 MOSTLY_TQ2_0 MOSTLY_MXFP4_MOE
    MOSTLY_NVFP4 MOSTLY_Q1_0 MOSTLY_Q2_0 MOSTLY_F8_E4M3 GUESSED);

/// A type for the tensors whose names contain a match of an ECMAScript pattern. A list ends with a NULL pattern.
#[repr(C)]
pub struct llama_model_tensor_override {
    pub pattern: *const c_char,
    pub r#type: CEnum<ggml_type>,
}

/// An importance matrix: how much an error costs in each column of each matrix of one tensor. A list ends with a NULL name.
#[repr(C)]
pub struct llama_model_imatrix_data {
    pub name: *const c_char,
    pub data: *const f32,
    pub size: usize,
}

/// How to quantize a model. Each list may be NULL.
#[repr(C)]
pub struct llama_model_quantize_params {
    /// 0 or less uses every CPU.
    pub nthread: i32,
    pub ftype: CEnum<llama_ftype>,
    /// `GGML_TYPE_COUNT` leaves the choice to `ftype`.
    pub output_tensor_type: CEnum<ggml_type>,
    /// `GGML_TYPE_COUNT` leaves the choice to `ftype`.
    pub token_embedding_type: CEnum<ggml_type>,
    /// Accept tensors that are quantized already, at a loss of quality.
    pub allow_requantize: bool,
    pub quantize_output_tensor: bool,
    /// Leave every tensor's type as it is.
    pub only_copy: bool,
    /// Give every matrix the main type of `ftype`.
    pub pure: bool,
    /// Write one file for each that is read. The output path is then only the start of their names.
    pub keep_split: bool,
    /// Log the types and the size, and write nothing.
    pub dry_run: bool,
    pub imatrix: *const llama_model_imatrix_data,
    pub kv_overrides: *const llama_model_kv_override,
    pub tt_overrides: *const llama_model_tensor_override,
    /// Layers to leave out. The list ends with -1.
    pub prune_layers: *const i32,
    /// The most bytes of converted rows to hold at a time, or 0 for no limit.
    pub max_buf_size: usize,
}
