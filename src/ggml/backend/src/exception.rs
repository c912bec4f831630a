//! What libggml does with a C++ exception from a callback or a backend.
//!
//! A call that has a failure value logs the exception and gives that value. Any other lets it pass to its caller, as
//! llama.cpp's does, since to return would claim that, say, a tensor had been read.

use ggml_abi::ggml_status;
pub use ggml_exception::{Exception, MayThrow, catch, throw};

use crate::{Status, error};

/// `None`, after a line in the log, if `body` throws. `what` completes "cannot".
pub fn catch_logged<T>(what: &str, body: impl FnOnce() -> T) -> Option<T> {
    catch(body).inspect_err(|exception| error!("cannot {what}: {exception}")).ok()
}

/// The same for a body that gives a status.
pub fn catch_status(what: &str, body: impl FnOnce() -> Status) -> Status {
    catch(body).unwrap_or_else(|exception| {
        error!("cannot {what}: {exception}");
        Err(if exception.is_out_of_memory { ggml_status::ALLOC_FAILED } else { ggml_status::FAILED })
    })
}
