//! Versions, logging, clocks and the settings of threads.

use ::ggml_backend::log;
use libc::FILE;

use crate::prelude::*;

/// The release of ggml whose interface this library has.
#[export]
pub extern "C" fn ggml_version() -> *const c_char {
    c"1.0.0".as_ptr()
}

/// The release of this library.
#[export]
pub extern "C" fn ggml_commit() -> *const c_char {
    concat!("guanaco-", env!("CARGO_PKG_VERSION"), "\0").as_ptr().cast()
}

/// Sends the message of a fatal error to `callback`, or to stderr for NULL. Returns the callback before.
#[export]
pub unsafe extern "C" fn ggml_set_abort_callback(callback: ggml_abort_callback_t) -> ggml_abort_callback_t {
    // SAFETY: the callback has its C type, and any thread may call it.
    unsafe { ::ggml_backend::abort::set_callback(callback) }
}

/// Sends the log to `log_callback`, which any thread may call, or to stderr for NULL.
#[export]
pub unsafe extern "C" fn ggml_log_set(log_callback: ggml_log_callback, user_data: *mut c_void) {
    // SAFETY: the header demands a callback that any thread may call with `user_data`.
    unsafe { log::set_callback(log_callback, user_data) }
}

/// Where the log goes.
#[export]
pub extern "C" fn ggml_log_get(log_callback: Out<ggml_log_callback>, user_data: Out<*mut c_void>) {
    let (callback, data) = log::callback();
    store(log_callback, callback);
    store(user_data, data);
}

/// The status in words.
#[export]
pub extern "C" fn ggml_status_to_string(status: CEnum<ggml_status>) -> *const c_char {
    let text = match status.get() {
        Some(ggml_status::SUCCESS) => c"success",
        Some(ggml_status::ABORTED) => c"stopped by the abort callback",
        Some(ggml_status::FAILED) => c"the operation failed",
        Some(ggml_status::ALLOC_FAILED) => c"not enough memory",
        None => c"unknown status",
    };
    text.as_ptr()
}

/// Whether two GUIDs are equal.
#[export]
pub unsafe extern "C" fn ggml_guid_matches(guid_a: ggml_guid_t, guid_b: ggml_guid_t) -> bool {
    // SAFETY: each is null or valid.
    unsafe { guid_a.as_ref().is_some_and(|guid| Some(guid) == guid_b.as_ref()) }
}

/// `fopen` for a name in UTF-8.
#[export]
pub extern "C" fn ggml_fopen(fname: Arg<Text>, mode: Arg<Text>) -> *mut FILE {
    // SAFETY: both are C strings.
    unsafe { libc::fopen(fname.c_str().as_ptr(), mode.c_str().as_ptr()) }
}

/// Does nothing: the clocks are always ready.
#[export]
pub extern "C" fn ggml_time_init() {}

/// A monotonic clock, in milliseconds.
#[export]
pub extern "C" fn ggml_time_ms() -> i64 {
    ggml_time_us() / 1000
}

/// A monotonic clock, in microseconds.
#[export]
pub extern "C" fn ggml_time_us() -> i64 {
    ggml_os::monotonic_time().as_micros() as i64
}

/// The processor time that the process has used.
#[export]
pub extern "C" fn ggml_cycles() -> i64 {
    ggml_os::processor_time().as_micros() as i64
}

/// The unit of `ggml_cycles`.
#[export]
pub extern "C" fn ggml_cycles_per_ms() -> i64 {
    1000
}

/// Settings for this many threads, with normal priority, on any CPU.
#[export]
pub extern "C" fn ggml_threadpool_params_default(n_threads: c_int) -> ggml_threadpool_params {
    ggml_threadpool_params::new(n_threads)
}

/// Stores `ggml_threadpool_params_default` in `p`.
#[export]
pub extern "C" fn ggml_threadpool_params_init(p: Out<ggml_threadpool_params>, n_threads: c_int) {
    store(p, ggml_threadpool_params::new(n_threads));
}

/// Whether one pool can serve for both settings.
#[export]
pub extern "C" fn ggml_threadpool_params_match(
    p0: Arg<&ggml_threadpool_params>,
    p1: Arg<&ggml_threadpool_params>,
) -> bool {
    let essence = |p: &ggml_threadpool_params| (p.n_threads, p.prio, p.poll, p.strict_cpu, p.cpumask);
    essence(&p0) == essence(&p1)
}
