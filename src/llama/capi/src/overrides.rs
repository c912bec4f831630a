//! Metadata that a caller puts in place of a file's.

use std::ffi::c_char;

use anyhow::Result;
use ggml_gguf::{Text, Value};
use llama_abi::llama_model_kv_override;
use llama_abi::llama_model_kv_override_type::*;

use crate::boundary::{known, terminated};

fn text(field: &[c_char]) -> Text {
    Text::new(field.iter().take_while(|&&byte| byte != 0).map(|byte| byte.to_ne_bytes()[0]).collect::<Vec<u8>>())
}

/// The keys of a list, with their values as `I64`, `F64`, `Bool` or `String`.
///
/// # Safety
/// `list` must be null or end with an empty key, and each tag must name the member that was set.
pub(crate) unsafe fn read_kv_overrides(list: *const llama_model_kv_override) -> Result<Vec<(Text, Value)>> {
    let read = |entry: &llama_model_kv_override| {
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
    // SAFETY: the list is null or ends with an empty key.
    unsafe { terminated(list, |entry| entry.key[0] == 0) }.iter().map(read).collect()
}
