//! Buffers: in device memory, in pinned host memory, or over the caller's own.

use std::ffi::{CStr, CString};
use std::ops::Range;
use std::ptr;
use std::sync::Arc;

use ggml_abi::{Tensor, ggml_status};
use ggml_backend::implement::{BufferImpl, BufferTypeImpl};
use ggml_backend::{Buffer, BufferType, Owned, Status, error, host, warn};

use super::device::LazyDevice;
use super::lock;
use super::open_device::OpenDevice;
use crate::driver::{Adapter, Error, Gpu, Memory, MemoryKind, MemoryPtr, Queue, Result};

/// What memory controllers fetch at once.
const ALIGNMENT: usize = 128;

/// Dropping it waits for all work on its device, so queued work never outlives its memory.
pub struct GpuBuffer<G: Gpu> {
    pub device: &'static OpenDevice<G>,
    /// In order. There is one, except over host memory that is too large for that.
    windows: Vec<Window<G::Memory>>,
    base: usize,
    size: usize,
}

struct Window<M> {
    memory: Arc<M>,
    /// What a tensor's `data` is if it starts where the memory does.
    origin: usize,
    /// The least `data` of the tensors that it serves.
    start: usize,
}

/// Where a tensor is.
pub struct Location<G: Gpu> {
    pub device: &'static OpenDevice<G>,
    memory: Arc<G::Memory>,
    offset: usize,
}

impl<G: Gpu> Location<G> {
    /// `None` unless the tensor is in a buffer of this driver's.
    pub fn of(tensor: Tensor) -> Option<Self> {
        let buffer = Buffer::of(tensor)?;
        let buffer = buffer.downcast::<GpuBuffer<G>>()?;
        let (memory, offset) = buffer.find(tensor);
        Some(Self { device: buffer.device, memory: memory.clone(), offset })
    }

    /// The start of `len` bytes of the tensor. It panics unless they lie in the memory.
    pub fn ptr(&self, offset: usize, len: usize) -> MemoryPtr<'_, G::Memory> {
        checked_ptr(&self.memory, self.offset + offset, len)
    }
}

fn checked_ptr<M: Memory>(memory: &M, offset: usize, len: usize) -> MemoryPtr<'_, M> {
    assert!(len <= memory.size().saturating_sub(offset), "a tensor lies outside its buffer");
    MemoryPtr { memory, offset }
}

/// The address of a tensor, if it is on this device.
pub fn address_on<G: Gpu>(device: &OpenDevice<G>, tensor: Tensor) -> Option<u64> {
    let buffer = Buffer::of(tensor)?;
    let buffer = buffer.downcast::<GpuBuffer<G>>().filter(|buffer| ptr::eq(buffer.device, device))?;
    let (memory, offset) = buffer.find(tensor);
    // The windows are as wide as the caller said that its tensors are, which may be wrong.
    let fits = buffer.windows.len() == 1 || tensor.n_bytes() <= memory.size().saturating_sub(offset);
    fits.then(|| memory.address() + offset as u64)
}

impl<G: Gpu> GpuBuffer<G> {
    /// A buffer over the caller's memory, which is imported in these ranges.
    ///
    /// # Safety
    /// The ranges lie in the memory, which stays valid while the buffer is in use.
    pub unsafe fn wrap(
        device: &'static OpenDevice<G>,
        ty: BufferType,
        bytes: *mut [u8],
        ranges: &[Range<usize>],
    ) -> Result<Owned<Buffer>> {
        let mut windows = Vec::new();
        for range in ranges {
            let part = ptr::slice_from_raw_parts_mut(bytes.cast::<u8>().wrapping_add(range.start), range.len());
            // SAFETY: the caller keeps the memory valid while the buffer, which owns the import, is in use.
            let memory = Arc::new(unsafe { device.gpu.import(part) }?);
            device.note_pinned(&memory);
            let origin = memory.host().ok_or_else(|| Error::Other("the import has no host address".into()))?.addr();
            windows.push(Window { memory, origin, start: part.addr() });
        }
        Ok(Buffer::new(ty, bytes.len(), Self { device, windows, base: bytes.expose_provenance(), size: bytes.len() }))
    }

    /// A tensor's memory, and its offset there. A view is in its owner's window, so that the two are seen to overlap.
    fn find(&self, tensor: Tensor) -> (&Arc<G::Memory>, usize) {
        let index = self.windows[1..].partition_point(|window| window.start <= tensor.owner().data().addr());
        let window = &self.windows[index];
        (&window.memory, tensor.data().addr().wrapping_sub(window.origin))
    }

    /// The start of `len` bytes of a tensor. It panics unless they lie in the memory.
    fn ptr(&self, tensor: Tensor, offset: usize, len: usize) -> MemoryPtr<'_, G::Memory> {
        let (memory, start) = self.find(tensor);
        checked_ptr(memory, start + offset, len)
    }
}

