//! A command queue. Several may share one `VkQueue`, so each counts its submissions with its own timeline semaphore.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex, PoisonError};

use ash::vk;
use ggml_gpu::driver::{ConcurrentSet, Fence, MemoryPtr, Queue, Result};

use crate::Checked;
use crate::device::Device;
use crate::memory::Allocation;
use crate::recording::{Commands, Recording};

struct Timeline {
    device: &'static Device,
    raw: vk::Semaphore,
}

impl Drop for Timeline {
    fn drop(&mut self) {
        // SAFETY: a submission holds each timeline that it uses until it is done.
        unsafe { self.device.raw.destroy_semaphore(self.raw, None) }
    }
}

#[derive(Clone)]
pub struct TimelinePoint {
    timeline: Arc<Timeline>,
    value: u64,
}

impl Fence for TimelinePoint {
    fn wait(&self) -> Result {
        let semaphores = [self.timeline.raw];
        let values = [self.value];
        let info = vk::SemaphoreWaitInfo::default().semaphores(&semaphores).values(&values);
        // SAFETY: the semaphore is a timeline of this device.
        unsafe { self.timeline.device.raw.wait_semaphores(&info, u64::MAX) }.checked()
    }
}

/// What a submission needs until it is done.
#[derive(Default)]
struct Batch {
    transfers: Option<Commands>,
    awaited: Vec<TimelinePoint>,
}

pub struct CommandQueue {
    device: &'static Device,
    queue: &'static Mutex<vk::Queue>,
    last: TimelinePoint,
    open: Batch,
    /// The last of them ends at `last`.
    submitted: VecDeque<Batch>,
    spare: Vec<Commands>,
}

impl CommandQueue {
    pub fn new(device: &'static Device, queue: &'static Mutex<vk::Queue>) -> Result<Self> {
        let mut kind = vk::SemaphoreTypeCreateInfo::default().semaphore_type(vk::SemaphoreType::TIMELINE);
        // SAFETY: timelines are enabled.
        let raw =
            unsafe { device.raw.create_semaphore(&vk::SemaphoreCreateInfo::default().push_next(&mut kind), None) };
        let last = TimelinePoint { timeline: Arc::new(Timeline { device, raw: raw.checked()? }), value: 0 };
        Ok(Self { device, queue, last, open: Batch::default(), submitted: VecDeque::new(), spare: Vec::new() })
    }

    /// The command buffer for one more transfer.
    fn transfers(&mut self) -> Result<vk::CommandBuffer> {
        let commands = match &mut self.open.transfers {
            Some(commands) => commands,
            absent => {
                let mut commands = self.spare.pop().map_or_else(|| Commands::new(self.device), Ok)?;
                commands.begin(vk::CommandBufferUsageFlags::ONE_TIME_SUBMIT)?;
                absent.insert(commands)
            }
        };
        commands.follow_all();
        Ok(commands.raw)
    }

    /// Submits the open batch, and then these.
    fn submit(&mut self, more: &[Commands]) -> Result {
        let mut batch = std::mem::take(&mut self.open);
        if let Some(transfers) = &mut batch.transfers {
            transfers.end()?;
        }
        let buffers: Vec<_> = batch.transfers.iter().chain(more).map(|commands| commands.raw).collect();
        let (awaited, values): (Vec<_>, Vec<_>) =
            batch.awaited.iter().map(|point| (point.timeline.raw, point.value)).unzip();
        let stages = vec![vk::PipelineStageFlags::ALL_COMMANDS; awaited.len()];
        let signalled = [self.last.timeline.raw];
        let next = [self.last.value + 1];
        let mut waits = vk::TimelineSemaphoreSubmitInfo::default().wait_semaphore_values(&values);
        let mut signal = vk::TimelineSemaphoreSubmitInfo::default().signal_semaphore_values(&next);
        let mut infos = vec![vk::SubmitInfo::default(); buffers.len().max(1)];
        for (info, buffer) in infos.iter_mut().zip(&buffers) {
            *info = info.command_buffers(std::slice::from_ref(buffer));
        }
        let last = infos.len() - 1;
        infos[0] = infos[0].wait_semaphores(&awaited).wait_dst_stage_mask(&stages);
        infos[last] = infos[last].signal_semaphores(&signalled);
        if last == 0 {
            signal = signal.wait_semaphore_values(&values);
        } else {
            infos[0] = infos[0].push_next(&mut waits);
        }
        infos[last] = infos[last].push_next(&mut signal);

        // SAFETY: the lock keeps the queue to this thread, and the batch keeps what the submission uses.
        let done = unsafe {
            let queue = self.queue.lock().unwrap_or_else(PoisonError::into_inner);
            self.device.raw.queue_submit(*queue, &infos, vk::Fence::null()).checked()?;
            self.last.value += 1;
            self.submitted.push_back(batch);
            self.device.raw.get_semaphore_counter_value(signalled[0]).checked()?
        };
        let finished = self.submitted.len().saturating_sub(self.last.value.saturating_sub(done) as usize);
        self.spare.extend(self.submitted.drain(..finished).filter_map(|batch| batch.transfers));
        Ok(())
    }
}

impl Queue<Device> for CommandQueue {
    type Recording = Recording;
    type Fence = TimelinePoint;

    fn record(&mut self, sets: &[ConcurrentSet<vk::Pipeline>]) -> Result<Recording> {
        Recording::new(self.device, sets)
    }

    unsafe fn run(&mut self, recording: &Recording) -> Result {
        self.submit(&recording.parts)
    }

    unsafe fn copy(&mut self, from: MemoryPtr<Allocation>, to: MemoryPtr<Allocation>, len: usize) -> Result {
        let region = vk::BufferCopy { src_offset: from.offset as u64, dst_offset: to.offset as u64, size: len as u64 };
        // SAFETY: the buffer is recording. The caller promises that both ranges lie in memory that outlasts the copy.
        unsafe { self.device.raw.cmd_copy_buffer(self.transfers()?, from.memory.buffer, to.memory.buffer, &[region]) };
        Ok(())
    }

    unsafe fn fill(&mut self, memory: &Allocation, value: u8) -> Result {
        // SAFETY: the buffer is recording, and the caller keeps the memory until the work is done.
        unsafe {
            self.device.raw.cmd_fill_buffer(
                self.transfers()?,
                memory.buffer,
                0,
                vk::WHOLE_SIZE,
                u32::from_ne_bytes([value; 4]),
            )
        };
        Ok(())
    }

    fn mark(&mut self) -> Result<TimelinePoint> {
        if self.open.transfers.is_some() || !self.open.awaited.is_empty() {
            self.submit(&[])?;
        }
        Ok(self.last.clone())
    }

    /// Transfers that are not yet submitted wait too. That is harmless, since a fence's own work is submitted.
    fn wait(&mut self, fence: &TimelinePoint) -> Result {
        match self.open.awaited.iter_mut().find(|known| Arc::ptr_eq(&known.timeline, &fence.timeline)) {
            Some(known) => known.value = known.value.max(fence.value),
            None => self.open.awaited.push(fence.clone()),
        }
        Ok(())
    }
}
