//! What libggml does with a C++ exception from a callback or a backend, and with a panic of its own.
//!
//! A call that has a failure value logs either, and gives that value. Any other lets an exception pass to its caller,
//! as llama.cpp's does, since to return would claim that, say, a tensor had been read. A panic in such a call goes to
//! the abort callback: see [`PanicGuard`](crate::abort::PanicGuard).

use std::panic::{self, AssertUnwindSafe};

use ggml_abi::ggml_status;
pub use ggml_exception::{Exception, MayThrow, always_unwinding, catch, throw};

use crate::{Status, error};

/// Logs an exception or a panic of `body`, and gives the status for it. `what` completes "cannot".
fn catch_failure<T>(what: &str, body: impl FnOnce() -> T) -> Result<T, ggml_status> {
    match panic::catch_unwind(AssertUnwindSafe(|| catch(body))) {
        Ok(Ok(value)) => Ok(value),
        Ok(Err(exception)) => {
            error!("cannot {what}: {exception}");
            Err(if exception.is_out_of_memory { ggml_status::ALLOC_FAILED } else { ggml_status::FAILED })
        }
        Err(payload) => {
            let cause = payload.downcast_ref::<String>().map(String::as_str).or(payload.downcast_ref().copied());
            error!("cannot {what}: libggml panicked: {}", cause.unwrap_or("the cause is on stderr"));
            Err(ggml_status::FAILED)
        }
    }
}

/// `None`, after a line in the log, if `body` throws or panics. `what` completes "cannot".
pub fn catch_logged<T>(what: &str, body: impl FnOnce() -> T) -> Option<T> {
    catch_failure(what, body).ok()
}

/// The same for a body that gives a status.
pub fn catch_status(what: &str, body: impl FnOnce() -> Status) -> Status {
    catch_failure(what, body)?
}
