//! Learning that a device has failed.
//!
//! In ggml's interface a read, a write, a copy and a wait return nothing. So every registration that this crate
//! implements offers two more functions through `get_proc_address`, which a caller asks before it trusts a transfer.
//! A backend that lacks them, as llama.cpp's do, throws or ends the process when a transfer fails.
//!
//! ```c
//! bool guanaco_backend_has_failed(ggml_backend_t backend);
//! enum ggml_status guanaco_buffer_synchronize(ggml_backend_buffer_t buffer);
//! ```
//!
//! To take part, implement [`BackendImpl::has_failed`](crate::implement::BackendImpl::has_failed) and
//! [`BufferImpl::synchronize`](crate::implement::BufferImpl::synchronize).

use std::ffi::{CStr, c_void};

use ggml_abi::{CEnum, field, ggml_status};

use crate::handles::status;
use crate::implement::raw_status;
use crate::{Backend, Buffer, Device, Status};

const BACKEND_HAS_FAILED: &CStr = c"guanaco_backend_has_failed";
const BUFFER_SYNCHRONIZE: &CStr = c"guanaco_buffer_synchronize";

type BackendHasFailed = extern "C" fn(Backend) -> bool;
type BufferSynchronize = extern "C" fn(Buffer) -> CEnum<ggml_status>;

extern "C" fn backend_has_failed(backend: Backend) -> bool {
    backend.implementation().is_some_and(|backend| backend.has_failed())
}

extern "C" fn buffer_synchronize(buffer: Buffer) -> CEnum<ggml_status> {
    raw_status(buffer.implementation().map_or(Ok(()), |buffer| buffer.synchronize()))
}

/// One of the two functions, by its name.
pub(crate) fn procedure(name: &CStr) -> Option<*mut c_void> {
    if name == BACKEND_HAS_FAILED {
        Some(backend_has_failed as BackendHasFailed as *mut c_void)
    } else if name == BUFFER_SYNCHRONIZE {
        Some(buffer_synchronize as BufferSynchronize as *mut c_void)
    } else {
        None
    }
}

/// A plug-in has its own copy of this crate, so its objects are reached only through its registration.
fn find(device: Option<Device>, name: &CStr) -> Option<*mut c_void> {
    Some(device?.registration()?.procedure(name)).filter(|function| !function.is_null())
}

impl Backend {
    /// Whether any work or transfer that has been waited for was lost. This does not wait, and once true stays so.
    pub fn has_failed(self) -> bool {
        // SAFETY: a valid backend's device is valid or null.
        let device = unsafe { Device::from_raw(field!(self.device)) };
        let Some(function) = find(device, BACKEND_HAS_FAILED) else { return false };
        // SAFETY: the procedure of that name has this type.
        let has_failed = unsafe { std::mem::transmute::<*mut c_void, BackendHasFailed>(function) };
        has_failed(self)
    }

    /// [`has_failed`](Self::has_failed) as a status.
    pub fn status(self) -> Status {
        if self.has_failed() { Err(ggml_status::FAILED) } else { Ok(()) }
    }
}

impl Buffer {
    /// Waits until what was written or copied to the buffer has arrived. Fails if that, or any read, was lost.
    pub fn synchronize(self) -> Status {
        if let Some(parts) = self.parts() {
            return parts.iter().try_for_each(|part| part.synchronize());
        }
        let Some(function) = find(self.buffer_type().device(), BUFFER_SYNCHRONIZE) else { return Ok(()) };
        // SAFETY: the procedure of that name has this type.
        let synchronize = unsafe { std::mem::transmute::<*mut c_void, BufferSynchronize>(function) };
        status(synchronize(self))
    }
}
