//! Metadata that a caller puts in place of a file's.

use std::ffi::c_char;

use ggml_abi::{CEnum, enumeration};

/// Which member of a `llama_model_kv_override` holds its value.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum llama_model_kv_override_type {
    LLAMA_KV_OVERRIDE_TYPE_INT,
    LLAMA_KV_OVERRIDE_TYPE_FLOAT,
    LLAMA_KV_OVERRIDE_TYPE_BOOL,
    LLAMA_KV_OVERRIDE_TYPE_STR,
}

enumeration!(llama_model_kv_override_type:
    LLAMA_KV_OVERRIDE_TYPE_INT LLAMA_KV_OVERRIDE_TYPE_FLOAT LLAMA_KV_OVERRIDE_TYPE_BOOL LLAMA_KV_OVERRIDE_TYPE_STR);

/// In the header, this union has no name.
#[repr(C)]
pub union llama_model_kv_override_value {
    pub val_i64: i64,
    pub val_f64: f64,
    pub val_bool: bool,
    pub val_str: [c_char; 128],
}

/// A value for a metadata key. A list of them ends with an empty key.
#[repr(C)]
pub struct llama_model_kv_override {
    pub tag: CEnum<llama_model_kv_override_type>,
    pub key: [c_char; 128],
    pub value: llama_model_kv_override_value,
}
