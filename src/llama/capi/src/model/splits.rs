//! The names of a split model's files.

use std::ffi::c_char;

use llama_runtime::split_suffix;

use crate::boundary::{c_str, guard, write_text};

/// Writes the path of one file: `("/m/x", 1, 4)` gives `/m/x-00002-of-00004.gguf`.
/// Returns its length, or 0 if it does not fit.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn llama_split_path(
    split_path: *mut c_char,
    maxlen: usize,
    path_prefix: *const c_char,
    split_no: i32,
    split_count: i32,
) -> i32 {
    // SAFETY: the prefix is a C string, and `split_path` has `maxlen` bytes.
    guard(0, || unsafe {
        let suffix = split_suffix(split_no.into(), split_count.into());
        let whole = [c_str(path_prefix, "the prefix")?.to_bytes(), suffix.as_bytes()].concat();
        let len = write_text(Some(&whole), split_path, maxlen);
        Ok(if whole.len() < maxlen { len } else { 0 })
    })
}

/// The inverse of `llama_split_path`. Returns the prefix's length, or 0 if the path is not that of this file.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn llama_split_prefix(
    split_prefix: *mut c_char,
    maxlen: usize,
    split_path: *const c_char,
    split_no: i32,
    split_count: i32,
) -> i32 {
    // SAFETY: the path is a C string, and `split_prefix` has `maxlen` bytes.
    guard(0, || unsafe {
        let suffix = split_suffix(split_no.into(), split_count.into());
        let prefix = c_str(split_path, "the path")?.to_bytes().strip_suffix(suffix.as_bytes());
        Ok(prefix.map_or(0, |prefix| write_text(Some(prefix), split_prefix, maxlen)))
    })
}
