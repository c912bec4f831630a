//! `ggml-vulkan.h`.

use std::ffi::{c_char, c_int};
use std::sync::LazyLock;

use ggml_abi::ggml_guid;
use ggml_backend::{Backend, BufferType, Device, Owned, Registration};
use ggml_gpu::plugin;

static GUID: ggml_guid = *b"guanaco: Vulkan ";

fn device(index: impl TryInto<usize>) -> Option<Device> {
    ggml_backend_vk_reg().device(index.try_into().ok()?)
}

/// The registration of the Vulkan devices. It is empty without a loader or a driver.
#[unsafe(no_mangle)]
pub extern "C" fn ggml_backend_vk_reg() -> Registration {
    static REGISTRATION: LazyLock<Registration> = LazyLock::new(|| {
        plugin::share_log();
        ggml_gpu::registration(c"Vulkan", &GUID, crate::instance::adapters)
    });
    *REGISTRATION
}

/// Starts a backend on a device, or returns NULL.
#[unsafe(no_mangle)]
pub extern "C" fn ggml_backend_vk_init(dev_num: usize) -> Option<Backend> {
    device(dev_num)?.init(None).map(Owned::release)
}

#[unsafe(no_mangle)]
pub extern "C" fn ggml_backend_is_vk(backend: Option<Backend>) -> bool {
    plugin::has_guid(backend, &GUID)
}

#[unsafe(no_mangle)]
pub extern "C" fn ggml_backend_vk_get_device_count() -> c_int {
    ggml_backend_vk_reg().device_count() as c_int
}

/// Writes the device's name, cut to fit. It is empty if there is no such device.
///
/// # Safety
/// `description` must have room for `description_size` bytes.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ggml_backend_vk_get_device_description(
    device: c_int,
    description: *mut c_char,
    description_size: usize,
) {
    // SAFETY: the caller gives room for `description_size` bytes.
    unsafe { plugin::describe(self::device(device), description, description_size) }
}

/// Stores the device's free and total bytes, or zeros if there is no such device.
#[unsafe(no_mangle)]
pub extern "C" fn ggml_backend_vk_get_device_memory(
    device: c_int,
    free: Option<&mut usize>,
    total: Option<&mut usize>,
) {
    plugin::report_memory(self::device(device), free, total);
}

/// A device's own memory, or NULL if there is no such device.
#[unsafe(no_mangle)]
pub extern "C" fn ggml_backend_vk_buffer_type(dev_num: usize) -> Option<BufferType> {
    device(dev_num).map(Device::buffer_type)
}

/// Host memory that the first device copies from and to without staging, or NULL if there is no device.
#[unsafe(no_mangle)]
pub extern "C" fn ggml_backend_vk_host_buffer_type() -> Option<BufferType> {
    device(0)?.host_buffer_type()
}
