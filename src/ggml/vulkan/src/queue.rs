//! A command queue. Several may share one `VkQueue`, so each counts its submissions with its own timeline semaphore.

use std::collections::VecDeque;
use std::ops::RangeInclusive;
use std::sync::{Arc, Mutex, PoisonError};
use std::{iter, slice};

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
    /// The timeline's value when it is done.
    end: u64,
}

pub struct CommandQueue {
    device: &'static Device,
    queue: &'static Mutex<vk::Queue>,
    last: TimelinePoint,
    open: Batch,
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

    /// Submits the open batch, and then the parts of a graph.
    fn submit(&mut self, parts: &[Commands]) -> Result {
        let mut batch = std::mem::take(&mut self.open);
        if let Some(transfers) = &mut batch.transfers {
            transfers.end()?;
        }
        let buffers: Vec<_> = batch.transfers.iter().chain(parts).map(|commands| commands.raw).collect();
        let awaited: Vec<_> = batch.awaited.iter().map(|point| (point.timeline.raw, point.value)).collect();
        let timeline = self.last.timeline.raw;
        let values = self.last.value + 1..=self.last.value + parts.len().max(1) as u64;
        batch.end = *values.end();
        with_submit_infos(&buffers, &awaited, timeline, values, |infos| {
            let queue = self.queue.lock().unwrap_or_else(PoisonError::into_inner);
            // SAFETY: the lock keeps the queue to this thread, and the batch keeps what the submission uses.
            unsafe { self.device.raw.queue_submit(*queue, infos, vk::Fence::null()) }.checked()
        })?;
        self.last.value = batch.end;
        self.submitted.push_back(batch);

        // SAFETY: the semaphore is a timeline of this device.
        let done = unsafe { self.device.raw.get_semaphore_counter_value(timeline) }.checked()?;
        let finished = self.submitted.partition_point(|batch| batch.end <= done);
        self.spare.extend(self.submitted.drain(..finished).filter_map(|batch| batch.transfers));
        Ok(())
    }
}

/// Gives `submit` one info for each value that the timeline is to take. Each but the first has one command buffer.
///
/// Mesa joins infos with no signal between them into one job, and the kernel's timeout is for a whole job.
fn with_submit_infos<T>(
    buffers: &[vk::CommandBuffer],
    awaited: &[(vk::Semaphore, u64)],
    timeline: vk::Semaphore,
    values: RangeInclusive<u64>,
    submit: impl FnOnce(&[vk::SubmitInfo]) -> T,
) -> T {
    let (awaited, awaited_values): (Vec<_>, Vec<_>) = awaited.iter().copied().unzip();
    let stages = vec![vk::PipelineStageFlags::ALL_COMMANDS; awaited.len()];
    let values: Vec<_> = values.collect();
    let signal = |value| vk::TimelineSemaphoreSubmitInfo::default().signal_semaphore_values(slice::from_ref(value));
    let mut signals: Vec<_> = values.iter().map(signal).collect();
    signals[0] = signals[0].wait_semaphore_values(&awaited_values);

    let (first, rest) = buffers.split_at(buffers.len() + 1 - values.len());
    let mut infos = Vec::new();
    for (buffers, signal) in iter::once(first).chain(rest.chunks(1)).zip(&mut signals) {
        let info = vk::SubmitInfo::default().command_buffers(buffers).signal_semaphores(slice::from_ref(&timeline));
        infos.push(info.push_next(signal));
    }
    // A wait holds back all that is submitted after it.
    infos[0] = infos[0].wait_semaphores(&awaited).wait_dst_stage_mask(&stages);
    submit(&infos)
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

#[cfg(test)]
mod tests {
    use super::*;

    /// The waits, the command buffers and the signalled value of each info.
    fn infos(n_buffers: usize, values: RangeInclusive<u64>) -> Vec<(u32, u32, u64)> {
        let summary = |info: &vk::SubmitInfo| {
            // SAFETY: each info is followed by its timeline values, which last as long as it does.
            let values = unsafe { &*info.p_next.cast::<vk::TimelineSemaphoreSubmitInfo>() };
            assert_eq!((info.signal_semaphore_count, values.signal_semaphore_value_count), (1, 1));
            assert_eq!(info.wait_semaphore_count, values.wait_semaphore_value_count);
            // SAFETY: it has one value.
            (info.wait_semaphore_count, info.command_buffer_count, unsafe { *values.p_signal_semaphore_values })
        };
        let buffers = vec![vk::CommandBuffer::null(); n_buffers];
        let semaphore = vk::Semaphore::null();
        with_submit_infos(&buffers, &[(semaphore, 1)], semaphore, values, |infos| infos.iter().map(summary).collect())
    }

    #[test]
    fn every_part_signals() {
        assert_eq!(infos(3, 5..=7), [(1, 1, 5), (0, 1, 6), (0, 1, 7)]);
    }

    #[test]
    fn transfers_go_with_the_first_part() {
        assert_eq!(infos(3, 5..=6), [(1, 2, 5), (0, 1, 6)]);
        assert_eq!(infos(0, 5..=5), [(1, 0, 5)]);
    }
}
