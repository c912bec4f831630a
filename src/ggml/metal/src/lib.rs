//! The Metal backend: a driver for `ggml-gpu`, on Metal 3 and Apple silicon. Off macOS this crate is empty.
//!
//! Kernels reach memory by GPU addresses. All of it is shared with the host, so mapped weights are not copied.
#![cfg(target_os = "macos")]

mod adapter;
mod capi;
mod capture;
mod device;
mod failure;
mod language;
mod memory;
mod queue;
mod residency;

use objc2::rc::Retained;
use objc2::runtime::ProtocolObject;

type Object<P> = Retained<ProtocolObject<P>>;

/// What libggml calls when it loads the plug-in.
#[unsafe(no_mangle)]
extern "C" fn ggml_backend_init() -> Option<ggml_backend::Registration> {
    ggml_gpu::plugin::if_it_has_devices(capi::ggml_backend_metal_reg())
}
