//! What the C functions of the plug-ins have in common.

use std::ffi::{c_char, c_void};

use ggml_abi::{CEnum, ggml_guid};
use ggml_backend::log::{self, Level};
use ggml_backend::{Backend, Device, Registration};

unsafe extern "C" {
    fn ggml_log_internal(level: CEnum<Level>, format: *const c_char, ...);
}

/// A plug-in has its own copy of the log. This sends that on to libggml's.
#[inline]
pub fn share_log() {
    unsafe extern "C" fn forward(level: CEnum<Level>, text: *const c_char, _: *mut c_void) {
        // SAFETY: the format takes one C string, which the log passes.
        unsafe { ggml_log_internal(level, c"%s".as_ptr(), text) }
    }
    // SAFETY: libggml's log may be written from any thread.
    unsafe { log::set_callback(Some(forward), std::ptr::null_mut()) }
}

/// What `ggml_backend_init` returns. Programs take a registered backend for one that computes: llama-bench names it.
pub fn if_it_has_devices(registration: Registration) -> Option<Registration> {
    (registration.device_count() > 0).then_some(registration)
}

pub fn has_guid(backend: Option<Backend>, guid: &ggml_guid) -> bool {
    // SAFETY: a backend's guid is null or lasts as long as it does.
    backend.is_some_and(|backend| unsafe { backend.guid().as_ref() } == Some(guid))
}

/// Writes a device's description as a C string, cut to fit. It is empty for no device.
///
/// # Safety
/// `text` must be null or have room for `size` bytes.
pub unsafe fn describe(device: Option<Device>, text: *mut c_char, size: usize) {
    let description = device.as_ref().map_or(&[][..], |device| device.description().to_bytes());
    if size > 0 && !text.is_null() {
        let len = description.len().min(size - 1);
        // SAFETY: the caller gives room for `size` bytes, and `len` is less.
        unsafe {
            text.copy_from_nonoverlapping(description.as_ptr().cast(), len);
            text.add(len).write(0);
        }
    }
}

/// Stores a device's free and total bytes, or zeros for no device.
pub fn report_memory(device: Option<Device>, free: Option<&mut usize>, total: Option<&mut usize>) {
    let (free_bytes, total_bytes) = device.map_or((0, 0), Device::memory);
    if let Some(free) = free {
        *free = free_bytes;
    }
    if let Some(total) = total {
        *total = total_bytes;
    }
}

/// Whether an environment variable is set to anything but 0.
pub fn is_set(variable: &str) -> bool {
    std::env::var_os(variable).is_some_and(|value| !value.is_empty() && value != "0")
}
