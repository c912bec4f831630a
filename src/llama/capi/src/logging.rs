//! Sends what libllama's crates write with the `log` macros to the program's callback, a line at a time.

use std::ffi::{CStr, CString, c_char, c_void};
use std::io::{self, Write};
use std::sync::{Mutex, Once, PoisonError};
use std::{panic, ptr};

use ggml_abi::{CEnum, ggml_log_callback, ggml_log_level};
use ggml_client::{Callback, MayThrow, catch, sys};
use log::{Level, LevelFilter, Metadata, Record};

type Sink = Callback<unsafe extern "C" fn(CEnum<ggml_log_level>, *const c_char, *mut c_void)>;

static SINK: Mutex<Sink> = Mutex::new(Sink::NONE);

unsafe extern "C" fn to_stderr(_: CEnum<ggml_log_level>, text: *const c_char, _: *mut c_void) {
    if !text.is_null() {
        // SAFETY: a log line is a C string.
        let _ = io::stderr().write_all(unsafe { CStr::from_ptr(text) }.to_bytes());
    }
}

fn sink() -> (unsafe extern "C" fn(CEnum<ggml_log_level>, *const c_char, *mut c_void), *mut c_void) {
    let (function, data) = SINK.lock().unwrap_or_else(PoisonError::into_inner).parts();
    (function.unwrap_or(to_stderr), data)
}

/// Logs text as it is, with no newline added.
pub(crate) fn write(level: ggml_log_level, text: &str) {
    let text = CString::new(text.replace('\0', "\\0")).unwrap_or_default();
    let (function, data) = sink();
    // A line that cannot be logged is dropped, as there is nowhere to report that.
    // SAFETY: the program gave this function with this pointer.
    let _ = catch(|| unsafe { function.may_throw()(level.into(), text.as_ptr(), data) });
}

struct Logger;

impl log::Log for Logger {
    fn enabled(&self, metadata: &Metadata<'_>) -> bool {
        metadata.target().starts_with("llama")
    }

    fn log(&self, record: &Record<'_>) {
        let level = match record.level() {
            Level::Error => ggml_log_level::ERROR,
            Level::Warn => ggml_log_level::WARN,
            Level::Info => ggml_log_level::INFO,
            Level::Debug | Level::Trace => ggml_log_level::DEBUG,
        };
        if self.enabled(record.metadata()) {
            write(level, &format!("{}\n", record.args()));
        }
    }

    fn flush(&self) {}
}

/// The library has its own copy of Rust's runtime, so neither setting touches the program.
pub(crate) fn install() {
    static ONCE: Once = Once::new();
    ONCE.call_once(|| {
        if log::set_logger(&Logger).is_ok() {
            log::set_max_level(LevelFilter::Debug);
            panic::set_hook(Box::new(|panic| log::error!("libllama {panic}")));
        }
    });
}

/// Sends the log lines of libllama and ggml to `log_callback`, or with NULL to standard error.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn llama_log_set(log_callback: ggml_log_callback, user_data: *mut c_void) {
    // SAFETY: the caller gave this function with this pointer, for any thread.
    unsafe {
        sys::ggml_log_set(log_callback, user_data);
        let data = if log_callback.is_some() { user_data } else { ptr::null_mut() };
        *SINK.lock().unwrap_or_else(PoisonError::into_inner) = Sink::new(log_callback, data);
    }
}

/// The function that gets log lines, which is never NULL, and its pointer.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn llama_log_get(log_callback: *mut ggml_log_callback, user_data: *mut *mut c_void) {
    let (function, data) = sink();
    if !log_callback.is_null() && !user_data.is_null() {
        // SAFETY: neither pointer is null, so each points to a variable of its type.
        unsafe { (*log_callback, *user_data) = (Some(function), data) };
    }
}
