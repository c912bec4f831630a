//! Fatal errors: a broken promise in a call that has no way to fail.

use std::backtrace::Backtrace;
use std::io::Write;
use std::panic::Location;
use std::sync::{Mutex, PoisonError};
use std::{fmt, thread};

use ggml_abi::ggml_abort_callback_t;

static CALLBACK: Mutex<ggml_abort_callback_t> = Mutex::new(None);

/// Sends the message of a fatal error to `callback`, or to stderr for `None`. Returns the callback before.
///
/// # Safety
/// It must be sound to call `callback` with a C string from any thread.
pub unsafe fn set_callback(callback: ggml_abort_callback_t) -> ggml_abort_callback_t {
    std::mem::replace(&mut CALLBACK.lock().unwrap_or_else(PoisonError::into_inner), callback)
}

/// Reports a complete message and ends the process.
#[cold]
pub fn with_message(message: String) -> ! {
    let callback = *CALLBACK.lock().unwrap_or_else(PoisonError::into_inner);
    if let Some(callback) = callback {
        // SAFETY: the promise made to `set_callback`.
        unsafe { callback(crate::log::c_string(message).as_ptr()) }
    } else {
        let _ = writeln!(std::io::stderr(), "{message}");
        print_backtrace();
    }
    std::process::abort()
}

#[cold]
#[track_caller]
pub fn at_caller(message: fmt::Arguments) -> ! {
    let place = Location::caller();
    with_message(format!("{}:{}: {message}", place.file(), place.line()))
}

/// Ends the process through the abort callback if a panic unwinds past it. A C++ exception passes, which it could not
/// through `catch_unwind`.
pub struct PanicGuard {
    function: &'static str,
    /// The function may be called by a destructor, during a panic that is not its own.
    was_panicking: bool,
}

impl PanicGuard {
    #[inline]
    pub fn new(function: &'static str) -> Self {
        Self { function, was_panicking: thread::panicking() }
    }
}

impl Drop for PanicGuard {
    #[inline]
    fn drop(&mut self) {
        if thread::panicking() && !self.was_panicking {
            report_panic(self.function);
        }
    }
}

#[cold]
fn report_panic(function: &str) -> ! {
    with_message(format!("{function} panicked, and has printed the cause on stderr"))
}

/// Prints this thread's stack on stderr, unless `GGML_NO_BACKTRACE` is set.
pub fn print_backtrace() {
    if std::env::var_os("GGML_NO_BACKTRACE").is_none() {
        let _ = writeln!(std::io::stderr(), "{}", Backtrace::force_capture());
    }
}

/// Ends the process through the abort callback, with a `format!` message.
#[macro_export]
macro_rules! abort {
    ($($message:tt)+) => { $crate::abort::at_caller(format_args!($($message)+)) };
}

/// [`abort!`] unless a condition holds. Without a message, the condition's text is the message.
#[macro_export]
macro_rules! require {
    ($condition:expr) => {
        $crate::require!($condition, "GGML_ASSERT({}) failed", stringify!($condition))
    };
    ($condition:expr, $($message:tt)+) => {{
        let holds: bool = $condition;
        if !holds {
            $crate::abort!($($message)+)
        }
    }};
}
