//! A driver's devices, as ggml's.

use std::env;
use std::ffi::{CStr, CString};
use std::sync::{Arc, Mutex, OnceLock};

use ggml_abi::{Tensor, ggml_backend_dev_caps, ggml_backend_dev_type, ggml_guid, ggml_op};
use ggml_backend::implement::{DeviceImpl, EventImpl, RegistrationImpl};
use ggml_backend::{Backend, Buffer, BufferType, Device, Owned, Registration, error, warn};

use super::backend::{GpuBackend, GpuEvent};
use super::buffer::{GpuBuffer, GpuBufferType};
use super::open_device::OpenDevice;
use super::self_test;
use super::tuner::{Tuner, preferred_variant};
use super::windows::windows;
use crate::driver::{Adapter, Error, Limits, MemoryKind, Result};
use crate::lower::Target;
use crate::tuning::SHARED;

/// Makes the registration of a driver's devices. `list` finds them on first use, and those that pass the self-test are
/// offered. `guid` marks its backends.
pub fn registration<A: Adapter>(name: &'static CStr, guid: &'static ggml_guid, list: fn() -> Vec<A>) -> Registration {
    Registration::new(GpuRegistration {
        name,
        guid,
        list,
        usable_limits: self_test::usable_limits,
        devices: OnceLock::new(),
    })
}

/// For a driver that computes nothing.
#[cfg(test)]
pub fn untested_registration<A: Adapter>(list: fn() -> Vec<A>) -> Registration {
    let usable_limits = |lazy: &LazyDevice<A>| Some(lazy.adapter.properties().limits);
    Registration::new(GpuRegistration { name: c"Idle", guid: &[0; 16], list, usable_limits, devices: OnceLock::new() })
}

struct GpuRegistration<A: Adapter> {
    name: &'static CStr,
    guid: &'static ggml_guid,
    list: fn() -> Vec<A>,
    usable_limits: fn(&'static LazyDevice<A>) -> Option<Limits>,
    devices: OnceLock<Vec<Device>>,
}

fn joined(name: &CStr, suffix: impl std::fmt::Display) -> CString {
    CString::new(format!("{}{suffix}", name.to_string_lossy())).unwrap_or_default()
}

impl<A: Adapter> RegistrationImpl for GpuRegistration<A> {
    fn name(&self) -> &CStr {
        self.name
    }

    fn devices(&self, this: Registration) -> &[Device] {
        self.devices.get_or_init(|| {
            let mut devices = Vec::new();
            for adapter in (self.list)() {
                let name = joined(self.name, devices.len());
                let lazy = &*Box::leak(Box::new(LazyDevice {
                    adapter,
                    backend_name: self.name,
                    name,
                    device: OnceLock::new(),
                }));
                if let Some(limits) = (self.usable_limits)(lazy) {
                    devices.push(self.device(this, lazy, limits, devices.len()));
                }
            }
            devices
        })
    }
}

impl<A: Adapter> GpuRegistration<A> {
    fn device(&self, this: Registration, lazy: &'static LazyDevice<A>, limits: Limits, index: usize) -> Device {
        let variable = |name| env::var(name).ok()?.trim().parse::<usize>().ok();
        let is_invariant = variable("GUANACO_GPU_INVARIANT").is_some_and(|value| value > 0);
        // A driver's kernels are all for tensor cores, which may have failed the self-test.
        let uses_driver_kernels = limits.tensor_cores.is_some() && preferred_variant().as_deref() != Some(SHARED);
        let driver_kernels = lazy.adapter.driver_kernels().filter(|_| uses_driver_kernels);
        let target = Target { limits, is_invariant, driver_kernels };
        let device = GpuDevice {
            lazy,
            target,
            tuner: driver_kernels.map(|kernels| Tuner::new(kernels, target, lazy.adapter.properties()).into()),
            guid: self.guid,
            host_name: joined(self.name, if index == 0 { "_Host".into() } else { format!("{index}_Host") }),
            min_offload_batch: variable("GGML_OP_OFFLOAD_MIN_BATCH").unwrap_or(32),
            buffer_types: Default::default(),
        };
        let device = Device::new(this, device);
        // Wrapping host memory needs the type, but is not told the handle to make it with.
        device.buffer_type();
        device
    }
}

/// A device that is opened when it is first needed.
pub struct LazyDevice<A: Adapter> {
    pub adapter: A,
    pub backend_name: &'static CStr,
    pub name: CString,
    device: OnceLock<Result<OpenDevice<A::Gpu>>>,
}

impl<A: Adapter> LazyDevice<A> {
    pub fn open(&self) -> Result<&OpenDevice<A::Gpu>> {
        let open = || self.adapter.open().and_then(|gpu| OpenDevice::new(self.name.clone(), gpu));
        self.device.get_or_init(open).as_ref().map_err(Clone::clone)
    }

