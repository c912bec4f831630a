//! The CUDA backend: a driver for `ggml-gpu`, on CUDA's driver API and NVRTC. Both are loaded at run time.

mod adapter;
mod capi;
mod context;
mod device;
mod memory;
mod nvrtc;
mod queue;
mod recording;

/// What libggml calls when it loads the plug-in.
#[unsafe(no_mangle)]
extern "C" fn ggml_backend_init() -> Option<ggml_backend::Registration> {
    ggml_gpu::plugin::if_it_has_devices(capi::ggml_backend_cuda_reg())
}
