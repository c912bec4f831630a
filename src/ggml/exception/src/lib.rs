//! C++ exceptions, which a program's callbacks and llama.cpp's libggml and backends may throw.
//!
//! One may unwind through Rust frames, whose destructors run, if the call that throws has the type `extern "C-unwind"`:
//! see [`MayThrow`]. It ends the process if it reaches an `extern "C"` function or `catch_unwind`, so [`catch`] must
//! come first.

use std::ffi::{CStr, CString, c_char, c_void};
use std::panic::{self, AssertUnwindSafe};
use std::{fmt, mem};

unsafe extern "C-unwind" {
    fn guanaco_try(
        body: unsafe extern "C-unwind" fn(*mut c_void),
        caught: unsafe extern "C" fn(*mut c_void, *const c_char, bool),
        state: *mut c_void,
    );
    fn guanaco_rethrow(body: unsafe extern "C-unwind" fn(*mut c_void), state: *mut c_void);
    fn guanaco_throw(message: *const c_char) -> !;
}

/// What is kept of an exception that was caught.
#[derive(Clone, Debug)]
pub struct Exception {
    pub message: String,
    /// Whether it was a `std::bad_alloc`.
    pub is_out_of_memory: bool,
}

impl fmt::Display for Exception {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "a C++ exception was thrown: {}", self.message)
    }
}

impl std::error::Error for Exception {}

impl Exception {
    /// Goes on unwinding, now as a panic that prints nothing, for [`catch_raised`] or `catch_unwind` to stop.
    #[cold]
    pub fn raise(self) -> ! {
        panic::resume_unwind(Box::new(self))
    }
}

/// A closure on its way through C++, and its result on the way back.
struct Call<T, F> {
    body: Option<F>,
    outcome: Option<Result<T, Exception>>,
}

impl<T, F: FnOnce() -> T> Call<T, F> {
    unsafe extern "C-unwind" fn run(call: *mut c_void) {
        // SAFETY: the C++ function passes on its pointer to a `Call` of this type, which nothing else uses meanwhile.
        let call = unsafe { &mut *call.cast::<Self>() };
        call.outcome = call.body.take().map(|body| Ok(body()));
    }

    unsafe extern "C" fn caught(call: *mut c_void, message: *const c_char, is_out_of_memory: bool) {
        // SAFETY: `what()` gives a C string that lasts as long as its exception.
        let message = unsafe { CStr::from_ptr(message) }.to_string_lossy().into_owned();
        // SAFETY: it is the pointer that `run` got, and `run` has ended.
        unsafe { (*call.cast::<Self>()).outcome = Some(Err(Exception { message, is_out_of_memory })) };
    }
}

/// Runs `body` in a C++ `try` block. A panic passes the block, unless the program is handling an exception of its own:
/// then C++ ends the process.
pub fn catch<T, F: FnOnce() -> T>(body: F) -> Result<T, Exception> {
    let mut call = Call { body: Some(body), outcome: None };
    // SAFETY: both functions are for a `Call` of this type.
    unsafe { guanaco_try(Call::<T, F>::run, Call::<T, F>::caught, (&raw mut call).cast()) };
    call.outcome.expect("the body either returned or threw")
}

/// Runs `body` in a `try` block that rethrows everything. Its destructors then run on a panic even if the caller is C:
/// without a handler somewhere, the unwinder ends the process before it has run any.
#[inline]
pub fn always_unwinding<T, F: FnOnce() -> T>(body: F) -> T {
    let mut call = Call { body: Some(body), outcome: None };
    // SAFETY: the function is for a `Call` of this type.
    unsafe { guanaco_rethrow(Call::<T, F>::run, (&raw mut call).cast()) };
    call.outcome.and_then(Result::ok).expect("the body returned")
}

/// Runs `body`, and gives back an exception that it [raised](Exception::raise). Any other panic goes on.
pub fn catch_raised<T>(body: impl FnOnce() -> T) -> Result<T, Exception> {
    panic::catch_unwind(AssertUnwindSafe(body))
        .map_err(|payload| *payload.downcast().unwrap_or_else(|other| panic::resume_unwind(other)))
}

/// Throws a `std::runtime_error`.
#[cold]
pub fn throw(message: &str) -> ! {
    let message = CString::new(message).unwrap_or_default();
    // SAFETY: it is a C string, which the exception copies.
    unsafe { guanaco_throw(message.as_ptr()) }
}

/// A pointer to a C function, which Rust assumes never to unwind.
pub trait MayThrow {
    type Unwinding;

    /// The same function, to be called without that assumption.
    fn may_throw(self) -> Self::Unwinding;
}

macro_rules! implement_may_throw {
    ($(($($argument:ident)*))+) => {$(
        impl<R, $($argument),*> MayThrow for unsafe extern "C" fn($($argument),*) -> R {
            type Unwinding = unsafe extern "C-unwind" fn($($argument),*) -> R;

            #[inline]
            fn may_throw(self) -> Self::Unwinding {
                // SAFETY: a "C" function may be called through a "C-unwind" pointer of the same signature.
                unsafe { mem::transmute::<Self, Self::Unwinding>(self) }
            }
        }
    )+};
}

implement_may_throw! {
    () (A) (A B) (A B C) (A B C D) (A B C D E) (A B C D E F) (A B C D E F G) (A B C D E F G H) (A B C D E F G H I)
}

#[cfg(test)]
mod tests {
    use std::sync::Mutex;

    use super::*;

    #[test]
    fn an_exception_releases_locks_and_keeps_its_message() {
        let lock = Mutex::new(());
        let outcome = catch(|| {
            let _held = lock.lock();
            throw("stop")
        });
        assert_eq!(outcome.unwrap_err().message, "stop");
        assert!(lock.try_lock().is_ok());
        assert_eq!(catch(|| 7).unwrap(), 7);
    }

    #[test]
    fn only_a_raised_exception_is_given_back() {
        let exception = catch(|| throw("stop")).unwrap_err();
        assert_eq!(catch_raised(|| exception.raise()).unwrap_err().message, "stop");
        assert!(panic::catch_unwind(|| catch_raised(|| panic!("a bug"))).is_err());
    }
}
