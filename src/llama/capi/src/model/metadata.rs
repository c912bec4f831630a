//! A file's metadata as text.
//!
//! Functions that take a buffer fill it as `snprintf` does. They return the length of the whole text, or -1 if there
//! is none. Arrays are left out.

use std::ffi::{CStr, c_char};
use std::ptr;

use ggml_abi::CEnum;
use ggml_gguf::Strings;
use llama::Metadata;
use llama_abi::llama_model_meta_key;

use super::llama_model;
use crate::boundary::{c_str, write_text};

fn metadata(model: Option<&llama_model>) -> Option<&Metadata> {
    model.map(|model| model.inner.metadata())
}

/// # Safety
/// `key` must be null or a C string.
pub(crate) unsafe fn value_of(metadata: Option<&Metadata>, key: *const c_char) -> Option<&[u8]> {
    // SAFETY: the key is null or a C string.
    metadata?.get(unsafe { c_str(key, "the key") }.ok()?.to_bytes())
}

/// The name of a key, or NULL.
#[unsafe(no_mangle)]
pub extern "C" fn llama_model_meta_key_str(key: CEnum<llama_model_meta_key>) -> *const c_char {
    const NAMES: [&CStr; 12] = [
        c"general.sampling.sequence",
        c"general.sampling.top_k",
        c"general.sampling.top_p",
        c"general.sampling.min_p",
        c"general.sampling.xtc_probability",
        c"general.sampling.xtc_threshold",
        c"general.sampling.temp",
        c"general.sampling.penalty_last_n",
        c"general.sampling.penalty_repeat",
        c"general.sampling.mirostat",
        c"general.sampling.mirostat_tau",
        c"general.sampling.mirostat_eta",
    ];
    key.get().map_or(ptr::null(), |key| NAMES[key as usize].as_ptr())
}

/// How many values a model's metadata has, arrays aside.
#[unsafe(no_mangle)]
pub extern "C" fn llama_model_meta_count(model: Option<&llama_model>) -> i32 {
    metadata(model).map_or(0, |metadata| metadata.count() as i32)
}

/// Writes a key's value as `snprintf` would. Returns the length of the whole text, or -1 if there is no such key.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn llama_model_meta_val_str(
    model: Option<&llama_model>,
    key: *const c_char,
    buf: *mut c_char,
    buf_size: usize,
) -> i32 {
    // SAFETY: the key is null or a C string, and `buf` is null or has `buf_size` bytes.
    unsafe { write_text(value_of(metadata(model), key), buf, buf_size) }
}

/// Writes the `i`th key, as `llama_model_meta_val_str` writes a value.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn llama_model_meta_key_by_index(
    model: Option<&llama_model>,
    i: i32,
    buf: *mut c_char,
    buf_size: usize,
) -> i32 {
    // SAFETY: `buf` is null or has `buf_size` bytes.
    unsafe { write_text(metadata(model).and_then(|it| it.key_at(i as usize)), buf, buf_size) }
}

/// Writes the `i`th value, as `llama_model_meta_val_str` does.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn llama_model_meta_val_str_by_index(
    model: Option<&llama_model>,
    i: i32,
    buf: *mut c_char,
    buf_size: usize,
) -> i32 {
    // SAFETY: `buf` is null or has `buf_size` bytes.
    unsafe { write_text(metadata(model).and_then(|it| it.value_at(i as usize)), buf, buf_size) }
}

/// # Safety
/// `key` must be null or a C string.
unsafe fn strings(model: Option<&llama_model>, key: *const c_char) -> Option<&Strings> {
    // SAFETY: the key is null or a C string.
    model?.inner.header().get(unsafe { c_str(key, "the key") }.ok()?.to_bytes())?.as_strings()
}

/// The length of an array of strings, or -1 if the key has none.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn llama_model_meta_arr_n(model: Option<&llama_model>, key: *const c_char) -> i32 {
    // SAFETY: the key is null or a C string.
    unsafe { strings(model, key) }.and_then(|strings| strings.len().try_into().ok()).unwrap_or(-1)
}

/// One of an array's strings, which the model owns, or NULL.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn llama_model_meta_arr_str(
    model: Option<&llama_model>,
    key: *const c_char,
    i: i32,
) -> *const c_char {
    // SAFETY: the key is null or a C string.
    unsafe { strings(model, key) }.and_then(|strings| strings.get_c_str(i as usize)).map_or(ptr::null(), CStr::as_ptr)
}

/// The model's chat template of this name, or with NULL its main one. NULL if it has none.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn llama_model_chat_template(model: Option<&llama_model>, name: *const c_char) -> *const c_char {
    // SAFETY: the name is null or a C string.
    let name = unsafe { c_str(name, "the name") }.ok().map(CStr::to_bytes);
    model.and_then(|model| model.inner.chat_template(name)).map_or(ptr::null(), CStr::as_ptr)
}
