//! A command queue. Each pass names the buffers that it uses, and from that Metal keeps the passes in order.

use std::ffi::c_void;
use std::ptr::NonNull;

use ggml_abi::ggml_abort_callback;
use ggml_gpu::driver::{Error, Fence, Memory, Queue, Result, Spot, Wave};
use objc2::rc::autoreleasepool;
use objc2::runtime::ProtocolObject;
use objc2_foundation::NSRange;
use objc2_metal::*;

use crate::device::{Device, Pipeline};
use crate::memory::Allocation;
use crate::{Object, capture};

/// The GPU starts on this many waves while the host encodes the rest.
const FIRST_WAVES: usize = 16;

type Commands = Object<dyn MTLCommandBuffer>;

struct Dispatch {
    pipeline: &'static Pipeline,
    grid: MTLSize,
    threads: MTLSize,
    parameters: Vec<u8>,
}

/// A command buffer runs only once, so this is encoded anew each time.
pub struct Recording {
    waves: Vec<Vec<Dispatch>>,
    /// Of all operands, in order. Their buffers may be freed and others take their place.
    addresses: Vec<u64>,
}

pub struct Line {
    pub device: &'static Device,
    raw: Object<dyn MTLCommandQueue>,
    open: Option<Commands>,
    /// Those that have not been seen to succeed.
    committed: Vec<Commands>,
    /// It counts the marks that have been passed.
    event: Object<dyn MTLEvent>,
    marks: u64,
    pub abort: (ggml_abort_callback, *mut c_void),
    pub captures_next_run: bool,
}

// SAFETY: one thread at a time may encode into a command buffer, and whoever sets the callback allows any thread.
unsafe impl Send for Line {}

fn refusal() -> Error {
    Error::Other("Metal refuses to take commands".into())
}

impl Line {
    pub fn new(device: &'static Device) -> Result<Self> {
        Ok(Self {
            device,
            raw: device.raw.newCommandQueue().ok_or_else(refusal)?,
            open: None,
            committed: Vec::new(),
            event: device.raw.newEvent().ok_or_else(refusal)?,
            marks: 0,
            abort: (None, std::ptr::null_mut()),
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
        self.committed.extend(self.open.take().inspect(|commands| commands.commit()));
    }

    fn dispatch(&mut self, waves: &[Vec<Dispatch>], addresses: &[u64]) -> Result {
        let buffers = self.device.buffers.holding(addresses);
        self.encode(|commands| {
            let encoder = commands.computeCommandEncoderWithDispatchType(MTLDispatchType::Concurrent)?;
            // What a kernel reaches by address is resident, and tracked, only if it is named.
            for buffer in &buffers {
                let usage = MTLResourceUsage::Read | MTLResourceUsage::Write;
                encoder.useResource_usage(ProtocolObject::from_ref(&*buffer.raw), usage);
            }
            for (index, wave) in waves.iter().enumerate() {
                if index > 0 {
                    encoder.memoryBarrierWithScope(MTLBarrierScope::Buffers);
                }
                for Dispatch { pipeline, grid, threads, parameters } in wave {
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

impl Queue<Device> for Line {
    type Recording = Recording;
    type Fence = Mark;

    fn record(&mut self, waves: &[Wave<Pipeline>]) -> Result<Recording> {
        let size = |width: usize, height: usize| MTLSize { width, height, depth: 1 };
        let dispatches = |wave: &Wave<Pipeline>| {
            let dispatches = wave.iter().map(|&(launch, pipeline)| Dispatch {
                pipeline,
                grid: size(launch.grid[0] as usize, launch.grid[1] as usize),
                threads: size(launch.source.threads, 1),
                parameters: launch.parameters.clone(),
            });
            dispatches.collect()
        };
        let mut addresses: Vec<_> = waves.iter().flatten().flat_map(|(launch, _)| &launch.addresses).copied().collect();
        addresses.sort_unstable();
        addresses.dedup();
        Ok(Recording { waves: waves.iter().map(dispatches).collect(), addresses })
    }

    fn run(&mut self, recording: &Recording) -> Result {
        // SAFETY: whoever set the callback promised that it takes its data.
        if self.abort.0.is_some_and(|wants_to_stop| unsafe { wants_to_stop(self.abort.1) }) {
            return Err(Error::Aborted);
        }
        // A capture takes only the command buffers that are made during it.
        let capture = std::mem::take(&mut self.captures_next_run).then(|| {
            self.commit();
            capture::start(&self.raw)
        });
        let (first, rest) = recording.waves.split_at(recording.waves.len().min(FIRST_WAVES));
        let mut parts = [first, rest].into_iter().filter(|waves| !waves.is_empty());
        let outcome = parts.try_for_each(|waves| self.dispatch(waves, &recording.addresses));
        capture.flatten().inspect(|manager| manager.stopCapture());
        outcome
    }

    fn copy(&mut self, from: Spot<Allocation>, to: Spot<Allocation>, len: usize) -> Result {
        let (source, target) = (&from.memory.buffer.raw, &to.memory.buffer.raw);
        // SAFETY: both ranges lie in their buffers. Apple's GPUs take any offset and length.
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

    fn fill(&mut self, memory: &Allocation, value: u8) -> Result {
        self.blit(|encoder| encoder.fillBuffer_range_value(&memory.buffer.raw, NSRange::new(0, memory.size()), value))
    }

    fn mark(&mut self) -> Result<Mark> {
        let (event, value) = (self.event.clone(), self.marks + 1);
        self.encode(|commands| {
            commands.encodeSignalEvent_value(&event, value);
            Some(())
        })?;
        self.marks = value;
        self.commit();
        Ok(Mark { event, value, commands: self.committed.clone() })
    }

    fn wait(&mut self, fence: &Mark) -> Result {
        self.encode(|commands| {
            commands.encodeWaitForEvent_value(&fence.event, fence.value);
            Some(())
        })
    }
}

#[derive(Clone)]
pub struct Mark {
    event: Object<dyn MTLEvent>,
    value: u64,
    /// All that may still run or have failed.
    commands: Vec<Commands>,
}

// SAFETY: any thread may wait for a command buffer that is committed.
unsafe impl Send for Mark {}
// SAFETY: as above.
unsafe impl Sync for Mark {}

impl Fence for Mark {
    fn wait(&self) -> Result {
        autoreleasepool(|_| {
            self.commands.iter().try_for_each(|commands| {
                commands.waitUntilCompleted();
                commands.error().map_or(Ok(()), |error| Err(Error::Lost(error.localizedDescription().to_string())))
            })
        })
    }
}
