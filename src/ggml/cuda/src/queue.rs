//! Streams and events.

use std::sync::Arc;
use std::time::Duration;

use ggml_gpu::driver::{ConcurrentSet, Fence, Memory, MemoryPtr, Queue, Result};

use crate::api::*;
use crate::context::{Context, Handle, check, output};
use crate::device::{Device, Pipeline};
use crate::memory::Allocation;
use crate::recording::Recording;

pub struct Stream {
    context: Context,
    handle: Handle<CUstream_st>,
}

impl Stream {
    pub fn new(context: Context) -> Result<Self> {
        // Otherwise it would wait for whatever the program does on the default stream.
        let flags = CUstream_flags::CU_STREAM_NON_BLOCKING as u32;
        // SAFETY: the call stores its result.
        let handle = context.enter(|| unsafe { output(|stream| cuStreamCreate(stream, flags)) })?;
        Ok(Self { context, handle: Handle(handle) })
    }

    /// An event behind the work so far.
    fn event(&self, flags: CUevent_flags) -> Result<Event> {
        // SAFETY: the first call stores its result, and the stream is valid.
        self.context.enter(|| unsafe {
            let handle = output(|event| cuEventCreate(event, flags as u32))?;
            let event = Event { context: self.context, handle: Handle(handle) };
            check(cuEventRecord(handle, self.handle.0)).map(|()| event)
        })
    }
}

impl Queue<Device> for Stream {
    type Recording = Recording;
    type Fence = EventFence;

    fn record(&mut self, sets: &[ConcurrentSet<Pipeline>]) -> Result<Recording> {
        Recording::new(self.context, sets)
    }

    unsafe fn run(&mut self, recording: &Recording) -> Result {
        // SAFETY: the caller keeps the recording and the memory that it addresses until the work is done.
        self.context.enter(|| unsafe { recording.run(self.handle) })
    }

    unsafe fn run_timed(&mut self, recording: &Recording) -> Result<Duration> {
        let start = self.event(CUevent_flags::CU_EVENT_DEFAULT)?;
        // SAFETY: the caller keeps the recording and the memory that it addresses until the work is done.
        unsafe { self.run(recording) }?;
        let end = self.event(CUevent_flags::CU_EVENT_DEFAULT)?;
        // SAFETY: both events are alive, and the second call stores its result.
        let milliseconds = self.context.enter(|| unsafe {
            check(cuEventSynchronize(end.handle.0))?;
            output(|time| cuEventElapsedTime(time, start.handle.0, end.handle.0))
        })?;
        Ok(Duration::try_from_secs_f32(milliseconds / 1e3).unwrap_or_default())
    }

    unsafe fn copy(&mut self, from: MemoryPtr<Allocation>, to: MemoryPtr<Allocation>, len: usize) -> Result {
        let [from, to] = [from, to].map(|ptr| ptr.memory.unified_address(ptr.offset));
        // SAFETY: the caller promises that both ranges lie in their memory, which outlasts the copy.
        self.context.call(|| unsafe { cuMemcpyAsync(to, from, len, self.handle.0) })
    }

    unsafe fn fill(&mut self, memory: &Allocation, value: u8) -> Result {
        // SAFETY: the range is the whole memory, which the caller keeps until the work is done.
        self.context.call(|| unsafe { cuMemsetD8Async(memory.address(), value, memory.size(), self.handle.0) })
    }

    fn mark(&mut self) -> Result<EventFence> {
        Ok(EventFence(self.event(CUevent_flags::CU_EVENT_DISABLE_TIMING)?.into()))
    }

    fn wait(&mut self, fence: &EventFence) -> Result {
        // SAFETY: `self` and the fence own the handles. The driver keeps an event that is destroyed until it has been
        // passed.
        self.context.call(|| unsafe { cuStreamWaitEvent(self.handle.0, fence.0.handle.0, 0) })
    }
}

impl Drop for Stream {
    fn drop(&mut self) {
        // SAFETY: this is the only owner of the handle.
        self.context.release(|| unsafe { cuStreamDestroy_v2(self.handle.0) });
    }
}

struct Event {
    context: Context,
    handle: Handle<CUevent_st>,
}

impl Drop for Event {
    fn drop(&mut self) {
        // SAFETY: this is the only owner of the handle.
        self.context.release(|| unsafe { cuEventDestroy_v2(self.handle.0) });
    }
}

#[derive(Clone)]
pub struct EventFence(Arc<Event>);

impl Fence for EventFence {
    fn wait(&self) -> Result {
        // SAFETY: the fence keeps the event alive.
        self.0.context.call(|| unsafe { cuEventSynchronize(self.0.handle.0) })
    }
}
