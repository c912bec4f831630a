//! Buffers: in device memory, in pinned host memory, or over the caller's own.

use std::ffi::{CStr, CString};
use std::ptr;
use std::sync::Arc;

use ggml_abi::{Tensor, ggml_status};
use ggml_backend::implement::{BufferImpl, BufferTypeImpl};
use ggml_backend::{Buffer, BufferType, Owned, Status, error, host, warn};

use super::card::Card;
use super::device::Socket;
use super::lock;
use crate::driver::{Adapter, Gpu, Memory, Place, Queue, Spot};

/// What memory controllers fetch at once.
const ALIGNMENT: usize = 128;

pub struct Block<G: Gpu> {
    pub card: &'static Card<G>,
    memory: Arc<G::Memory>,
    /// What a tensor's `data` is if it starts where the memory does.
    origin: usize,
    base: usize,
    size: usize,
}

/// Where a tensor is.
pub struct Location<G: Gpu> {
    pub card: &'static Card<G>,
    memory: Arc<G::Memory>,
    offset: usize,
}

impl<G: Gpu> Location<G> {
    /// `None` unless the tensor is in a buffer of this driver's.
    pub fn of(tensor: Tensor) -> Option<Self> {
        let buffer = Buffer::of(tensor)?;
        let block = buffer.downcast::<Block<G>>()?;
        Some(Self { card: block.card, memory: block.memory.clone(), offset: block.offset_of(tensor) })
    }

    pub fn spot(&self, offset: usize) -> Spot<'_, G::Memory> {
        Spot { memory: &self.memory, offset: self.offset + offset }
    }
}

/// What the kernels of a card know a tensor by.
pub fn address_on<G: Gpu>(card: &Card<G>, tensor: Tensor) -> Option<u64> {
    let buffer = Buffer::of(tensor)?;
    let block = buffer.downcast::<Block<G>>().filter(|block| ptr::eq(block.card, card))?;
    Some(block.memory.address() + block.offset_of(tensor) as u64)
}

impl<G: Gpu> Block<G> {
    /// # Safety
    /// The memory stays valid while the buffer is in use.
    pub unsafe fn wrap(card: &'static Card<G>, ty: BufferType, bytes: *mut [u8]) -> Option<Owned<Buffer>> {
        // SAFETY: the caller's promise.
        let memory = unsafe { card.gpu.import(bytes) };
        let memory = memory
            .inspect_err(|cause| warn!("{} cannot use host memory: {cause}", card.name.to_string_lossy()))
            .ok()?;
        let block = Self {
            card,
            origin: memory.host()?.addr(),
            base: bytes.expose_provenance(),
            size: bytes.len(),
            memory: memory.into(),
        };
        card.note_pinned(&block.memory);
        Some(Buffer::new(ty, bytes.len(), block))
    }

    fn offset_of(&self, tensor: Tensor) -> usize {
        tensor.data().addr().wrapping_sub(self.origin)
    }

    fn spot(&self, tensor: Tensor, offset: usize) -> Spot<'_, G::Memory> {
        Spot { memory: &self.memory, offset: self.offset_of(tensor) + offset }
    }
}

impl<G: Gpu> BufferImpl for Block<G> {
    fn base(&self) -> *mut u8 {
        ptr::with_exposed_provenance_mut(self.base)
    }

    fn write(&self, tensor: Tensor, offset: usize, bytes: &[u8]) {
        let to = self.spot(tensor, offset);
        match self.memory.host() {
            // SAFETY: the range lies in the tensor, which lies in the memory.
            Some(host) => unsafe { ptr::copy(bytes.as_ptr(), host.add(to.offset), bytes.len()) },
            None => self.card.attempt(|| lock(&self.card.transfers).upload(to, bytes)).unwrap_or_default(),
        }
    }

    fn read(&self, tensor: Tensor, offset: usize, bytes: &mut [u8]) {
        let from = self.spot(tensor, offset);
        // Memory that the host shares outlives the device, but holds what its lost work has left.
        if let Some(host) = self.memory.host().filter(|_| !self.card.has_failed()) {
            // SAFETY: the range lies in the tensor, which lies in the memory.
            unsafe { ptr::copy(host.add(from.offset), bytes.as_mut_ptr(), bytes.len()) }
        } else if self.card.attempt(|| lock(&self.card.transfers).download(from, bytes)).is_none() {
            // As floats these are NaN, which cannot pass for a result.
            bytes.fill(0xff);
        }
    }

    fn clear(&self, value: u8) {
        match self.memory.host() {
            // SAFETY: the buffer lies in the memory.
            Some(host) => unsafe { host.add(self.base - self.origin).write_bytes(value, self.size) },
            None => {
                self.card.attempt(|| lock(&self.card.transfers).queue().fill(&self.memory, value)).unwrap_or_default()
            }
        }
    }

    fn copy(&self, src: Tensor, dst: Tensor) -> bool {
        let Some(from) = Location::<G>::of(src).filter(|from| ptr::eq(from.card, self.card)) else { return false };
        self.card.attempt(|| {
            let mut transfers = lock(&self.card.transfers);
            if src.n_bytes() > 0 {
                transfers.queue().copy(from.spot(0), self.spot(dst, 0), src.n_bytes())?;
            }
            transfers.synchronize()
        });
        true
    }

    fn synchronize(&self) -> Status {
        self.card.attempt(|| lock(&self.card.transfers).synchronize()).ok_or(ggml_status::FAILED)
    }
}

impl<G: Gpu> Drop for Block<G> {
    fn drop(&mut self) {
        self.card.drain();
    }
}

pub struct Kind<A: Adapter> {
    pub socket: &'static Socket<A>,
    pub name: CString,
    pub place: Place,
}

impl<A: Adapter> BufferTypeImpl for Kind<A> {
    fn name(&self) -> &CStr {
        &self.name
    }

    fn alloc(&self, this: BufferType, size: usize) -> Option<Owned<Buffer>> {
        let card = self.socket.card()?;
        let padded = size.checked_add(ALIGNMENT).and_then(|size| size.checked_next_multiple_of(16))?;
        let memory = match card.gpu.allocate(padded, self.place) {
            Ok(memory) => Arc::new(memory),
            Err(cause) if self.place == Place::Host => {
                warn!("cannot pin {size} bytes, so copies will be slower: {cause}");
                return host::buffer_type().alloc(size);
            }
            Err(cause) => {
                error!("cannot allocate {size} bytes on {}: {cause}", self.name.to_string_lossy());
                return None;
            }
        };
        let origin = match self.place {
            Place::Device => memory.address() as usize,
            Place::Host => memory.host().inspect(|_| card.note_pinned(&memory))?.expose_provenance(),
        };
        Some(Buffer::new(this, size, Block { card, memory, origin, base: origin.next_multiple_of(ALIGNMENT), size }))
    }

    fn alignment(&self) -> usize {
        if self.is_host() { host::buffer_type().alignment() } else { ALIGNMENT }
    }

    fn max_size(&self) -> usize {
        if self.is_host() { usize::MAX } else { self.socket.adapter.facts().largest_allocation - 2 * ALIGNMENT }
    }

    fn is_host(&self) -> bool {
        self.place == Place::Host
    }
}
