//! The Vulkan backend: a driver for `ggml-gpu`, on Vulkan 1.3.
//!
//! Kernels reach memory by device addresses, so there are no descriptors, and no binding limits a tensor's size.

mod adapter;
mod capi;
mod coopmat;
mod device;
mod instance;
mod memory;
mod pipeline;
mod queue;
mod recording;

use ash::vk;
use ggml_gpu::driver::{Error, Result};

/// What libggml calls when it loads the plug-in.
#[unsafe(no_mangle)]
extern "C" fn ggml_backend_init() -> Option<ggml_backend::Registration> {
    ggml_gpu::plugin::if_it_has_devices(capi::ggml_backend_vk_reg())
}

trait Checked<T> {
    fn checked(self) -> Result<T>;
}

impl<T> Checked<T> for ash::prelude::VkResult<T> {
    fn checked(self) -> Result<T> {
        self.map_err(|code| match code {
            vk::Result::ERROR_OUT_OF_DEVICE_MEMORY | vk::Result::ERROR_OUT_OF_HOST_MEMORY => Error::OutOfMemory,
            vk::Result::ERROR_DEVICE_LOST => Error::Lost(format!("{code:?}")),
            _ => Error::Other(format!("Vulkan answered {code:?}")),
        })
    }
}
