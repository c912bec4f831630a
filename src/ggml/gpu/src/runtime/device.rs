//! A driver's devices, as ggml's.

use std::env;
use std::ffi::{CStr, CString};
use std::sync::{Mutex, OnceLock};

use ggml_abi::{Tensor, ggml_backend_dev_caps, ggml_backend_dev_type, ggml_guid, ggml_op};
use ggml_backend::implement::{DeviceImpl, EventImpl, RegistrationImpl};
use ggml_backend::{Backend, Buffer, BufferType, Device, Owned, Registration, error};

use super::backend::{Marker, Runner};
use super::buffer::{Block, Kind};
use super::card::Card;
use super::self_test;
use crate::driver::{Adapter, Limits, Place, Result};
use crate::lower::Target;

/// Makes a family of devices. `list` finds them on first use, and those that pass the self-test are offered. `guid`
/// marks its backends.
pub fn family<A: Adapter>(name: &'static CStr, guid: &'static ggml_guid, list: fn() -> Vec<A>) -> Registration {
    Registration::new(Family { name, guid, list, usable_limits: self_test::usable_limits, devices: OnceLock::new() })
}

/// For a driver that computes nothing.
#[cfg(test)]
pub fn untested_family<A: Adapter>(list: fn() -> Vec<A>) -> Registration {
    let usable_limits = |socket: &Socket<A>| Some(socket.adapter.facts().limits);
    Registration::new(Family { name: c"Idle", guid: &[0; 16], list, usable_limits, devices: OnceLock::new() })
}

struct Family<A: Adapter> {
    name: &'static CStr,
    guid: &'static ggml_guid,
    list: fn() -> Vec<A>,
    usable_limits: fn(&'static Socket<A>) -> Option<Limits>,
    devices: OnceLock<Vec<Device>>,
}

fn joined(name: &CStr, suffix: impl std::fmt::Display) -> CString {
    CString::new(format!("{}{suffix}", name.to_string_lossy())).unwrap_or_default()
}

impl<A: Adapter> RegistrationImpl for Family<A> {
    fn name(&self) -> &CStr {
        self.name
    }

    fn devices(&self, this: Registration) -> &[Device] {
        self.devices.get_or_init(|| {
            let mut devices = Vec::new();
            for adapter in (self.list)() {
                let name = joined(self.name, devices.len());
                let socket = &*Box::leak(Box::new(Socket { adapter, family: self.name, name, card: OnceLock::new() }));
                if let Some(limits) = (self.usable_limits)(socket) {
                    devices.push(self.device(this, socket, limits, devices.len()));
                }
            }
            devices
        })
    }
}

impl<A: Adapter> Family<A> {
    fn device(&self, this: Registration, socket: &'static Socket<A>, limits: Limits, index: usize) -> Device {
        let variable = |name| env::var(name).ok()?.trim().parse::<usize>().ok();
        let is_invariant = variable("GUANACO_GPU_INVARIANT").is_some_and(|value| value > 0);
        let device = GpuDevice {
            socket,
            target: Target { limits, is_invariant },
            guid: self.guid,
            host_name: joined(self.name, if index == 0 { "_Host".into() } else { format!("{index}_Host") }),
            least_offloaded: variable("GGML_OP_OFFLOAD_MIN_BATCH").unwrap_or(32),
            kinds: Default::default(),
        };
        let device = Device::new(this, device);
        // Wrapping host memory needs the type, but is not told the handle to make it with.
        device.buffer_type();
        device
    }
}

/// A device that is opened when it is first needed.
pub struct Socket<A: Adapter> {
    pub adapter: A,
    pub family: &'static CStr,
    pub name: CString,
    card: OnceLock<Result<Card<A::Gpu>>>,
}

impl<A: Adapter> Socket<A> {
    pub fn open(&self) -> Result<&Card<A::Gpu>> {
        let open = || self.adapter.open().and_then(|gpu| Card::new(self.name.clone(), gpu));
        self.card.get_or_init(open).as_ref().map_err(Clone::clone)
    }

