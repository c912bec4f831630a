//! How a model is quantized, as a `llama_ftype`.

use std::collections::BTreeMap;
use std::ffi::CStr;

use ggml_abi::{Enumeration, ggml_type};
use llama_abi::llama_ftype;
use llama_quantize::ftype_name;

const GUESSED: i32 = llama_ftype::GUESSED as i32;

/// A file type in words. It may have the flag `GUESSED`.
pub fn file_type_name(code: i32) -> &'static CStr {
    let [stated, guessed] = ftype_name(code & !GUESSED);
    let name = if code & GUESSED == 0 { stated } else { guessed };
    CStr::from_bytes_with_nul(name.as_bytes()).unwrap_or_default()
}

/// The file type that the commonest type of tensor suggests.
pub(crate) fn guess_file_type(types: impl Iterator<Item = ggml_type>) -> i32 {
    let mut counts = BTreeMap::new();
    for ty in types {
        *counts.entry(ty.to_string().to_uppercase()).or_insert(0) += 1;
    }
    let commonest = counts.into_iter().max_by_key(|&(_, count)| count).map(|(name, _)| name).unwrap_or_default();
    // A mix is named after its type, and the medium one stands for those with several.
    let named =
        |suffix: &&str| llama_ftype::ALL.iter().find(|it| format!("{it:?}") == format!("MOSTLY_{commonest}{suffix}"));
    ["", "_M", "_MOE"].iter().find_map(named).map_or(0, |&it| it as i32) | GUESSED
}
