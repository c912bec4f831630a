//! The functions that libggml exports.

/// The release of ggml whose interface this library has.
#[unsafe(no_mangle)]
pub extern "C" fn ggml_version() -> *const std::ffi::c_char {
    c"1.0.0".as_ptr()
}
