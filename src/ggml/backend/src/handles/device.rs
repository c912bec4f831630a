//! Devices, and the registrations that list them.

use std::ffi::{CStr, c_int, c_void};
use std::ptr;

use ggml_abi::*;

use super::{Backend, Buffer, BufferType, Event, Owned, own, text};
use crate::abort;
use crate::exception::catch_logged;

handle! {
    /// A backend's registration, which lists its devices, such as all CUDA devices.
    pub struct Registration(ggml_backend_reg);
}

impl Registration {
    /// Nothing else may be asked of a registration unless this is [`GGML_BACKEND_API_VERSION`].
    pub fn api_version(self) -> c_int {
        field!(self.api_version)
    }

    pub fn name(&self) -> &CStr {
        text(self, call!(self.get_name()))
    }

    pub fn device_count(self) -> usize {
        call!(self.get_device_count())
    }

    pub fn device(self, index: usize) -> Option<Device> {
        if index < self.device_count() { adopt!(Device, call!(self.get_device(index))) } else { None }
    }

    pub fn devices(self) -> impl Iterator<Item = Device> {
        (0..self.device_count()).filter_map(move |index| self.device(index))
    }

    /// A function beyond the common interface, or null.
    pub fn procedure(self, name: &CStr) -> *mut c_void {
        try_call!(self.get_proc_address(name.as_ptr())).unwrap_or(ptr::null_mut())
    }
}

handle! {
    /// One processor and its memory.
    pub struct Device(ggml_backend_device);
}

impl Device {
    pub fn name(&self) -> &CStr {
        text(self, call!(self.get_name()))
    }

    pub fn description(&self) -> &CStr {
        text(self, call!(self.get_description()))
    }

    /// Free and total bytes.
    pub fn memory(self) -> (usize, usize) {
        let mut free = 0;
        let mut total = 0;
        call!(self.get_memory(&mut free, &mut total));
        (free, total)
    }

    pub fn kind(self) -> CEnum<ggml_backend_dev_type> {
        call!(self.get_type())
    }

    pub fn properties(self) -> ggml_backend_dev_props {
        // SAFETY: the struct holds only numbers and pointers, so zero is a value of each field.
        let mut properties: ggml_backend_dev_props = unsafe { std::mem::zeroed() };
        call!(self.get_props(&mut properties));
        properties
    }

    pub fn registration(self) -> Option<Registration> {
        adopt!(Registration, field!(self.reg))
    }

    pub fn init(self, params: Option<&CStr>) -> Option<Owned<Backend>> {
        let params = params.map_or(ptr::null(), CStr::as_ptr);
        own(adopt!(Backend, catch_logged("start a backend", || call!(self.init_backend(params)))?))
    }

    /// The buffer type that the device computes in.
    pub fn buffer_type(self) -> BufferType {
        adopt!(BufferType, call!(self.get_buffer_type())).unwrap_or_else(|| abort!("a device has no buffer type"))
    }

    /// The type of pinned host memory, which the device copies from faster.
    pub fn host_buffer_type(self) -> Option<BufferType> {
        adopt!(BufferType, try_call!(self.get_host_buffer_type())?)
    }

    /// # Safety
    /// The memory must stay valid while the buffer is in use.
    pub unsafe fn wrap_host_memory(self, memory: *mut [u8], max_tensor_size: usize) -> Option<Owned<Buffer>> {
        let wrap = || try_call!(self.buffer_from_host_ptr(memory.cast(), memory.len(), max_tensor_size));
        own(adopt!(Buffer, catch_logged("wrap host memory", wrap)??))
    }

    pub fn supports(self, node: Tensor) -> bool {
        call!(self.supports_op(node.as_ptr()))
    }

    /// Whether the device can compute on tensors in this buffer type.
    pub fn can_use(self, memory: BufferType) -> bool {
        call!(self.supports_buft(memory.as_ptr()))
    }

    /// Whether the node is worth copying its weights from the host for.
    pub fn wants_offload(self, node: Tensor) -> bool {
        try_call!(self.offload_op(node.as_ptr())).unwrap_or(false)
    }

    /// `None` if the device has no events.
    pub fn new_event(self) -> Option<Owned<Event>> {
        own(adopt!(Event, catch_logged("make an event", || try_call!(self.event_new()))??))
    }
}
