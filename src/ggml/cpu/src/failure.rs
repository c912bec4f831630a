//! How an operator fails its graph. It unwinds to the executor, which logs the cause.

use std::any::Any;
use std::panic::resume_unwind;

use ggml_abi::{Tensor, ggml_status};
use ggml_backend::error;
use ggml_backend::exception::Exception;

pub enum Failure {
    /// Working memory of this many bytes cannot be had.
    OutOfMemory(usize),
    /// An operand names a row that is not there.
    BadIndex { index: i64, limit: usize },
}

impl Failure {
    /// Unlike a panic, this prints nothing.
    #[cold]
    pub fn raise(self) -> ! {
        resume_unwind(Box::new(self))
    }
}

#[inline]
pub fn checked_index(index: i64, limit: usize) -> usize {
    if (0..limit as i64).contains(&index) { index as usize } else { Failure::BadIndex { index, limit }.raise() }
}

/// Logs a [`Failure`], a callback's exception or a panic.
#[cold]
pub fn report(node: Tensor, cause: &(dyn Any + Send)) -> ggml_status {
    match cause.downcast_ref() {
        Some(Failure::OutOfMemory(bytes)) => {
            error!("cannot allocate {bytes} bytes to compute {node:?}");
            return ggml_status::ALLOC_FAILED;
        }
        Some(Failure::BadIndex { index, limit }) => {
            error!("cannot compute {node:?}: index {index} is not below {limit}")
        }
        None => {
            let exception = cause.downcast_ref().map(Exception::to_string);
            let message =
                exception.as_ref().or(cause.downcast_ref()).map(String::as_str).or(cause.downcast_ref().copied());
            error!("cannot compute {node:?}: {}", message.unwrap_or("unknown cause"));
        }
    }
    ggml_status::FAILED
}
