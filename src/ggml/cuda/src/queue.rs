//! Streams and events.

use std::sync::Arc;

use cudarc::driver::sys::*;
use ggml_gpu::driver::{Fence, Memory, Queue, Result, Spot, Wave};

use crate::context::{Context, Handle, check, output};
use crate::device::{Device, Function};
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
}

impl Queue<Device> for Stream {
    type Recording = Recording;
    type Fence = Mark;

    fn record(&mut self, waves: &[Wave<Function>]) -> Result<Recording> {
        Ok(Recording::new(self.context, waves))
    }

    fn run(&mut self, recording: &Recording) -> Result {
        self.context.enter(|| recording.run(self.handle))
    }

    fn copy(&mut self, from: Spot<Allocation>, to: Spot<Allocation>, len: usize) -> Result {
        let [from, to] = [from, to].map(|spot| spot.memory.unified_address(spot.offset));
        // SAFETY: both ranges lie in memory that the driver knows, and that outlasts the queued work.
        self.context.call(|| unsafe { cuMemcpyAsync(to, from, len, self.handle.0) })
    }

    fn fill(&mut self, memory: &Allocation, value: u8) -> Result {
        // SAFETY: as for a copy.
        self.context.call(|| unsafe { cuMemsetD8Async(memory.address(), value, memory.size(), self.handle.0) })
    }

    fn mark(&mut self) -> Result<Mark> {
        // SAFETY: the first call stores its result, and the stream is valid.
        self.context.enter(|| unsafe {
            let handle = output(|event| cuEventCreate(event, CUevent_flags::CU_EVENT_DISABLE_TIMING as u32))?;
            let event = Event { context: self.context, handle: Handle(handle) };
            check(cuEventRecord(handle, self.handle.0)).map(|()| Mark(event.into()))
        })
    }

    fn wait(&mut self, fence: &Mark) -> Result {
        // SAFETY: both are valid. The driver keeps an event that is destroyed until it has been passed.
        self.context.call(|| unsafe { cuStreamWaitEvent(self.handle.0, fence.0.handle.0, 0) })
    }
}

impl Drop for Stream {
    fn drop(&mut self) {
        // SAFETY: it is not used again.
        self.context.release(|| unsafe { cuStreamDestroy_v2(self.handle.0) });
    }
}

struct Event {
    context: Context,
    handle: Handle<CUevent_st>,
}

impl Drop for Event {
    fn drop(&mut self) {
        // SAFETY: it is not used again.
        self.context.release(|| unsafe { cuEventDestroy_v2(self.handle.0) });
    }
}

#[derive(Clone)]
pub struct Mark(Arc<Event>);

impl Fence for Mark {
    fn wait(&self) -> Result {
        // SAFETY: the event is valid.
        self.0.context.call(|| unsafe { cuEventSynchronize(self.0.handle.0) })
    }
}
