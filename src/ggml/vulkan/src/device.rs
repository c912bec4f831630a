//! A logical device. It is never destroyed.

use std::sync::Mutex;
use std::sync::atomic::{AtomicUsize, Ordering};

use ash::{ext, khr, vk};
use ggml_gpu::driver::{Gpu, MemoryKind, Properties, Result};
use ggml_gpu::{PartSize, Source};

use crate::Checked;
use crate::adapter::{Features, PhysicalDevice};
use crate::memory::Allocation;
use crate::pipeline;
use crate::queue::CommandQueue;

/// Parameters up to this size are pushed, if the device has the room. Larger ones are read from memory.
const MAX_PUSHED_BYTES: usize = 256;

/// amdgpu and Windows reset a GPU after 2 seconds in one submission. A part takes a third of a second at 50 GFLOP/s, or
/// at 400 on a discrete GPU with tensor cores.
fn part_size(properties: &Properties) -> PartSize {
    let is_fast = !properties.is_integrated && properties.limits.tensor_cores.is_some();
    PartSize { flops: if is_fast { 128_000_000_000 } else { 16_000_000_000 }, launches: 128 }
}

pub struct Device {
    pub raw: ash::Device,
    pub imports: Option<(ext::external_memory_host::Device, usize)>,
    pub memory_types: vk::PhysicalDeviceMemoryProperties,
    pub max_allocation: usize,
    pub is_integrated: bool,
    pub part_size: PartSize,
    pub family: u32,
    pub layout: vk::PipelineLayout,
    pub pushed_bytes: usize,
    /// The size to ask for, if the device has several.
    pub subgroup: Option<u32>,
    pub compiler: String,
    queues: Vec<Mutex<vk::Queue>>,
    next_queue: AtomicUsize,
}

impl Device {
    pub fn open(physical: &PhysicalDevice) -> Result<Self> {
        let instance = &physical.api.instance;
        let limits = physical.properties.limits;
        let family = physical.queue_family;
        let count = physical.n_queues;
        let mut features = Features::default();
        for (_, is_enabled) in features.required() {
            *is_enabled = vk::TRUE;
        }
        let mut extensions = vec![ext::external_memory_host::NAME, khr::portability_subset::NAME];
        extensions.retain(|name| physical.has(name));
        if limits.tensor_cores.is_some() {
            for is_enabled in features.for_coopmat() {
                *is_enabled = vk::TRUE;
            }
            extensions.push(khr::cooperative_matrix::NAME);
        }
        let extensions: Vec<_> = extensions.iter().map(|name| name.as_ptr()).collect();
        let priorities = vec![1.0; count as usize];
        let queues = [vk::DeviceQueueCreateInfo::default().queue_family_index(family).queue_priorities(&priorities)];
        let mut info = vk::DeviceCreateInfo::default().queue_create_infos(&queues).enabled_extension_names(&extensions);
        info = info.enabled_features(&features.core).push_next(&mut features.v11);
        info = info.push_next(&mut features.v12).push_next(&mut features.v13);
        if limits.tensor_cores.is_some() {
            info = info.push_next(&mut features.matrix);
        }
        let pushed_bytes = physical.pushed_bytes.min(MAX_PUSHED_BYTES);
        let pushed = [vk::PushConstantRange {
            stage_flags: vk::ShaderStageFlags::COMPUTE,
            offset: 0,
            size: pushed_bytes as u32,
        }];

        // SAFETY: the device offers each feature and extension, and has that many queues.
        unsafe {
            let raw = instance.create_device(physical.handle, &info, None).checked()?;
            let layout = vk::PipelineLayoutCreateInfo::default().push_constant_ranges(&pushed);
            Ok(Self {
                imports: physical
                    .import_alignment
                    .map(|alignment| (ext::external_memory_host::Device::new(instance, &raw), alignment)),
                memory_types: instance.get_physical_device_memory_properties(physical.handle),
                max_allocation: physical.properties.max_allocation,
                is_integrated: physical.properties.is_integrated,
                part_size: part_size(&physical.properties),
                family,
                layout: raw.create_pipeline_layout(&layout, None).checked()?,
                pushed_bytes,
                subgroup: physical.sets_subgroup.then_some(limits.subgroup as u32),
                compiler: physical.properties.driver.clone(),
                queues: (0..count).map(|index| Mutex::new(raw.get_device_queue(family, index))).collect(),
                next_queue: AtomicUsize::new(0),
                raw,
            })
        }
    }
}

impl Gpu for Device {
    type Memory = Allocation;
    type Pipeline = vk::Pipeline;
    type Queue = CommandQueue;

    fn allocate(&'static self, size: usize, kind: MemoryKind) -> Result<Allocation> {
        Allocation::new(self, size, kind)
    }

    unsafe fn import(&'static self, memory: *mut [u8]) -> Result<Allocation> {
        // SAFETY: the caller keeps the memory valid until the result is dropped.
        unsafe { Allocation::import(self, memory) }
    }

    fn compile(&'static self, source: &Source) -> Result<vk::Pipeline> {
        pipeline::build(self, source)
    }

    fn queue(&'static self) -> Result<CommandQueue> {
        CommandQueue::new(self, &self.queues[self.next_queue.fetch_add(1, Ordering::Relaxed) % self.queues.len()])
    }
}
