//! The log. The macros take `format!` arguments and add the newline.

use std::ffi::{CStr, CString, c_char, c_void};
use std::fmt;
use std::io::Write;
use std::sync::{PoisonError, RwLock};

pub use ggml_abi::ggml_log_level as Level;
use ggml_abi::{CEnum, ggml_log_callback};
use ggml_exception::{MayThrow, catch};

#[derive(Clone, Copy)]
struct Sink(ggml_log_callback, *mut c_void);

// SAFETY: whoever sets a callback promises that it takes its data on any thread.
unsafe impl Send for Sink {}
// SAFETY: as for `Send`.
unsafe impl Sync for Sink {}

static SINK: RwLock<Sink> = RwLock::new(Sink(Some(to_stderr), std::ptr::null_mut()));

/// The callback that is in place until another is set.
///
/// # Safety
/// `text` must be a C string.
pub unsafe extern "C" fn to_stderr(_: CEnum<Level>, text: *const c_char, _: *mut c_void) {
    // SAFETY: the caller passes a C string.
    let text = unsafe { CStr::from_ptr(text) };
    // There is nowhere to report a closed stderr.
    let _ = std::io::stderr().write_all(text.to_bytes());
}

/// Sends the log to `callback`, or to stderr for `None`.
///
/// # Safety
/// It must be sound to call `callback` with `data` from any thread until another is set.
pub unsafe fn set_callback(callback: ggml_log_callback, data: *mut c_void) {
    *SINK.write().unwrap_or_else(PoisonError::into_inner) = Sink(callback.or(Some(to_stderr)), data);
}

pub fn callback() -> (ggml_log_callback, *mut c_void) {
    let Sink(callback, data) = *SINK.read().unwrap_or_else(PoisonError::into_inner);
    (callback, data)
}

/// Logs text as it is.
pub fn text(level: CEnum<Level>, text: &CStr) {
    if let (Some(callback), data) = callback() {
        // A line that cannot be logged is dropped, as there is nowhere to report that.
        // SAFETY: the promise made to `set_callback`.
        let _ = catch(|| unsafe { callback.may_throw()(level, text.as_ptr(), data) });
    }
}

pub fn line(level: Level, message: fmt::Arguments) {
    text(level.into(), &c_string(format!("{message}\n")));
}

/// The text for C, with any NUL spelled out so that nothing after it is lost.
pub(crate) fn c_string(text: String) -> CString {
    CString::new(text.replace('\0', "\\0")).unwrap_or_default()
}

#[macro_export]
macro_rules! debug {
    ($($message:tt)+) => { $crate::log::line($crate::log::Level::DEBUG, format_args!($($message)+)) };
}

#[macro_export]
macro_rules! info {
    ($($message:tt)+) => { $crate::log::line($crate::log::Level::INFO, format_args!($($message)+)) };
}

#[macro_export]
macro_rules! warn {
    ($($message:tt)+) => { $crate::log::line($crate::log::Level::WARN, format_args!($($message)+)) };
}

#[macro_export]
macro_rules! error {
    ($($message:tt)+) => { $crate::log::line($crate::log::Level::ERROR, format_args!($($message)+)) };
}