    /// For a new backend or buffer, with which a program may be starting over after a failure.
    pub fn open_or_log(&self) -> Option<&OpenDevice<A::Gpu>> {
        let device = self.open().inspect_err(|cause| error!("cannot open {}: {cause}", self.name.to_string_lossy()));
        device.ok().inspect(|device| device.recover())
    }

    pub fn is_lost(&self) -> bool {
        matches!(self.device.get(), Some(Ok(device)) if device.has_failed())
    }
}

struct GpuDevice<A: Adapter> {
    lazy: &'static LazyDevice<A>,
    target: Target,
    tuner: Option<Arc<Tuner>>,
    guid: &'static ggml_guid,
    host_name: CString,
    /// From this many tokens on, a node is worth copying its weights for.
    min_offload_batch: usize,
    /// By [`MemoryKind`].
    buffer_types: [OnceLock<BufferType>; 2],
}

impl<A: Adapter> GpuDevice<A> {
    fn buffer_type_for(&self, this: Device, kind: MemoryKind, name: &CStr) -> BufferType {
        let make = || BufferType::new(Some(this), GpuBufferType { lazy: self.lazy, name: name.into(), kind });
        *self.buffer_types[kind as usize].get_or_init(make)
    }
}

impl<A: Adapter> DeviceImpl for GpuDevice<A> {
    fn name(&self) -> &CStr {
        &self.lazy.name
    }

    fn description(&self) -> &CStr {
        &self.lazy.adapter.properties().description
    }

    fn id(&self) -> Option<&CStr> {
        self.lazy.adapter.properties().pci_address.as_deref()
    }

    fn memory(&self) -> (usize, usize) {
        self.lazy.adapter.memory()
    }

    fn kind(&self) -> ggml_backend_dev_type {
        if self.lazy.adapter.properties().is_integrated {
            ggml_backend_dev_type::IGPU
        } else {
            ggml_backend_dev_type::GPU
        }
    }

    fn capabilities(&self) -> ggml_backend_dev_caps {
        let buffer_from_host_ptr = self.lazy.adapter.properties().maps_files;
        ggml_backend_dev_caps {
            r#async: true,
            host_buffer: self.lazy.adapter.offers_pinned_memory(),
            buffer_from_host_ptr,
            events: true,
            mmap_support: true,
        }
    }

    fn init(&self, this: Device, _params: Option<&CStr>) -> Option<Owned<Backend>> {
        let report = |cause: &_| error!("cannot start a queue on {}: {cause}", self.name().to_string_lossy());
        let backend =
            GpuBackend::new(self.lazy.open_or_log()?, self.target, self.tuner.clone()).inspect_err(report).ok()?;
        Some(Backend::new(this, self.guid, backend))
    }

    fn buffer_type(&self, this: Device) -> BufferType {
        self.buffer_type_for(this, MemoryKind::Device, self.name())
    }

    fn host_buffer_type(&self, this: Device) -> Option<BufferType> {
        self.lazy.adapter.offers_pinned_memory().then(|| self.buffer_type_for(this, MemoryKind::Host, &self.host_name))
    }

    unsafe fn wrap_host_memory(&self, memory: *mut [u8], max_tensor_size: usize) -> Option<Owned<Buffer>> {
        let device = self.lazy.open_or_log()?;
        let buffer_type = *self.buffer_types[MemoryKind::Device as usize].get()?;
        let max_allocation = self.lazy.adapter.properties().max_allocation;
        let buffer = match windows(memory.len(), max_allocation, max_tensor_size) {
            // SAFETY: the ranges lie in the memory, which the caller keeps valid while the buffer is in use.
            Some(ranges) => unsafe { GpuBuffer::wrap(device, buffer_type, memory, &ranges) },
            None => Err(Error::Other(format!(
                "a tensor of {max_tensor_size} bytes is too large for buffers of {max_allocation}"
            ))),
        };
        buffer.inspect_err(|cause| warn!("{} cannot use host memory: {cause}", self.name().to_string_lossy())).ok()
    }

    fn supports(&self, node: Tensor) -> bool {
        self.target.supports(node)
    }

    fn can_use(&self, this: Device, memory: BufferType) -> bool {
        memory == self.buffer_type(this)
    }

    fn wants_offload(&self, node: Tensor) -> bool {
        let n_tokens = match node.op() {
            ggml_op::GET_ROWS => 0,
            ggml_op::MUL_MAT => node.ne()[1],
            ggml_op::MUL_MAT_ID | ggml_op::ROPE | ggml_op::ROPE_BACK => node.ne()[2],
            _ => node.n_rows(),
        };
        n_tokens >= self.min_offload_batch.max(1)
    }

    fn new_event(&self) -> Option<Box<dyn EventImpl>> {
        Some(Box::new(GpuEvent::<A::Gpu> { recorded: Mutex::new(None) }))
    }
}
