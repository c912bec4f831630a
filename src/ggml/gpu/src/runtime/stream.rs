//! A GPU stream: a queue, with the staging memory that it needs to reach pageable host memory.

use std::ptr;

use crate::driver::{Error, Fence, Gpu, Memory, MemoryKind, MemoryPtr, Queue, Result};

/// There are two, so that the host fills one while the device empties the other.
const STAGING_BYTES: usize = 8 << 20;

pub type FenceOf<G> = <<G as Gpu>::Queue as Queue<G>>::Fence;
pub type RecordingOf<G> = <<G as Gpu>::Queue as Queue<G>>::Recording;

/// When work cannot be started or waited for, writes that were accepted earlier are gone, whatever the cause.
fn as_lost(cause: Error) -> Error {
    match cause {
        Error::OutOfMemory | Error::Other(_) => Error::Lost(cause.to_string()),
        Error::Lost(_) | Error::Interrupted(_) | Error::Aborted => cause,
    }
}

struct StagingBuffer<G: Gpu> {
    memory: G::Memory,
    host: usize,
    used: usize,
    last_use: Option<FenceOf<G>>,
}

pub struct Stream<G: Gpu> {
    gpu: &'static G,
    queue: G::Queue,
    /// The first is being filled.
    staging: [Option<StagingBuffer<G>>; 2],
    /// A fence behind all work, unless there is none or some came after it.
    last: Option<FenceOf<G>>,
    has_unmarked_work: bool,
}

impl<G: Gpu> Stream<G> {
    pub fn new(gpu: &'static G) -> Result<Self> {
        Ok(Self { gpu, queue: gpu.queue()?, staging: [None, None], last: None, has_unmarked_work: false })
    }

    /// The queue, to give work to.
    pub fn queue(&mut self) -> &mut G::Queue {
        self.has_unmarked_work = true;
        &mut self.queue
    }

    /// A fence behind the work so far, unless that is known to be done.
    pub fn mark(&mut self) -> Result<Option<FenceOf<G>>> {
        if std::mem::take(&mut self.has_unmarked_work) {
            self.last = Some(self.queue.mark().map_err(as_lost)?);
        }
        Ok(self.last.clone())
    }

    pub fn wait(&mut self, fence: Option<FenceOf<G>>) -> Result {
        fence.map_or(Ok(()), |fence| self.queue().wait(&fence))
    }

    pub fn synchronize(&mut self) -> Result {
        if let Some(fence) = self.mark()? {
            fence.wait().map_err(as_lost)?;
        }
        self.last = None;
        for buffer in self.staging.iter_mut().flatten() {
            buffer.used = 0;
            buffer.last_use = None;
        }
        Ok(())
    }

    /// Takes room in the first staging buffer, and gives its offset.
    fn reserve(&mut self, len: usize) -> Result<usize> {
        if self.staging[0].as_ref().is_some_and(|buffer| buffer.used + len > STAGING_BYTES) {
            let fence = self.mark()?;
            self.staging.swap(0, 1);
            if let Some(full) = &mut self.staging[1] {
                full.used = 0;
                full.last_use = fence;
            }
        }
        let buffer = match &mut self.staging[0] {
            Some(buffer) => buffer,
            absent => {
                let memory = self.gpu.allocate(STAGING_BYTES, MemoryKind::Host)?;
                let host = memory.host().ok_or(Error::OutOfMemory)?.expose_provenance();
                absent.insert(StagingBuffer { memory, host, used: 0, last_use: None })
            }
        };
        if let Some(fence) = buffer.last_use.take() {
            fence.wait()?;
        }
        let offset = buffer.used;
        buffer.used += len.next_multiple_of(64);
        Ok(offset)
    }

    /// Runs `action` on fresh room in a staging buffer, given by its device and host addresses.
    fn staged<T>(
        &mut self,
        len: usize,
        action: impl FnOnce(&mut G::Queue, MemoryPtr<G::Memory>, *mut u8) -> Result<T>,
    ) -> Result<T> {
        let offset = self.reserve(len)?;
        let buffer = self.staging[0].as_ref().ok_or(Error::OutOfMemory)?;
        self.has_unmarked_work = true;
        action(
            &mut self.queue,
            MemoryPtr { memory: &buffer.memory, offset },
            ptr::with_exposed_provenance_mut(buffer.host + offset),
        )
    }

    /// Queues a write. The bytes are no longer needed when it returns.
    ///
    /// # Safety
    /// The range must lie in its memory, which must last until the stream has been synchronized.
    pub unsafe fn upload(&mut self, to: MemoryPtr<G::Memory>, bytes: &[u8]) -> Result {
        for (offset, piece) in (to.offset..).step_by(STAGING_BYTES).zip(bytes.chunks(STAGING_BYTES)) {
            self.staged(piece.len(), |queue, buffer, host| {
                // SAFETY: the room is this long, and the device is done with it.
                unsafe { ptr::copy_nonoverlapping(piece.as_ptr(), host, piece.len()) };
                // SAFETY: the stream keeps its staging buffers, and the caller keeps the target, in which the range
                // lies.
                unsafe { queue.copy(buffer, MemoryPtr { offset, ..to }, piece.len()) }
            })?;
        }
        Ok(())
    }

    /// Reads after the work so far, and waits for that.
    ///
    /// # Safety
    /// As for [`Self::upload`], since after an error the copy may still be queued.
    pub unsafe fn download(&mut self, from: MemoryPtr<G::Memory>, bytes: &mut [u8]) -> Result {
        for (offset, piece) in (from.offset..).step_by(STAGING_BYTES).zip(bytes.chunks_mut(STAGING_BYTES)) {
            let len = piece.len();
            let host = self.staged(len, |queue, buffer, host| {
                // SAFETY: the stream keeps its staging buffers, and the caller keeps the source, in which the range
                // lies.
                unsafe { queue.copy(MemoryPtr { offset, ..from }, buffer, len) }?;
                Ok(host)
            })?;
            self.synchronize()?;
            // SAFETY: the room is this long, and the device has filled it.
            unsafe { ptr::copy_nonoverlapping(host, piece.as_mut_ptr(), len) };
        }
        Ok(())
    }
}

impl<G: Gpu> Drop for Stream<G> {
    fn drop(&mut self) {
        // After a failure there is nothing left to wait for.
        let _ = self.synchronize();
    }
}
