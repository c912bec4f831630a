//! Finding the GPU.

use std::ffi::CString;

use ggml_backend::warn;
use ggml_gpu::driver::{Adapter, Properties, Result};
use objc2::rc::autoreleasepool;
use objc2_foundation::NSProcessInfo;
use objc2_metal::{MTLCopyAllDevices, MTLDevice, MTLGPUFamily};

use crate::Object;
use crate::device::Device;
use crate::language::LIMITS;

pub struct PhysicalDevice {
    raw: Object<dyn MTLDevice>,
    properties: Properties,
}

pub fn adapters() -> Vec<PhysicalDevice> {
    // Apple's driver reads this when it starts. Without it, it ends a kernel that keeps the display waiting.
    // SAFETY: both are C strings, and macOS locks the environment. A value that the user has set stays.
    unsafe { libc::setenv(c"AGX_RELAX_CDM_CTXSTORE_TIMEOUT".as_ptr(), c"1".as_ptr(), 0) };
    autoreleasepool(|_| MTLCopyAllDevices().into_iter().filter_map(PhysicalDevice::new).collect())
}

impl PhysicalDevice {
    fn new(raw: Object<dyn MTLDevice>) -> Option<Self> {
        let name = raw.name().to_string();
        // The first brings SIMD-group matrices, and the second GPU addresses.
        if !raw.supportsFamily(MTLGPUFamily::Apple7) || !raw.supportsFamily(MTLGPUFamily::Metal3) {
            warn!("Metal is not used on {name}: the kernels need Apple silicon and macOS 13");
            return None;
        }
        let properties = Properties {
            description: CString::new(name).unwrap_or_default(),
            // The driver and the compiler are part of the system.
            driver: NSProcessInfo::processInfo().operatingSystemVersionString().to_string(),
            pci_address: None,
            // It is, but programs that are written for llama.cpp look for Metal among the others.
            is_integrated: false,
            maps_files: true,
            max_allocation: raw.maxBufferLength(),
            limits: LIMITS,
        };
        Some(Self { raw, properties })
    }
}

impl Adapter for PhysicalDevice {
    type Gpu = Device;

    fn properties(&self) -> &Properties {
        &self.properties
    }

    fn memory(&self) -> (usize, usize) {
        let total = self.raw.recommendedMaxWorkingSetSize() as usize;
        (total.saturating_sub(self.raw.currentAllocatedSize()), total)
    }

    fn open(&self) -> Result<Device> {
        Ok(Device { raw: self.raw.clone(), buffers: Default::default() })
    }

    /// Pinning gains nothing in unified memory.
    fn offers_pinned_memory(&self) -> bool {
        false
    }
}
