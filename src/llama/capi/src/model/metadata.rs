//! A file's metadata as text.
//!
//! Functions that take a buffer fill it as `snprintf` does. They return the length of the whole text, or -1 if there
//! is none. Arrays are left out.

use std::ffi::{CStr, c_char};
use std::ptr;

use ggml_abi::{CEnum, enumeration};
use ggml_gguf::{Header, Strings, Text, Value};

use super::llama_model;
use crate::boundary::{c_str, write_text};

/// Keys and values, in the file's order.
pub(crate) struct Metadata(Vec<(Text, Text)>);

impl Metadata {
    pub fn new(header: &Header) -> Self {
        let text = |value: &Value| match value {
            Value::Array(_) => None,
            Value::String(text) => Some(text.clone()),
            Value::F32(number) => Some(Text::new(format!("{number:.6}"))),
            Value::F64(number) => Some(Text::new(format!("{number:.6}"))),
            other => Some(Text::new(other.to_string())),
        };
        Self(header.entries().filter_map(|(key, value)| Some((key.clone(), text(value)?))).collect())
    }

    pub fn count(&self) -> i32 {
        self.0.len() as i32
    }

    pub fn key_at(&self, index: i32) -> Option<&[u8]> {
        self.0.get(index as usize).map(|(key, _)| key.as_bytes())
    }

    pub fn value_at(&self, index: i32) -> Option<&[u8]> {
        self.0.get(index as usize).map(|(_, value)| value.as_bytes())
    }

    /// # Safety
    /// `key` must be null or a C string.
    pub unsafe fn value_of(&self, key: *const c_char) -> Option<&[u8]> {
        // SAFETY: as required above.
        let key = unsafe { c_str(key, "the key") }.ok()?.to_bytes();
        self.0.iter().find(|(known, _)| known.as_bytes() == key).map(|(_, value)| value.as_bytes())
    }
}

/// The sampling settings that a model's makers may recommend.
/// cbindgen:prefix-with-name
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum llama_model_meta_key {
    SAMPLING_SEQUENCE,
    SAMPLING_TOP_K,
    SAMPLING_TOP_P,
    SAMPLING_MIN_P,
    SAMPLING_XTC_PROBABILITY,
    SAMPLING_XTC_THRESHOLD,
    SAMPLING_TEMP,
    SAMPLING_PENALTY_LAST_N,
    SAMPLING_PENALTY_REPEAT,
    SAMPLING_MIROSTAT,
    SAMPLING_MIROSTAT_TAU,
    SAMPLING_MIROSTAT_ETA,
}

enumeration!(llama_model_meta_key:
    SAMPLING_SEQUENCE SAMPLING_TOP_K SAMPLING_TOP_P SAMPLING_MIN_P SAMPLING_XTC_PROBABILITY SAMPLING_XTC_THRESHOLD
    SAMPLING_TEMP SAMPLING_PENALTY_LAST_N SAMPLING_PENALTY_REPEAT SAMPLING_MIROSTAT SAMPLING_MIROSTAT_TAU
    SAMPLING_MIROSTAT_ETA);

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
    model.map_or(0, |model| model.metadata.count())
}

/// Writes a key's value as `snprintf` would. Returns the length of the whole text, or -1 if there is no such key.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn llama_model_meta_val_str(
    model: Option<&llama_model>,
    key: *const c_char,
    buf: *mut c_char,
    buf_size: usize,
) -> i32 {
    // SAFETY: the caller's promise.
    unsafe { write_text(model.and_then(|model| model.metadata.value_of(key)), buf, buf_size) }
}

/// Writes the `i`th key, as `llama_model_meta_val_str` writes a value.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn llama_model_meta_key_by_index(
    model: Option<&llama_model>,
    i: i32,
    buf: *mut c_char,
    buf_size: usize,
) -> i32 {
    // SAFETY: the caller's promise.
    unsafe { write_text(model.and_then(|model| model.metadata.key_at(i)), buf, buf_size) }
}

/// Writes the `i`th value, as `llama_model_meta_val_str` does.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn llama_model_meta_val_str_by_index(
    model: Option<&llama_model>,
    i: i32,
    buf: *mut c_char,
    buf_size: usize,
) -> i32 {
    // SAFETY: the caller's promise.
    unsafe { write_text(model.and_then(|model| model.metadata.value_at(i)), buf, buf_size) }
}

unsafe fn strings(model: Option<&llama_model>, key: *const c_char) -> Option<&Strings> {
    // SAFETY: the caller's promise.
    model?.header().get(unsafe { c_str(key, "the key") }.ok()?.to_bytes())?.as_strings()
}

/// The length of an array of strings, or -1 if the key has none.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn llama_model_meta_arr_n(model: Option<&llama_model>, key: *const c_char) -> i32 {
    // SAFETY: the caller's promise.
    unsafe { strings(model, key) }.and_then(|strings| strings.len().try_into().ok()).unwrap_or(-1)
}

/// One of an array's strings, which the model owns, or NULL.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn llama_model_meta_arr_str(
    model: Option<&llama_model>,
    key: *const c_char,
    i: i32,
) -> *const c_char {
    // SAFETY: the caller's promise.
    unsafe { strings(model, key) }.and_then(|strings| strings.get_c_str(i as usize)).map_or(ptr::null(), CStr::as_ptr)
}

/// The model's chat template of this name, or with NULL its main one. NULL if it has none.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn llama_model_chat_template(model: Option<&llama_model>, name: *const c_char) -> *const c_char {
    let Some(model) = model else { return ptr::null() };
    // SAFETY: the caller's promise.
    let suffix = unsafe { c_str(name, "the name") }.map(|name| [b".", name.to_bytes()].concat()).unwrap_or_default();
    let template = model.header().get([b"tokenizer.chat_template", &suffix[..]].concat()).and_then(Value::as_text);
    // Mistral Small 3.1 was released without one.
    let is_tekken = model.header().get("tokenizer.ggml.pre").and_then(Value::as_str) == Some("tekken");
    let known = (name.is_null() && is_tekken && model.inner.hparams.n_layer == 40).then_some(c"mistral-v7-tekken");
    template.map(Text::as_c_str).or(known).map_or(ptr::null(), CStr::as_ptr)
}