    /// Logs why, if it cannot be opened.
    pub fn card(&self) -> Option<&Card<A::Gpu>> {
        self.open().inspect_err(|cause| error!("cannot open {}: {cause}", self.name.to_string_lossy())).ok()
    }

    pub fn is_lost(&self) -> bool {
        matches!(self.card.get(), Some(Ok(card)) if card.has_failed())
    }
}

struct GpuDevice<A: Adapter> {
    socket: &'static Socket<A>,
    target: Target,
    guid: &'static ggml_guid,
    host_name: CString,
    /// From this many tokens on, a node is worth copying its weights for.
    least_offloaded: usize,
    /// By [`Place`].
    kinds: [OnceLock<BufferType>; 2],
}

impl<A: Adapter> GpuDevice<A> {
    fn kind_for(&self, this: Device, place: Place, name: &CStr) -> BufferType {
        let make = || BufferType::new(Some(this), Kind { socket: self.socket, name: name.into(), place });
        *self.kinds[place as usize].get_or_init(make)
    }
}

impl<A: Adapter> DeviceImpl for GpuDevice<A> {
    fn name(&self) -> &CStr {
        &self.socket.name
    }

    fn description(&self) -> &CStr {
        &self.socket.adapter.facts().description
    }

    fn id(&self) -> Option<&CStr> {
        self.socket.adapter.facts().pci_address.as_deref()
    }

    fn memory(&self) -> (usize, usize) {
        self.socket.adapter.memory()
    }

    fn kind(&self) -> ggml_backend_dev_type {
        if self.socket.adapter.facts().is_integrated { ggml_backend_dev_type::IGPU } else { ggml_backend_dev_type::GPU }
    }

    fn capabilities(&self) -> ggml_backend_dev_caps {
        let buffer_from_host_ptr = self.socket.adapter.facts().maps_files;
        ggml_backend_dev_caps {
            r#async: true,
            host_buffer: true,
            buffer_from_host_ptr,
            events: true,
            mmap_support: true,
        }
    }

    fn init(&self, this: Device, _params: Option<&CStr>) -> Option<Owned<Backend>> {
        let report = |cause: &_| error!("cannot start a queue on {}: {cause}", self.name().to_string_lossy());
        Some(Backend::new(this, self.guid, Runner::new(self.socket.card()?, self.target).inspect_err(report).ok()?))
    }

    fn buffer_type(&self, this: Device) -> BufferType {
        self.kind_for(this, Place::Device, self.name())
    }

    fn host_buffer_type(&self, this: Device) -> Option<BufferType> {
        Some(self.kind_for(this, Place::Host, &self.host_name))
    }

    unsafe fn wrap_host_memory(&self, memory: *mut [u8], _max_tensor_size: usize) -> Option<Owned<Buffer>> {
        // SAFETY: the caller's promise.
        unsafe { Block::wrap(self.socket.card()?, *self.kinds[Place::Device as usize].get()?, memory) }
    }

    fn supports(&self, node: Tensor) -> bool {
        self.target.supports(node)
    }

    fn can_use(&self, this: Device, memory: BufferType) -> bool {
        memory == self.buffer_type(this)
    }

    fn wants_offload(&self, node: Tensor) -> bool {
        let tokens = match node.op() {
            ggml_op::GET_ROWS => 0,
            ggml_op::MUL_MAT => node.ne()[1],
            ggml_op::MUL_MAT_ID | ggml_op::ROPE | ggml_op::ROPE_BACK => node.ne()[2],
            _ => node.n_rows(),
        };
        tokens >= self.least_offloaded.max(1)
    }

    fn new_event(&self) -> Option<Box<dyn EventImpl>> {
        Some(Box::new(Marker::<A::Gpu>(Mutex::new(None))))
    }
}
