//! `ggml-metal.h`.

use std::ffi::{c_int, c_void};
use std::sync::LazyLock;

use ggml_abi::{ggml_abort_callback, ggml_guid};
use ggml_backend::{Backend, Owned, Registration};
use ggml_gpu::{plugin, with_queue};
use objc2_metal::{MTLDevice, MTLGPUFamily};

use crate::device::Device;

static GUID: ggml_guid = *b"guanaco: Metal  ";

/// The registration of the Metal devices. It is empty except on Apple silicon.
#[unsafe(no_mangle)]
pub extern "C" fn ggml_backend_metal_reg() -> Registration {
    static REGISTRATION: LazyLock<Registration> = LazyLock::new(|| {
        plugin::share_log();
        ggml_gpu::registration(c"MTL", &GUID, crate::adapter::adapters)
    });
    *REGISTRATION
}

/// Starts a backend on the first device, or returns NULL.
#[unsafe(no_mangle)]
pub extern "C" fn ggml_backend_metal_init() -> Option<Backend> {
    ggml_backend_metal_reg().device(0)?.init(None).map(Owned::release)
}

#[unsafe(no_mangle)]
pub extern "C" fn ggml_backend_is_metal(backend: Option<Backend>) -> bool {
    plugin::has_guid(backend, &GUID)
}

/// The callback is asked before each graph. If it returns true, the graph is not computed and its status is
/// `GGML_STATUS_ABORTED`.
///
/// # Safety
/// The callback must take `user_data` on any thread that computes, and must not use the backend.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ggml_backend_metal_set_abort_callback(
    backend: Option<Backend>,
    abort_callback: ggml_abort_callback,
    user_data: *mut c_void,
) {
    with_queue::<Device, _>(backend, |queue| {
        queue.abort_callback = abort_callback;
        queue.abort_data = user_data;
    });
}

/// Whether the GPU is of one of Apple's families, such as 7 for the M1's.
#[unsafe(no_mangle)]
pub extern "C" fn ggml_backend_metal_supports_family(backend: Option<Backend>, family: c_int) -> bool {
    let number = MTLGPUFamily(MTLGPUFamily::Apple1.0 + family as isize - 1);
    with_queue::<Device, _>(backend, |queue| queue.device.raw.supportsFamily(number)).unwrap_or(false)
}

/// Traces the next graph for Xcode, into a file that the log names. `MTL_CAPTURE_ENABLED` must be 1.
#[unsafe(no_mangle)]
pub extern "C" fn ggml_backend_metal_capture_next_compute(backend: Option<Backend>) {
    with_queue::<Device, _>(backend, |queue| queue.captures_next_run = true);
}
