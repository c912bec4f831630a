//! A buffer with memory of its own.

use std::ptr;

use ash::vk;
use ggml_gpu::driver::{Error, Memory, MemoryKind, Result};

use crate::Checked;
use crate::device::Device;

type Flags = vk::MemoryPropertyFlags;

const VISIBLE: Flags = Flags::from_raw(Flags::HOST_VISIBLE.as_raw() | Flags::HOST_COHERENT.as_raw());
const FROM_HOST: vk::ExternalMemoryHandleTypeFlags = vk::ExternalMemoryHandleTypeFlags::HOST_ALLOCATION_EXT;

pub struct Allocation {
    device: &'static Device,
    pub buffer: vk::Buffer,
    memory: vk::DeviceMemory,
    address: u64,
    host: Option<usize>,
    is_uncached: bool,
    size: usize,
}

impl Allocation {
    pub fn new(device: &'static Device, size: usize, kind: MemoryKind) -> Result<Self> {
        let preferences: &[Flags] = match kind {
            MemoryKind::Host => &[VISIBLE | Flags::HOST_CACHED, VISIBLE],
            MemoryKind::Device if device.is_integrated => &[VISIBLE | Flags::DEVICE_LOCAL, VISIBLE],
            MemoryKind::Device => &[Flags::DEVICE_LOCAL],
        };
        let mut this = Self::with_preferences(device, size, preferences)?;
        // Where pinned memory is uncached, so is the staging memory that a copy would go to.
        this.is_uncached &= kind == MemoryKind::Device;
        Ok(this)
    }

    /// For what the host writes once and kernels read often.
    pub fn for_constants(device: &'static Device, size: usize) -> Result<Self> {
        Self::with_preferences(device, size, &[VISIBLE | Flags::DEVICE_LOCAL, VISIBLE])
    }

    /// Memory with the first of these properties that there is room in. It is mapped if the last asks for that.
    fn with_preferences(device: &'static Device, size: usize, preferences: &[Flags]) -> Result<Self> {
        let mut this = Self::without_memory(device, size, false)?;
        // SAFETY: the buffer is valid.
        let needs = unsafe { device.raw.get_buffer_memory_requirements(this.buffer) };
        let mut types =
            preferences.iter().filter_map(|&wanted| device.first_type(needs.memory_type_bits, wanted, needs.size));
        let index = types.find(|&index| this.bind(needs.size, index, None).is_ok()).ok_or(Error::OutOfMemory)?;
        this.is_uncached =
            !device.memory_types.memory_types[index as usize].property_flags.contains(Flags::HOST_CACHED);
        if preferences.iter().all(|wanted| wanted.contains(VISIBLE)) {
            // SAFETY: the memory is visible to the host, and not yet mapped.
            let host = unsafe { device.raw.map_memory(this.memory, 0, vk::WHOLE_SIZE, vk::MemoryMapFlags::empty()) };
            this.host = Some(host.checked()?.expose_provenance());
        }
        Ok(this)
    }

    /// # Safety
    /// The memory stays valid until the result is dropped.
    pub unsafe fn import(device: &'static Device, bytes: *mut [u8]) -> Result<Self> {
        let refusal = || Error::Other("the driver does not import this memory".into());
        let (functions, alignment) = device.imports.as_ref().ok_or_else(refusal)?;
        let start = bytes.cast::<std::ffi::c_void>().map_addr(|address| address - address % alignment);
        let size = (bytes.addr() + bytes.len().max(1)).next_multiple_of(*alignment) - start.addr();
        let mut this = Self::without_memory(device, size, true)?;
        let mut offered = Default::default();
        // SAFETY: the pointer is aligned, and lies in the same page as valid memory.
        let needs = unsafe {
            let ask = functions.fp().get_memory_host_pointer_properties_ext;
            ask(device.raw.handle(), FROM_HOST, start, &mut offered).result().checked()?;
            device.raw.get_buffer_memory_requirements(this.buffer)
        };
        let index =
            device.first_type(needs.memory_type_bits & offered.memory_type_bits, VISIBLE, 0).ok_or_else(refusal)?;
        let source = vk::ImportMemoryHostPointerInfoEXT::default().handle_type(FROM_HOST).host_pointer(start);
        this.bind(size as u64, index, Some(source))?;
        this.host = Some(start.expose_provenance());
        Ok(this)
    }

    fn without_memory(device: &'static Device, size: usize, is_imported: bool) -> Result<Self> {
        if size > device.max_allocation {
            return Err(Error::Other(format!("a buffer can have {} bytes at most", device.max_allocation)));
        }
        type Usage = vk::BufferUsageFlags;
        let usage = Usage::STORAGE_BUFFER | Usage::SHADER_DEVICE_ADDRESS | Usage::TRANSFER_SRC | Usage::TRANSFER_DST;
        let mut external = vk::ExternalMemoryBufferCreateInfo::default().handle_types(FROM_HOST);
        let mut info = vk::BufferCreateInfo::default().size(size as u64).usage(usage);
        if is_imported {
            info = info.push_next(&mut external);
        }
        // SAFETY: the size is within the device's limit.
        let buffer = unsafe { device.raw.create_buffer(&info, None) }.checked()?;
        Ok(Self { device, buffer, memory: vk::DeviceMemory::null(), address: 0, host: None, is_uncached: false, size })
    }

    fn bind(&mut self, size: u64, index: u32, mut source: Option<vk::ImportMemoryHostPointerInfoEXT>) -> Result {
        let raw = &self.device.raw;
        let mut flags = vk::MemoryAllocateFlagsInfo::default().flags(vk::MemoryAllocateFlags::DEVICE_ADDRESS);
        let mut info =
            vk::MemoryAllocateInfo::default().allocation_size(size).memory_type_index(index).push_next(&mut flags);
        if let Some(source) = &mut source {
            info = info.push_next(source);
        }
        // SAFETY: the type and the size suit the buffer, which has no memory yet.
        unsafe {
            let memory = raw.allocate_memory(&info, None).checked()?;
            raw.bind_buffer_memory(self.buffer, memory, 0).inspect_err(|_| raw.free_memory(memory, None)).checked()?;
            self.memory = memory;
            self.address = raw.get_buffer_device_address(&vk::BufferDeviceAddressInfo::default().buffer(self.buffer));
        }
        Ok(())
    }
}

impl Device {
    /// Drivers list the types with the fewest properties first.
    fn first_type(&self, allowed: u32, wanted: Flags, size: u64) -> Option<u32> {
        let fits = |&(index, ty): &(u32, &vk::MemoryType)| {
            allowed >> index & 1 == 1
                && ty.property_flags.contains(wanted)
                && self.memory_types.memory_heaps[ty.heap_index as usize].size >= size
        };
        (0..).zip(self.memory_types.memory_types_as_slice()).find(fits).map(|(index, _)| index)
    }
}

impl Memory for Allocation {
    fn address(&self) -> u64 {
        self.address
    }

    fn host(&self) -> Option<*mut u8> {
        self.host.map(ptr::with_exposed_provenance_mut)
    }

    fn is_uncached(&self) -> bool {
        self.is_uncached
    }

    fn size(&self) -> usize {
        self.size
    }
}

impl Drop for Allocation {
    fn drop(&mut self) {
        // SAFETY: whoever queued work on the memory promised to keep it until that was done. A null handle is ignored.
        unsafe {
            self.device.raw.destroy_buffer(self.buffer, None);
            self.device.raw.free_memory(self.memory, None);
        }
    }
}
