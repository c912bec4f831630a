//! Calling the driver.

use std::ffi::CStr;
use std::mem::MaybeUninit;
use std::ptr;

use ggml_gpu::driver::{Error, Result};

use crate::api::*;

pub fn check(code: CUresult) -> Result {
    use CUresult::*;
    match code {
        CUDA_SUCCESS => Ok(()),
        CUDA_ERROR_OUT_OF_MEMORY => Err(Error::OutOfMemory),
        // After one of these, every call in the context gives it again.
        CUDA_ERROR_ILLEGAL_ADDRESS
        | CUDA_ERROR_MISALIGNED_ADDRESS
        | CUDA_ERROR_INVALID_ADDRESS_SPACE
        | CUDA_ERROR_ILLEGAL_INSTRUCTION
        | CUDA_ERROR_INVALID_PC
        | CUDA_ERROR_HARDWARE_STACK_ERROR
        | CUDA_ERROR_ECC_UNCORRECTABLE
        | CUDA_ERROR_LAUNCH_TIMEOUT
        | CUDA_ERROR_LAUNCH_FAILED => Err(Error::Lost(format!("{code:?}"))),
        _ => {
            let mut text = ptr::null();
            // SAFETY: the call stores null or a C string that lasts.
            let meaning = unsafe {
                cuGetErrorString(code, &mut text);
                (!text.is_null()).then(|| format!(": {}", CStr::from_ptr(text).to_string_lossy()))
            };
            Err(Error::Other(format!("{code:?}{}", meaning.unwrap_or_default())))
        }
    }
}

/// The value that a call stores.
///
/// # Safety
/// The call must store one if it succeeds.
pub unsafe fn output<T>(call: impl FnOnce(*mut T) -> CUresult) -> Result<T> {
    let mut value = MaybeUninit::uninit();
    check(call(value.as_mut_ptr()))?;
    // SAFETY: the call has succeeded, and the caller promises that it then stores a value.
    Ok(unsafe { value.assume_init() })
}

/// An object of the driver's.
pub struct Handle<T>(pub *mut T);

// SAFETY: the driver may be called from any thread. Graphs are the exception, and only one queue uses each.
unsafe impl<T> Send for Handle<T> {}
// SAFETY: the driver locks its objects, except graphs, each of which only one queue uses.
unsafe impl<T> Sync for Handle<T> {}

impl<T> Clone for Handle<T> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<T> Copy for Handle<T> {}

/// A device's primary context, which other libraries in the process share. It is never released.
pub type Context = Handle<CUctx_st>;

impl Context {
    pub fn of(device: CUdevice) -> Result<Self> {
        // SAFETY: the driver checks the device.
        unsafe { output(|context| cuDevicePrimaryCtxRetain(context, device)) }.map(Self)
    }

    /// Makes this the thread's context for a while. The program may have one of its own.
    pub fn enter<T>(self, work: impl FnOnce() -> Result<T>) -> Result<T> {
        // SAFETY: a primary context that has been retained is never released.
        check(unsafe { cuCtxPushCurrent_v2(self.0) })?;
        let outcome = work();
        // SAFETY: the call stores the context that was pushed. It can fail only as the work has.
        let _ = unsafe { output(|popped| cuCtxPopCurrent_v2(popped)) };
        outcome
    }

    pub fn call(self, call: impl FnOnce() -> CUresult) -> Result {
        self.enter(|| check(call()))
    }

    /// Destroys an object. That fails only if the device is lost or the process is ending, and then nothing is left.
    pub fn release(self, call: impl FnOnce() -> CUresult) {
        let _ = self.call(call);
    }
}
