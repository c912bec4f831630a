//! Buffers, which the host and the GPU share.

use std::collections::BTreeMap;
use std::ptr::NonNull;
use std::sync::{Mutex, MutexGuard, PoisonError};

use ggml_gpu::driver::{Error, Memory, Result};
use objc2_metal::{MTLBuffer, MTLDevice, MTLResourceOptions};

use crate::Object;
use crate::device::Device;
use crate::residency::Residency;

const SHARED: MTLResourceOptions = MTLResourceOptions::StorageModeShared;

#[derive(Clone)]
pub struct Buffer {
    pub raw: Object<dyn MTLBuffer>,
    size: usize,
}

// SAFETY: only a buffer's contents change, and queues order that.
unsafe impl Send for Buffer {}
// SAFETY: a shared buffer is only asked for its address and length, which never change.
unsafe impl Sync for Buffer {}

/// A device's buffers, by their GPU addresses.
#[derive(Default)]
pub struct Buffers(Mutex<BTreeMap<u64, Buffer>>);

impl Buffers {
    fn lock(&self) -> MutexGuard<'_, BTreeMap<u64, Buffer>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Those that hold any of these addresses, which are in order.
    pub fn holding(&self, addresses: &[u64]) -> Vec<Buffer> {
        let holds_one = |&(&start, buffer): &(&u64, &Buffer)| {
            let next = addresses.get(addresses.partition_point(|&address| address < start));
            next.is_some_and(|&address| address - start < buffer.size as u64)
        };
        self.lock().iter().filter(holds_one).map(|(_, buffer)| buffer.clone()).collect()
    }
}

pub struct Allocation {
    device: &'static Device,
    _residency: Option<Residency>,
    pub buffer: Buffer,
    address: u64,
    host: usize,
}

impl Allocation {
    pub fn new(device: &'static Device, size: usize) -> Result<Self> {
        Self::make(device, size, || device.raw.newBufferWithLength_options(size, SHARED))
    }

    /// A buffer over the whole pages that hold some memory.
    ///
    /// # Safety
    /// The memory stays valid until the result is dropped.
    pub unsafe fn over(device: &'static Device, bytes: *mut [u8]) -> Result<Self> {
        // SAFETY: the call takes no pointer.
        let page = unsafe { libc::sysconf(libc::_SC_PAGESIZE) } as usize;
        let start = bytes.cast::<std::ffi::c_void>().map_addr(|address| address - address % page);
        let size = (bytes.addr() + bytes.len().max(1)).next_multiple_of(page) - start.addr();
        // SAFETY: each page holds some of the caller's memory. Without a deallocator, Metal does not free it.
        Self::make(device, size, || unsafe {
            device.raw.newBufferWithBytesNoCopy_length_options_deallocator(NonNull::new(start)?, size, SHARED, None)
        })
    }

    fn make(device: &'static Device, size: usize, new: impl FnOnce() -> Option<Object<dyn MTLBuffer>>) -> Result<Self> {
        let largest = device.raw.maxBufferLength();
        if size > largest {
            return Err(Error::Other(format!("a buffer can have {largest} bytes at most")));
        }
        let buffer = Buffer { raw: new().ok_or(Error::OutOfMemory)?, size };
        let address = buffer.raw.gpuAddress();
        let host = buffer.raw.contents().as_ptr().expose_provenance();
        device.buffers.lock().insert(address, buffer.clone());
        Ok(Self { device, _residency: Residency::request(&device.raw, &buffer.raw), buffer, address, host })
    }
}

impl Memory for Allocation {
    fn address(&self) -> u64 {
        self.address
    }

    fn host(&self) -> Option<*mut u8> {
        Some(std::ptr::with_exposed_provenance_mut(self.host))
    }

    fn size(&self) -> usize {
        self.buffer.size
    }
}

impl Drop for Allocation {
    fn drop(&mut self) {
        self.device.buffers.lock().remove(&self.address);
    }
}
