//! A command queue. Each pass names the buffers that it uses, and from that Metal keeps the passes in order.

use std::ffi::c_void;
use std::ptr::NonNull;

use ggml_abi::ggml_abort_callback;
use ggml_gpu::driver::{CompiledLaunch, ConcurrentSet, Error, Fence, Memory, MemoryPtr, Queue, Result};
use ggml_gpu::{PartSize, split_into_parts};
use objc2::rc::autoreleasepool;
use objc2::runtime::ProtocolObject;
use objc2_foundation::NSRange;
use objc2_metal::*;

use crate::device::{Device, Pipeline};
use crate::failure::is_interruption;
use crate::memory::Allocation;
use crate::{Object, capture};

/// The GPU starts on this many concurrent sets while the host encodes the rest.
const FIRST_SETS: usize = 16;
/// For one command buffer, which macOS ends if it runs for too long. This takes a third of a second at 400 GFLOP/s.
const PART_SIZE: PartSize = PartSize { flops: 128_000_000_000, launches: usize::MAX };

type Commands = Object<dyn MTLCommandBuffer>;

struct Dispatch {
    pipeline: &'static Pipeline,
    grid: MTLSize,
    threads: MTLSize,
    parameters: Vec<u8>,
}

/// A command buffer runs only once, so this is encoded anew each time.
pub struct Recording {
    /// The concurrent sets of each command buffer.
    parts: Vec<Vec<Vec<Dispatch>>>,
    /// Of all operands, in order. Their buffers may be freed and others take their place.
    addresses: Vec<u64>,
}

pub struct CommandQueue {
    pub device: &'static Device,
    raw: Object<dyn MTLCommandQueue>,
    open: Option<Commands>,
    /// Those that have not been seen to succeed.
    committed: Vec<Commands>,
    /// It counts the marks that have been passed.
    event: Object<dyn MTLEvent>,
    marks: u64,
    pub abort_callback: ggml_abort_callback,
    pub abort_data: *mut c_void,
    pub captures_next_run: bool,
}

// SAFETY: one thread at a time may encode into a command buffer, and whoever sets the callback allows any thread.
unsafe impl Send for CommandQueue {}

fn refusal() -> Error {
    Error::Other("Metal refuses to take commands".into())
}

impl CommandQueue {
    pub fn new(device: &'static Device) -> Result<Self> {
        Ok(Self {
            device,
            raw: device.raw.newCommandQueue().ok_or_else(refusal)?,
            open: None,
            committed: Vec::new(),
            event: device.raw.newEvent().ok_or_else(refusal)?,
            marks: 0,
            abort_callback: None,
            abort_data: std::ptr::null_mut(),
            captures_next_run: false,
        })
    }

    fn encode(&mut self, work: impl FnOnce(&ProtocolObject<dyn MTLCommandBuffer>) -> Option<()>) -> Result {
        autoreleasepool(|_| {
            self.open = self.open.take().or_else(|| self.raw.commandBuffer());
            work(self.open.as_ref()?)
        })
        .ok_or_else(refusal)
    }

    fn blit(&mut self, work: impl FnOnce(&ProtocolObject<dyn MTLBlitCommandEncoder>)) -> Result {
        self.encode(|commands| {
            let encoder = commands.blitCommandEncoder()?;
            work(&encoder);
            encoder.endEncoding();
            Some(())
        })
    }

    fn commit(&mut self) {
        self.committed.retain(|commands| commands.status() != MTLCommandBufferStatus::Completed);
        if let Some(commands) = self.open.take() {
            commands.commit();
            self.committed.push(commands);
        }
    }

    fn dispatch(&mut self, sets: &[Vec<Dispatch>], addresses: &[u64]) -> Result {
        let buffers = self.device.buffers.holding(addresses);
        self.encode(|commands| {
            let encoder = commands.computeCommandEncoderWithDispatchType(MTLDispatchType::Concurrent)?;
            // What a kernel reaches by address is resident, and tracked, only if it is named.
            for buffer in &buffers {
                let usage = MTLResourceUsage::Read | MTLResourceUsage::Write;
                encoder.useResource_usage(ProtocolObject::from_ref(&*buffer.raw), usage);
            }
            for (index, set) in sets.iter().enumerate() {
                if index > 0 {
                    encoder.memoryBarrierWithScope(MTLBarrierScope::Buffers);
                }
                for Dispatch { pipeline, grid, threads, parameters } in set {
                    encoder.setComputePipelineState(pipeline);
                    // SAFETY: these are the parameters that the pipeline was compiled for, and Metal copies them.
                    unsafe {
                        encoder.setBytes_length_atIndex(NonNull::from(&parameters[..]).cast(), parameters.len(), 0)
                    };
                    encoder.dispatchThreadgroups_threadsPerThreadgroup(*grid, *threads);
                }
            }
            encoder.endEncoding();
            Some(())
        })?;
        self.commit();
        Ok(())
    }
}

