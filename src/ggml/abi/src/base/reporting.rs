//! Results, log lines and ways to stop.

use std::ffi::{c_char, c_int, c_void};

use crate::CEnum;

/// The exit code of a program that ran to its end.
pub const GGML_EXIT_SUCCESS: c_int = 0;
/// The exit code of a program that an abort callback stopped.
pub const GGML_EXIT_ABORTED: c_int = 1;

/// How a computation or an allocation ended.
/// cbindgen:prefix-with-name
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum ggml_status {
    ALLOC_FAILED = -2,
    FAILED = -1,
    SUCCESS = 0,
    /// The abort callback asked to stop.
    ABORTED = 1,
}

crate::enumeration!(ggml_status: ALLOC_FAILED FAILED SUCCESS ABORTED);

/// How serious a log line is.
/// cbindgen:prefix-with-name
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum ggml_log_level {
    NONE = 0,
    DEBUG = 1,
    INFO = 2,
    WARN = 3,
    ERROR = 4,
    /// More text for the line before.
    CONT = 5,
}

crate::enumeration!(ggml_log_level: NONE DEBUG INFO WARN ERROR CONT);

/// Receives log text, which ends with a newline when the line is complete.
pub type ggml_log_callback =
    Option<unsafe extern "C" fn(level: CEnum<ggml_log_level>, text: *const c_char, user_data: *mut c_void)>;
/// Receives the message of a fatal error. The process aborts when it returns.
pub type ggml_abort_callback_t = Option<unsafe extern "C-unwind" fn(error_message: *const c_char)>;
/// Polled during a computation, which stops when it returns true.
pub type ggml_abort_callback = Option<unsafe extern "C" fn(data: *mut c_void) -> bool>;
