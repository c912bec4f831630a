//! Device memory and pinned host memory.

use std::ffi::c_void;

use ggml_gpu::driver::{Memory, MemoryKind, Result};

use crate::api::*;
use crate::context::{Context, Handle, check, output};

#[derive(Clone, Copy)]
enum Origin {
    Device,
    Pinned(Handle<c_void>),
    /// The caller's own.
    Registered(Handle<c_void>),
}

pub struct Allocation {
    context: Context,
    origin: Origin,
    address: CUdeviceptr,
    size: usize,
}

impl Allocation {
    pub fn new(context: Context, size: usize, kind: MemoryKind) -> Result<Self> {
        // SAFETY: each call stores its result.
        context.enter(|| unsafe {
            if kind == MemoryKind::Device {
                let address = output(|address| cuMemAlloc_v2(address, size))?;
                return Ok(Self { context, origin: Origin::Device, address, size });
            }
            let host = output(|host| cuMemHostAlloc(host, size, CU_MEMHOSTALLOC_PORTABLE | CU_MEMHOSTALLOC_DEVICEMAP))?;
            // With unified addresses, kernels know such memory by the host's pointer.
            Ok(Self { context, origin: Origin::Pinned(Handle(host)), address: host.addr() as u64, size })
        })
    }

    /// # Safety
    /// The memory stays valid until the result is dropped.
    pub unsafe fn register(context: Context, bytes: *mut [u8]) -> Result<Self> {
        let host = bytes.cast::<c_void>();
        let size = bytes.len();
        // SAFETY: the caller keeps the memory valid until the result is dropped, which unregisters it.
        context.enter(|| unsafe {
            let flags = CU_MEMHOSTREGISTER_PORTABLE | CU_MEMHOSTREGISTER_DEVICEMAP;
            // A mapped file can be pinned only for reading.
            check(cuMemHostRegister_v2(host, size, flags))
                .or_else(|_| check(cuMemHostRegister_v2(host, size, flags | CU_MEMHOSTREGISTER_READ_ONLY)))?;
            let mut this = Self { context, origin: Origin::Registered(Handle(host)), address: 0, size };
            check(cuMemHostGetDevicePointer_v2(&mut this.address, host, 0)).map(|()| this)
        })
    }

    /// The address of a byte for copies. For registered memory, kernels may have another address.
    pub fn unified_address(&self, offset: usize) -> CUdeviceptr {
        self.host().map_or(self.address, |host| host.expose_provenance() as u64) + offset as u64
    }
}

impl Memory for Allocation {
    fn address(&self) -> u64 {
        self.address
    }

    fn host(&self) -> Option<*mut u8> {
        match self.origin {
            Origin::Device => None,
            Origin::Pinned(host) | Origin::Registered(host) => Some(host.0.cast()),
        }
    }

    fn size(&self) -> usize {
        self.size
    }
}

impl Drop for Allocation {
    fn drop(&mut self) {
        // SAFETY: whoever queued work on the memory promised to keep it until that was done.
        self.context.release(|| unsafe {
            match self.origin {
                Origin::Device => cuMemFree_v2(self.address),
                Origin::Pinned(host) => cuMemFreeHost(host.0),
                Origin::Registered(host) => cuMemHostUnregister(host.0),
            }
        });
    }
}