impl Queue<Device> for CommandQueue {
    type Recording = Recording;
    type Fence = EventFence;

    fn record(&mut self, sets: &[ConcurrentSet<Pipeline>]) -> Result<Recording> {
        let size = |width: usize, height: usize| MTLSize { width, height, depth: 1 };
        let dispatches = |set: &[CompiledLaunch<Pipeline>]| {
            let dispatches = set.iter().map(|&CompiledLaunch { launch, pipeline }| Dispatch {
                pipeline,
                grid: size(launch.grid[0] as usize, launch.grid[1] as usize),
                threads: size(launch.source.threads, 1),
                parameters: launch.parameters.clone(),
            });
            dispatches.collect()
        };
        let mut addresses: Vec<_> = sets.iter().flatten().flat_map(|it| &it.launch.addresses).copied().collect();
        addresses.sort_unstable();
        addresses.dedup();
        let (first, rest) = sets.split_at(sets.len().min(FIRST_SETS));
        let parts = [first, rest].into_iter().flat_map(|sets| split_into_parts(sets, PART_SIZE));
        Ok(Recording { parts: parts.map(|part| part.into_iter().map(dispatches).collect()).collect(), addresses })
    }

    unsafe fn run(&mut self, recording: &Recording) -> Result {
        // SAFETY: whoever set the callback promised that it takes its data.
        if self.abort_callback.is_some_and(|wants_to_stop| unsafe { wants_to_stop(self.abort_data) }) {
            return Err(Error::Aborted);
        }
        // A capture takes only the command buffers that are made during it.
        let mut capture = None;
        if std::mem::take(&mut self.captures_next_run) {
            self.commit();
            capture = capture::start(&self.raw);
        }
        let outcome = recording.parts.iter().try_for_each(|sets| self.dispatch(sets, &recording.addresses));
        if let Some(manager) = capture {
            manager.stopCapture();
        }
        outcome
    }

    unsafe fn copy(&mut self, from: MemoryPtr<Allocation>, to: MemoryPtr<Allocation>, len: usize) -> Result {
        let source = &from.memory.buffer.raw;
        let target = &to.memory.buffer.raw;
        // SAFETY: the caller promises that both ranges lie in their buffers. Apple's GPUs take any offset and length.
        self.blit(|encoder| unsafe {
            encoder.copyFromBuffer_sourceOffset_toBuffer_destinationOffset_size(
                source,
                from.offset,
                target,
                to.offset,
                len,
            )
        })
    }

    unsafe fn fill(&mut self, memory: &Allocation, value: u8) -> Result {
        self.blit(|encoder| encoder.fillBuffer_range_value(&memory.buffer.raw, NSRange::new(0, memory.size()), value))
    }

    fn mark(&mut self) -> Result<EventFence> {
        let (event, value) = (self.event.clone(), self.marks + 1);
        self.encode(|commands| {
            commands.encodeSignalEvent_value(&event, value);
            Some(())
        })?;
        self.marks = value;
        self.commit();
        Ok(EventFence { event, value, commands: self.committed.clone() })
    }

    fn wait(&mut self, fence: &EventFence) -> Result {
        self.encode(|commands| {
            commands.encodeWaitForEvent_value(&fence.event, fence.value);
            Some(())
        })
    }
}

#[derive(Clone)]
pub struct EventFence {
    event: Object<dyn MTLEvent>,
    value: u64,
    /// All that may still run or have failed.
    commands: Vec<Commands>,
}

// SAFETY: any thread may wait for a command buffer that is committed.
unsafe impl Send for EventFence {}
// SAFETY: several threads may wait for a committed command buffer at once.
unsafe impl Sync for EventFence {}

impl Fence for EventFence {
    fn wait(&self) -> Result {
        autoreleasepool(|_| {
            // Those behind a failed one may still use memory, and may fail in a worse way.
            let mut outcome = Ok(());
            for commands in &self.commands {
                commands.waitUntilCompleted();
                if let Some(error) = commands.error()
                    && !matches!(outcome, Err(Error::Lost(_)))
                {
                    let cause = error.localizedDescription().to_string();
                    let is_harmless = is_interruption(error.code(), &cause);
                    outcome = Err(if is_harmless { Error::Interrupted(cause) } else { Error::Lost(cause) });
                }
            }
            outcome
        })
    }
}
