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
use crate::driver::{Adapter, Place};
use crate::lower::Target;

/// Makes a family of devices. `list` finds them on first use. `guid` marks its back ends.
pub fn family<A: Adapter>(name: &'static CStr, guid: &'static ggml_guid, list: fn() -> Vec<A>) -> Registration {
    Registration::new(Family { name, guid, list, devices: OnceLock::new() })
}

struct Family<A> {
    name: &'static CStr,
    guid: &'static ggml_guid,
    list: fn() -> Vec<A>,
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
        let variable = |name| env::var(name).ok()?.trim().parse::<usize>().ok();
        let device = |(index, adapter): (usize, A)| {
            let is_invariant = variable("GUANACO_GPU_INVARIANT").is_some_and(|value| value > 0);
            let target = Target { limits: adapter.facts().limits, is_invariant };
            let socket = Socket { adapter, name: joined(self.name, index), target, card: OnceLock::new() };
            let device = GpuDevice {
                socket: Box::leak(Box::new(socket)),
                guid: self.guid,
                host_name: joined(self.name, if index == 0 { "_Host".into() } else { format!("{index}_Host") }),
                least_offloaded: variable("GGML_OP_OFFLOAD_MIN_BATCH").unwrap_or(32),
                kinds: Default::default(),
            };
            let device = Device::new(this, device);
            // Wrapping host memory needs the type, but is not told the handle to make it with.
            device.buffer_type();
            device
        };
        self.devices.get_or_init(|| (self.list)().into_iter().enumerate().map(device).collect())
    }
}

/// A device that is opened when it is first needed.
pub struct Socket<A: Adapter> {
    pub adapter: A,
    name: CString,
    target: Target,
    card: OnceLock<Option<Card<A::Gpu>>>,
}

impl<A: Adapter> Socket<A> {
    pub fn card(&self) -> Option<&Card<A::Gpu>> {
        let open = || self.adapter.open().and_then(|gpu| Card::new(self.name.clone(), gpu, self.target));
        let report = |cause: &_| error!("cannot open {}: {cause}", self.name.to_string_lossy());
        self.card.get_or_init(|| open().inspect_err(report).ok()).as_ref()
    }
}

struct GpuDevice<A: Adapter> {
    socket: &'static Socket<A>,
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
        Some(Backend::new(this, self.guid, Runner::new(self.socket.card()?).inspect_err(report).ok()?))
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
        self.socket.target.supports(node)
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
