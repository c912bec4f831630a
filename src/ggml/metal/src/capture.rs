//! Traces for Xcode's debugger.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::{env, process};

use ggml_backend::{info, warn};
use objc2::rc::{Retained, autoreleasepool};
use objc2_foundation::{NSString, NSURL};
use objc2_metal::{MTLCaptureDescriptor, MTLCaptureDestination, MTLCaptureManager, MTLCommandQueue};

use crate::Object;

/// Starts to trace a queue into a new file of the temporary folder.
pub fn start(queue: &Object<dyn MTLCommandQueue>) -> Option<Retained<MTLCaptureManager>> {
    static COUNT: AtomicUsize = AtomicUsize::new(0);
    let name = format!("guanaco-{}-{}.gputrace", process::id(), COUNT.fetch_add(1, Ordering::Relaxed));
    let path = env::temp_dir().join(name).display().to_string();
    autoreleasepool(|_| {
        let descriptor = MTLCaptureDescriptor::new();
        descriptor.set_capture_command_queue(queue);
        descriptor.setDestination(MTLCaptureDestination::GPUTraceDocument);
        descriptor.setOutputURL(Some(&NSURL::fileURLWithPath(&NSString::from_str(&path))));
        // SAFETY: there is always one, and it may be used from any thread.
        let manager = unsafe { MTLCaptureManager::sharedCaptureManager() };
        let outcome = manager.startCaptureWithDescriptor_error(&descriptor);
        outcome
            .inspect_err(|cause| warn!("cannot trace the GPU, for which MTL_CAPTURE_ENABLED must be 1: {cause}"))
            .ok()?;
        info!("tracing the GPU into {path}");
        Some(manager)
    })
}
