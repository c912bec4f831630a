//! Metadata that a caller puts in place of a file's.

use std::ffi::c_char;

use anyhow::Result;
use ggml_abi::CEnum;
use ggml_gguf::{Text, Value};

use crate::boundary::{known, terminated};

/// Which member of a `llama_model_kv_override` holds its value.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum llama_model_kv_override_type {
    LLAMA_KV_OVERRIDE_TYPE_INT,
    LLAMA_KV_OVERRIDE_TYPE_FLOAT,
    LLAMA_KV_OVERRIDE_TYPE_BOOL,
    LLAMA_KV_OVERRIDE_TYPE_STR,
}

ggml_abi::enumeration!(llama_model_kv_override_type:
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

fn text(field: &[c_char]) -> Text {
    Text::new(field.iter().take_while(|&&byte| byte != 0).map(|byte| byte.to_ne_bytes()[0]).collect::<Vec<u8>>())
}

impl llama_model_kv_override {
    /// The keys of a list, with their values as `I64`, `F64`, `Bool` or `String`.
    ///
    /// # Safety
    /// `list` must be null or end with an empty key.
    pub unsafe fn read_all(list: *const Self) -> Result<Vec<(Text, Value)>> {
        use llama_model_kv_override_type::*;
        let read = |entry: &Self| {
            // SAFETY: the tag names the member that was set.
            let value = unsafe {
                match known(entry.tag, "the type of an override")? {
                    LLAMA_KV_OVERRIDE_TYPE_INT => Value::I64(entry.value.val_i64),
                    LLAMA_KV_OVERRIDE_TYPE_FLOAT => Value::F64(entry.value.val_f64),
                    LLAMA_KV_OVERRIDE_TYPE_BOOL => Value::Bool(entry.value.val_str[0] != 0),
                    LLAMA_KV_OVERRIDE_TYPE_STR => Value::String(text(&entry.value.val_str)),
                }
            };
            Ok((text(&entry.key), value))
        };
        // SAFETY: as required above.
        unsafe { terminated(list, |entry| entry.key[0] == 0) }.iter().map(read).collect()
    }
}
