//! Keeping a buffer wired between graphs. Otherwise macOS may wire a model's pages anew for each.

use objc2::available;
use objc2::rc::autoreleasepool;
use objc2::runtime::ProtocolObject;
use objc2_metal::{MTLBuffer, MTLDevice, MTLResidencySet, MTLResidencySetDescriptor};

use crate::Object;

/// A residency set of one buffer. No queue holds it, so a graph still needs only the buffers that it names.
pub struct Residency(Object<dyn MTLResidencySet>);

// SAFETY: only its owner uses the set, to make it and to drop it.
unsafe impl Send for Residency {}
// SAFETY: nothing can be done through a shared reference.
unsafe impl Sync for Residency {}

impl Residency {
    /// `None` before macOS 15, or if Metal refuses. The buffer works without one.
    pub fn request(device: &Object<dyn MTLDevice>, buffer: &Object<dyn MTLBuffer>) -> Option<Self> {
        if !available!(macos = 15.0) {
            return None;
        }
        autoreleasepool(|_| {
            let set = device.newResidencySetWithDescriptor_error(&MTLResidencySetDescriptor::new()).ok()?;
            set.addAllocation(ProtocolObject::from_ref(&**buffer));
            set.commit();
            set.requestResidency();
            Some(Self(set))
        })
    }
}

impl Drop for Residency {
    fn drop(&mut self) {
        autoreleasepool(|_| {
            self.0.endResidency();
            self.0.removeAllAllocations();
            self.0.commit();
        });
    }
}