impl<G: Gpu> BufferImpl for GpuBuffer<G> {
    fn base(&self) -> *mut u8 {
        ptr::with_exposed_provenance_mut(self.base)
    }

    fn write(&self, tensor: Tensor, offset: usize, bytes: &[u8]) {
        let to = self.ptr(tensor, offset, bytes.len());
        match to.memory.host() {
            // SAFETY: `ptr` has checked that the range lies in the memory.
            Some(host) => unsafe { ptr::copy(bytes.as_ptr(), host.add(to.offset), bytes.len()) },
            None => {
                // SAFETY: `ptr` has checked the range, and dropping this buffer waits for the stream.
                self.device.attempt(|| unsafe { lock(&self.device.transfers).upload(to, bytes) });
            }
        }
    }

    fn read(&self, tensor: Tensor, offset: usize, bytes: &mut [u8]) {
        let from = self.ptr(tensor, offset, bytes.len());
        // Memory that the host shares outlives the device, but holds what its lost work has left.
        if let Some(host) = from.memory.host()
            && !from.memory.is_uncached()
            && !self.device.has_failed()
        {
            // SAFETY: `ptr` has checked that the range lies in the memory.
            unsafe { ptr::copy(host.add(from.offset), bytes.as_mut_ptr(), bytes.len()) };
            return;
        }
        // SAFETY: `ptr` has checked the range, and dropping this buffer waits for the stream.
        let outcome = self.device.attempt(|| unsafe { lock(&self.device.transfers).download(from, bytes) });
        if outcome.is_none() {
            // As floats these are NaN, which cannot pass for a result.
            bytes.fill(0xff);
        }
    }

    fn clear(&self, value: u8) {
        let Window { memory, origin, .. } = &self.windows[0];
        match memory.host() {
            // SAFETY: the buffer lies in this memory, or in the caller's, of which this is the start.
            Some(host) => unsafe { host.add(self.base - origin).write_bytes(value, self.size) },
            None => {
                // SAFETY: dropping this buffer waits for the stream.
                self.device.attempt(|| unsafe { lock(&self.device.transfers).queue().fill(memory, value) });
            }
        }
    }

    fn copy(&self, src: Tensor, dst: Tensor) -> bool {
        let Some(from) = Location::<G>::of(src).filter(|from| ptr::eq(from.device, self.device)) else { return false };
        self.device.attempt(|| {
            let mut transfers = lock(&self.device.transfers);
            let len = src.n_bytes();
            if len > 0 {
                // SAFETY: `ptr` checks both ranges, and dropping either buffer waits for the stream.
                unsafe { transfers.queue().copy(from.ptr(0, len), self.ptr(dst, 0, len), len) }?;
            }
            transfers.synchronize()
        });
        true
    }

    fn synchronize(&self) -> Status {
        self.device.attempt(|| lock(&self.device.transfers).synchronize()).ok_or(ggml_status::FAILED)
    }
}

impl<G: Gpu> Drop for GpuBuffer<G> {
    fn drop(&mut self) {
        self.device.drain();
    }
}

pub struct GpuBufferType<A: Adapter> {
    pub lazy: &'static LazyDevice<A>,
    pub name: CString,
    pub kind: MemoryKind,
}

impl<A: Adapter> BufferTypeImpl for GpuBufferType<A> {
    fn name(&self) -> &CStr {
        &self.name
    }

    fn alloc(&self, this: BufferType, size: usize) -> Option<Owned<Buffer>> {
        let device = self.lazy.open_or_log()?;
        let padded = size.checked_add(ALIGNMENT).and_then(|size| size.checked_next_multiple_of(16))?;
        let memory = match device.gpu.allocate(padded, self.kind) {
            Ok(memory) => Arc::new(memory),
            Err(cause) if self.kind == MemoryKind::Host => {
                warn!("cannot pin {size} bytes, so copies will be slower: {cause}");
                return host::buffer_type().alloc(size);
            }
            Err(cause) => {
                error!("cannot allocate {size} bytes on {}: {cause}", self.name.to_string_lossy());
                return None;
            }
        };
        let origin = match self.kind {
            MemoryKind::Device => memory.address() as usize,
            MemoryKind::Host => {
                device.note_pinned(&memory);
                memory.host()?.expose_provenance()
            }
        };
        let base = origin.next_multiple_of(ALIGNMENT);
        let windows = vec![Window { memory, origin, start: base }];
        Some(Buffer::new(this, size, GpuBuffer { device, windows, base, size }))
    }

    fn alignment(&self) -> usize {
        if self.is_host() { host::buffer_type().alignment() } else { ALIGNMENT }
    }

    fn max_size(&self) -> usize {
        self.lazy.adapter.properties().max_allocation - 2 * ALIGNMENT
    }

    fn is_host(&self) -> bool {
        self.kind == MemoryKind::Host
    }
}
