//! Devices, and the registrations that list them.

use std::any::Any;
use std::ffi::{CStr, c_char, c_void};
use std::ptr;

use ggml_abi::*;

use super::backend::{event_free, event_synchronize};
use super::{EventImpl, context, is, leak};
use crate::exception::catch_logged;
use crate::{Backend, Buffer, BufferType, Device, Event, Owned, Registration};

pub trait RegistrationImpl: Any + Send + Sync {
    fn name(&self) -> &CStr;

    /// The same devices on every call: make them once, with `Device::new(this, ..)`.
    fn devices(&self, this: Registration) -> &[Device];

    /// A function beyond the common interface, or null.
    fn procedure(&self, _name: &CStr) -> *mut c_void {
        ptr::null_mut()
    }
}

table! { Registration, RegistrationImpl, this, registration;
    fn registration_name() -> *const c_char { registration.name().as_ptr() }
    fn device_count() -> usize { registration.devices(this).len() }
    fn device_at(index: usize) -> Option<Device> { registration.devices(this).get(index).copied() }
    fn procedure(name: *const c_char) -> *mut c_void {
        // SAFETY: the interface passes a C string.
        let name = unsafe { CStr::from_ptr(name) };
        crate::failure::procedure(name).unwrap_or_else(|| registration.procedure(name))
    }
}

impl Registration {
    pub fn new(implementation: impl RegistrationImpl) -> Self {
        let iface = ggml_backend_reg_i {
            get_name: entry!(registration_name),
            get_device_count: entry!(device_count),
            get_device: entry!(device_at),
            get_proc_address: entry!(procedure),
        };
        let context = context::<dyn RegistrationImpl>(Box::new(implementation));
        leak!(Self, ggml_backend_reg { api_version: GGML_BACKEND_API_VERSION, iface, context })
    }

    fn is_implemented_here(self) -> bool {
        is(field!(self.iface.get_name), registration_name as _)
    }
}

pub trait DeviceImpl: Any + Send + Sync {
    /// A short name that no other device has, such as `CUDA0`.
    fn name(&self) -> &CStr;

    fn description(&self) -> &CStr;

    /// Free and total bytes.
    fn memory(&self) -> (usize, usize);

    fn kind(&self) -> ggml_backend_dev_type;

    fn capabilities(&self) -> ggml_backend_dev_caps;

    /// Returns `Backend::new(this, ..)`, or logs why not.
    fn init(&self, this: Device, params: Option<&CStr>) -> Option<Owned<Backend>>;

    /// The buffer type that the device computes in: the same on every call.
    fn buffer_type(&self, this: Device) -> BufferType;

    fn supports(&self, node: Tensor) -> bool;

    /// Whether the device can compute on tensors in this buffer type.
    fn can_use(&self, this: Device, memory: BufferType) -> bool;

    /// A PCI address such as `0000:01:00.0`.
    fn id(&self) -> Option<&CStr> {
        None
    }

    /// The type of pinned host memory, which the device copies from faster.
    fn host_buffer_type(&self, _this: Device) -> Option<BufferType> {
        None
    }

    /// # Safety
    /// The memory stays valid while the buffer is in use.
    unsafe fn wrap_host_memory(&self, _memory: *mut [u8], _max_tensor_size: usize) -> Option<Owned<Buffer>> {
        None
    }

    /// Whether the node is worth copying its weights from the host for.
    fn wants_offload(&self, _node: Tensor) -> bool {
        false
    }

    fn new_event(&self) -> Option<Box<dyn EventImpl>> {
        None
    }
}

table! { Device, DeviceImpl, this, device;
    fn name() -> *const c_char { device.name().as_ptr() }
    fn description() -> *const c_char { device.description().as_ptr() }
    fn memory(free: *mut usize, total: *mut usize) {
        // SAFETY: the interface passes places for both.
        unsafe { (*free, *total) = device.memory() }
    }
    fn kind() -> CEnum<ggml_backend_dev_type> { device.kind().into() }
    fn properties(out: *mut ggml_backend_dev_props) {
        // SAFETY: the interface passes a place for them.
        unsafe { out.write(properties_of(device)) }
    }
    fn init(params: *const c_char) -> Option<Backend> {
        // SAFETY: the interface passes null or a C string.
        let params = (!params.is_null()).then(|| unsafe { CStr::from_ptr(params) });
        catch_logged("start a backend", || device.init(this, params))?.map(Owned::release)
    }
    fn buffer_type() -> BufferType { device.buffer_type(this) }
    fn host_buffer_type() -> Option<BufferType> { device.host_buffer_type(this) }
    fn wrap(memory: *mut u8, size: usize, max_tensor_size: usize) -> Option<Buffer> {
        // SAFETY: the interface makes the same demand of its caller.
        unsafe { device.wrap_host_memory(ptr::slice_from_raw_parts_mut(memory, size), max_tensor_size) }.map(Owned::release)
    }
    fn supports(node: Tensor) -> bool { device.supports(node) }
    fn can_use(memory: BufferType) -> bool { device.can_use(this, memory) }
    fn wants_offload(node: Tensor) -> bool { device.wants_offload(node) }
    fn event_new() -> Option<Event> {
        device.new_event().map(|event| leak!(Event, ggml_backend_event { device: this.as_ptr(), context: context(event) }))
    }
}

fn properties_of(device: &dyn DeviceImpl) -> ggml_backend_dev_props {
    let (memory_free, memory_total) = device.memory();
    ggml_backend_dev_props {
        name: device.name().as_ptr(),
        description: device.description().as_ptr(),
        memory_free,
        memory_total,
        r#type: device.kind().into(),
        device_id: device.id().map_or(ptr::null(), CStr::as_ptr),
        caps: device.capabilities(),
    }
}

impl Device {
    pub fn new(registration: Registration, implementation: impl DeviceImpl) -> Self {
        let iface = ggml_backend_device_i {
            get_name: entry!(name),
            get_description: entry!(description),
            get_memory: entry!(memory),
            get_type: entry!(kind),
            get_props: entry!(properties),
            init_backend: entry!(init),
            get_buffer_type: entry!(buffer_type),
            get_host_buffer_type: entry!(host_buffer_type),
            buffer_from_host_ptr: entry!(wrap),
            supports_op: entry!(supports),
            supports_buft: entry!(can_use),
            offload_op: entry!(wants_offload),
            event_new: entry!(event_new),
            event_free: entry!(event_free),
            event_synchronize: entry!(event_synchronize),
        };
        let context = context::<dyn DeviceImpl>(Box::new(implementation));
        leak!(Self, ggml_backend_device { iface, reg: registration.as_ptr(), context })
    }

    pub(super) fn is_implemented_here(self) -> bool {
        is(field!(self.iface.get_name), name as _)
    }
}
