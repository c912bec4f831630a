//! A queue, with the staging memory that it needs to reach ordinary host memory.

use std::ptr;

use crate::driver::{Error, Fence, Gpu, Memory, Place, Queue, Result, Spot};

/// There are two, so that the host fills one while the device empties the other.
const STAGE_BYTES: usize = 8 << 20;

pub type FenceOf<G> = <<G as Gpu>::Queue as Queue<G>>::Fence;

/// When work cannot be started or waited for, writes that were accepted earlier are gone, whatever the cause.
fn as_lost(cause: Error) -> Error {
    match cause {
        Error::OutOfMemory | Error::Other(_) => Error::Lost(cause.to_string()),
        Error::Lost(_) | Error::Aborted => cause,
    }
}

struct Stage<G: Gpu> {
    memory: G::Memory,
    host: usize,
    used: usize,
    last_use: Option<FenceOf<G>>,
}

pub struct Stream<G: Gpu> {
    gpu: &'static G,
    queue: G::Queue,
    /// The first is being filled.
    stages: [Option<Stage<G>>; 2],
    /// A fence behind all work, unless there is none or some came after it.
    last: Option<FenceOf<G>>,
    has_unmarked_work: bool,
}

impl<G: Gpu> Stream<G> {
    pub fn new(gpu: &'static G) -> Result<Self> {
        Ok(Self { gpu, queue: gpu.queue()?, stages: [None, None], last: None, has_unmarked_work: false })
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
        self.mark()?.map_or(Ok(()), |fence| fence.wait().map_err(as_lost))?;
        self.last = None;
        self.stages.iter_mut().flatten().for_each(|stage| (stage.used, stage.last_use) = (0, None));
        Ok(())
    }

    /// Takes room in the first stage, and gives its offset.
    fn reserve(&mut self, len: usize) -> Result<usize> {
        if self.stages[0].as_ref().is_some_and(|stage| stage.used + len > STAGE_BYTES) {
            let fence = self.mark()?;
            self.stages.swap(0, 1);
            self.stages[1].iter_mut().for_each(|full| (full.used, full.last_use) = (0, fence.clone()));
        }
        let stage = match &mut self.stages[0] {
            Some(stage) => stage,
            absent => {
                let memory = self.gpu.allocate(STAGE_BYTES, Place::Host)?;
                let host = memory.host().ok_or(Error::OutOfMemory)?.expose_provenance();
                absent.insert(Stage { memory, host, used: 0, last_use: None })
            }
        };
        stage.last_use.take().map_or(Ok(()), |fence| fence.wait())?;
        let offset = stage.used;
        stage.used += len.next_multiple_of(64);
        Ok(offset)
    }

    /// Runs `action` on fresh room in a stage, given as the device and as the host know it.
    fn staged<T>(
        &mut self,
        len: usize,
        action: impl FnOnce(&mut G::Queue, Spot<G::Memory>, *mut u8) -> Result<T>,
    ) -> Result<T> {
        let offset = self.reserve(len)?;
        let stage = self.stages[0].as_ref().ok_or(Error::OutOfMemory)?;
        self.has_unmarked_work = true;
        action(
            &mut self.queue,
            Spot { memory: &stage.memory, offset },
            ptr::with_exposed_provenance_mut(stage.host + offset),
        )
    }

    /// Queues a write. The bytes are no longer needed when it returns.
    pub fn upload(&mut self, to: Spot<G::Memory>, bytes: &[u8]) -> Result {
        for (offset, piece) in (to.offset..).step_by(STAGE_BYTES).zip(bytes.chunks(STAGE_BYTES)) {
            self.staged(piece.len(), |queue, stage, host| {
                // SAFETY: the room is this long, and the device is done with it.
                unsafe { ptr::copy_nonoverlapping(piece.as_ptr(), host, piece.len()) };
                queue.copy(stage, Spot { offset, ..to }, piece.len())
            })?;
        }
        Ok(())
    }

    /// Reads after the work so far, and waits for that.
    pub fn download(&mut self, from: Spot<G::Memory>, bytes: &mut [u8]) -> Result {
        for (offset, piece) in (from.offset..).step_by(STAGE_BYTES).zip(bytes.chunks_mut(STAGE_BYTES)) {
            let len = piece.len();
            let host =
                self.staged(len, |queue, stage, host| queue.copy(Spot { offset, ..from }, stage, len).map(|()| host))?;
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
