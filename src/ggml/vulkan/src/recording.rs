//! Command buffers.

use ash::vk::{self, AccessFlags as Access, PipelineStageFlags as Stage};
use ggml_gpu::driver::{CompiledLaunch, ConcurrentSet, Error, Memory, Result};
use ggml_gpu::split_into_parts;

use crate::Checked;
use crate::device::Device;
use crate::memory::Allocation;

/// A command buffer in a pool of its own, so that it can be freed from any thread.
pub struct Commands {
    device: &'static Device,
    pool: vk::CommandPool,
    pub raw: vk::CommandBuffer,
}

impl Commands {
    pub fn new(device: &'static Device) -> Result<Self> {
        // SAFETY: the family is the device's, and the pool is new.
        unsafe {
            let pool = vk::CommandPoolCreateInfo::default().queue_family_index(device.family);
            let pool = device.raw.create_command_pool(&pool, None).checked()?;
            let mut this = Self { device, pool, raw: vk::CommandBuffer::null() };
            let info = vk::CommandBufferAllocateInfo::default().command_pool(pool).command_buffer_count(1);
            this.raw = device.raw.allocate_command_buffers(&info).checked()?[0];
            Ok(this)
        }
    }

    /// Forgets earlier commands, which must have run.
    pub fn begin(&mut self, usage: vk::CommandBufferUsageFlags) -> Result {
        // SAFETY: the buffer is not pending, and `&mut` keeps other threads from the pool.
        unsafe {
            self.device.raw.reset_command_pool(self.pool, vk::CommandPoolResetFlags::empty()).checked()?;
            self.device
                .raw
                .begin_command_buffer(self.raw, &vk::CommandBufferBeginInfo::default().flags(usage))
                .checked()
        }
    }

    fn barrier(&mut self, from: (Stage, Access), to: (Stage, Access)) {
        let barrier = [vk::MemoryBarrier::default().src_access_mask(from.1).dst_access_mask(to.1)];
        // SAFETY: the buffer is recording.
        unsafe { self.device.raw.cmd_pipeline_barrier(self.raw, from.0, to.0, Default::default(), &barrier, &[], &[]) }
    }

    /// Puts what comes next after everything on the queue.
    pub fn follow_all(&mut self) {
        let all = Stage::ALL_COMMANDS;
        self.barrier((all, Access::MEMORY_WRITE), (all, Access::MEMORY_READ | Access::MEMORY_WRITE));
    }

    pub fn end(&mut self) -> Result {
        self.barrier((Stage::ALL_COMMANDS, Access::MEMORY_WRITE), (Stage::HOST, Access::HOST_READ));
        // SAFETY: the buffer is recording.
        unsafe { self.device.raw.end_command_buffer(self.raw) }.checked()
    }
}

impl Drop for Commands {
    fn drop(&mut self) {
        // SAFETY: the buffer is not pending: a queue keeps its own until they have run, and so must whoever runs a
        // recording.
        unsafe { self.device.raw.destroy_command_pool(self.pool, None) }
    }
}

pub struct Recording {
    pub parts: Vec<Commands>,
    /// The parameters that are too large to push.
    _spilled: Option<Allocation>,
}

impl Recording {
    pub fn new(device: &'static Device, sets: &[ConcurrentSet<vk::Pipeline>]) -> Result<Self> {
        let room = |bytes: &[u8]| if bytes.len() > device.pushed_bytes { bytes.len().next_multiple_of(64) } else { 0 };
        let spilled_bytes: usize = sets.iter().flatten().map(|it| room(&it.launch.parameters)).sum();
        let spilled = (spilled_bytes > 0).then(|| Allocation::for_constants(device, spilled_bytes)).transpose()?;
        let mut parts = Vec::new();
        let mut offset = 0;
        for part in split_into_parts(sets, device.part_size) {
            let mut commands = Commands::new(device)?;
            commands.begin(vk::CommandBufferUsageFlags::SIMULTANEOUS_USE)?;
            commands.follow_all();
            for (index, set) in part.into_iter().enumerate() {
                if index > 0 {
                    let stage = Stage::COMPUTE_SHADER;
                    commands
                        .barrier((stage, Access::SHADER_WRITE), (stage, Access::SHADER_READ | Access::SHADER_WRITE));
                }
                for CompiledLaunch { launch, pipeline } in set {
                    let address;
                    let mut pushed = launch.parameters.as_slice();
                    if let Some(memory) = &spilled
                        && room(pushed) > 0
                    {
                        let host = memory.host().ok_or(Error::OutOfMemory)?;
                        // SAFETY: the memory has room for all that are spilled.
                        unsafe { host.add(offset).copy_from_nonoverlapping(pushed.as_ptr(), pushed.len()) };
                        address = (memory.address() + offset as u64).to_ne_bytes();
                        offset += room(pushed);
                        pushed = &address;
                    }
                    // SAFETY: the buffer is recording, and the pipeline has the device's layout.
                    unsafe {
                        device.raw.cmd_bind_pipeline(commands.raw, vk::PipelineBindPoint::COMPUTE, **pipeline);
                        device.raw.cmd_push_constants(
                            commands.raw,
                            device.layout,
                            vk::ShaderStageFlags::COMPUTE,
                            0,
                            pushed,
                        );
                        device.raw.cmd_dispatch(commands.raw, launch.grid[0], launch.grid[1], 1);
                    }
                }
            }
            commands.end()?;
            parts.push(commands);
        }
        Ok(Self { parts, _spilled: spilled })
    }
}
