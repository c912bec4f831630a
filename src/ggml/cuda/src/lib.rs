//! The CUDA backend: a driver for `ggml-gpu`, on CUDA's driver API and NVRTC. Both are loaded at run time.

mod adapter;
mod api;
mod capi;
mod context;
mod cublas_lt;
mod device;
mod libraries;
mod memory;
mod nvrtc;
mod queue;
mod recording;
mod tuned;

/// What libggml calls when it loads the plug-in.
#[unsafe(no_mangle)]
extern "C" fn ggml_backend_init() -> Option<ggml_backend::Registration> {
    ggml_gpu::plugin::if_it_has_devices(capi::ggml_backend_cuda_reg())
}
