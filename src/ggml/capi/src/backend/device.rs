//! Devices, and the registrations that list them.

use crate::prelude::*;

/// A short name that no other device has, such as `CUDA0`.
#[export]
pub extern "C-unwind" fn ggml_backend_dev_name(device: Arg<Device>) -> *const c_char {
    device.name().as_ptr()
}

/// What the hardware calls itself.
#[export]
pub extern "C-unwind" fn ggml_backend_dev_description(device: Arg<Device>) -> *const c_char {
    device.description().as_ptr()
}

/// The device's memory, in bytes.
#[export]
pub extern "C-unwind" fn ggml_backend_dev_memory(device: Arg<Device>, free: Out<usize>, total: Out<usize>) {
    let memory = device.memory();
    store(free, memory.0);
    store(total, memory.1);
}

/// The kind of device.
#[export]
pub extern "C-unwind" fn ggml_backend_dev_type(device: Arg<Device>) -> CEnum<ggml_backend_dev_type> {
    device.kind()
}

/// Everything about the device.
#[export]
pub extern "C-unwind" fn ggml_backend_dev_get_props(device: Arg<Device>, props: Out<ggml_backend_dev_props>) {
    store(props, device.properties());
}

/// The device's registration.
#[export]
pub extern "C-unwind" fn ggml_backend_dev_backend_reg(device: Arg<Device>) -> Option<Registration> {
    device.registration()
}

/// A new backend on the device, or NULL. `params` is NULL or the device's own settings.
#[export]
pub extern "C-unwind" fn ggml_backend_dev_init(device: Arg<Device>, params: Option<Text>) -> Option<Owned<Backend>> {
    device.init(params.as_ref().map(Text::c_str))
}

/// The buffer type that the device computes in.
#[export]
pub extern "C-unwind" fn ggml_backend_dev_buffer_type(device: Arg<Device>) -> BufferType {
    device.buffer_type()
}

/// The type of pinned host memory, which the device copies from faster, or NULL.
#[export]
pub extern "C-unwind" fn ggml_backend_dev_host_buffer_type(device: Arg<Device>) -> Option<BufferType> {
    device.host_buffer_type()
}

/// A buffer of the device over the caller's memory, which must outlive it. NULL if the device cannot do that.
#[export]
pub unsafe extern "C-unwind" fn ggml_backend_dev_buffer_from_host_ptr(
    device: Arg<Device>,
    memory: *mut c_void,
    size: usize,
    max_tensor_size: usize,
) -> Option<Owned<Buffer>> {
    // SAFETY: the header demands memory that outlives the buffer.
    unsafe { device.wrap_host_memory(ptr::slice_from_raw_parts_mut(memory.cast(), size), max_tensor_size) }
}

/// Whether the device can compute this node.
#[export]
pub extern "C-unwind" fn ggml_backend_dev_supports_op(device: Arg<Device>, op: ConstArg<Tensor>) -> bool {
    device.supports(*op)
}

/// Whether the device can compute on tensors in this buffer type.
#[export]
pub extern "C-unwind" fn ggml_backend_dev_supports_buft(device: Arg<Device>, buft: Arg<BufferType>) -> bool {
    device.can_use(*buft)
}

/// Whether the node is so much work that copying its weights to the device pays.
#[export]
pub extern "C-unwind" fn ggml_backend_dev_offload_op(device: Arg<Device>, op: ConstArg<Tensor>) -> bool {
    device.wants_offload(*op)
}

/// The registration's name, such as `CUDA`.
#[export]
pub extern "C-unwind" fn ggml_backend_reg_name(reg: Arg<Registration>) -> *const c_char {
    reg.name().as_ptr()
}

/// How many devices the registration has.
#[export]
pub extern "C-unwind" fn ggml_backend_reg_dev_count(reg: Arg<Registration>) -> usize {
    reg.device_count()
}

/// One of them, or NULL.
#[export]
pub extern "C-unwind" fn ggml_backend_reg_dev_get(reg: Arg<Registration>, index: usize) -> Option<Device> {
    reg.device(index)
}

/// A function of the registration beyond the common interface, or NULL.
#[export]
pub extern "C-unwind" fn ggml_backend_reg_get_proc_address(reg: Arg<Registration>, name: Arg<Text>) -> *mut c_void {
    reg.procedure(name.c_str())
}
