//! What a backend implements: the types of `ggml-backend-impl.h`.

use std::ffi::{c_char, c_int, c_void};

use crate::*;

/// The version of these layouts. A plug-in with another is not loaded.
pub const GGML_BACKEND_API_VERSION: c_int = 3;

/// The functions of a buffer type.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct ggml_backend_buffer_type_i {
    pub get_name: Option<unsafe extern "C" fn(buft: ggml_backend_buffer_type_t) -> *const c_char>,
    /// NULL if there is not enough memory.
    pub alloc_buffer:
        Option<unsafe extern "C" fn(buft: ggml_backend_buffer_type_t, size: usize) -> ggml_backend_buffer_t>,
    /// Optional. Allocates a buffer for these tensors and places them in it.
    pub alloc_buffer_n: Option<
        unsafe extern "C" fn(
            buft: ggml_backend_buffer_type_t,
            tensors: *mut *mut ggml_tensor,
            n_tensors: c_int,
        ) -> ggml_backend_buffer_t,
    >,
    pub get_alignment: Option<unsafe extern "C" fn(buft: ggml_backend_buffer_type_t) -> usize>,
    /// Optional. The size of the largest buffer.
    pub get_max_size: Option<unsafe extern "C" fn(buft: ggml_backend_buffer_type_t) -> usize>,
    /// Optional. The bytes that a tensor takes in a buffer, if that is more than its bytes.
    pub get_alloc_size:
        Option<unsafe extern "C" fn(buft: ggml_backend_buffer_type_t, tensor: *const ggml_tensor) -> usize>,
    /// Optional. The room that `alloc_buffer_n` would take.
    pub get_alloc_size_n: Option<
        unsafe extern "C" fn(
            buft: ggml_backend_buffer_type_t,
            tensors: *mut *mut ggml_tensor,
            n_tensors: c_int,
        ) -> usize,
    >,
    /// Optional. Whether `data` is a plain pointer to the tensor's ordinary layout.
    pub is_host: Option<unsafe extern "C" fn(buft: ggml_backend_buffer_type_t) -> bool>,
}

/// A buffer type.
#[repr(C)]
#[derive(Debug)]
pub struct ggml_backend_buffer_type {
    pub iface: ggml_backend_buffer_type_i,
    pub device: ggml_backend_dev_t,
    pub context: *mut c_void,
}

/// The functions of a buffer. Offsets and sizes are in bytes of the tensor's ordinary layout.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct ggml_backend_buffer_i {
    /// Optional. Frees the memory and `context`, but not the `ggml_backend_buffer`.
    pub free_buffer: Option<unsafe extern "C" fn(buffer: ggml_backend_buffer_t)>,
    /// The address that tensors are placed from. It need not be a host address, but is not NULL.
    pub get_base: Option<unsafe extern "C" fn(buffer: ggml_backend_buffer_t) -> *mut c_void>,
    /// Optional. Told of each tensor that is placed in the buffer.
    pub init_tensor:
        Option<unsafe extern "C" fn(buffer: ggml_backend_buffer_t, tensor: *mut ggml_tensor) -> CEnum<ggml_status>>,
    /// Optional.
    pub memset_tensor: Option<
        unsafe extern "C" fn(
            buffer: ggml_backend_buffer_t,
            tensor: *mut ggml_tensor,
            value: u8,
            offset: usize,
            size: usize,
        ),
    >,
    pub set_tensor: Option<
        unsafe extern "C" fn(
            buffer: ggml_backend_buffer_t,
            tensor: *mut ggml_tensor,
            data: *const c_void,
            offset: usize,
            size: usize,
        ),
    >,
    pub get_tensor: Option<
        unsafe extern "C" fn(
            buffer: ggml_backend_buffer_t,
            tensor: *const ggml_tensor,
            data: *mut c_void,
            offset: usize,
            size: usize,
        ),
    >,
    /// Optional. `set_tensor` for `n_copies` evenly spaced ranges.
    pub set_tensor_2d: Option<
        unsafe extern "C" fn(
            buffer: ggml_backend_buffer_t,
            tensor: *mut ggml_tensor,
            data: *const c_void,
            offset: usize,
            size: usize,
            n_copies: usize,
            stride_tensor: usize,
            stride_data: usize,
        ),
    >,
    /// Optional. `get_tensor` for `n_copies` evenly spaced ranges.
    pub get_tensor_2d: Option<
        unsafe extern "C" fn(
            buffer: ggml_backend_buffer_t,
            tensor: *const ggml_tensor,
            data: *mut c_void,
            offset: usize,
            size: usize,
            n_copies: usize,
            stride_tensor: usize,
            stride_data: usize,
        ),
    >,
    /// Optional. Copies from any buffer to this one, or returns false.
    pub cpy_tensor: Option<
        unsafe extern "C" fn(buffer: ggml_backend_buffer_t, src: *const ggml_tensor, dst: *mut ggml_tensor) -> bool,
    >,
    /// Fills the whole buffer.
    pub clear: Option<unsafe extern "C" fn(buffer: ggml_backend_buffer_t, value: u8)>,
    /// Optional. Forgets the tensors that `init_tensor` was told of.
    pub reset: Option<unsafe extern "C" fn(buffer: ggml_backend_buffer_t)>,
    /// Optional. Several `set_tensor` at once.
    pub set_tensor_n: Option<
        unsafe extern "C" fn(
            buffer: ggml_backend_buffer_t,
            tensors: *const *mut ggml_tensor,
            data: *const *const c_void,
            offsets: *const usize,
            sizes: *const usize,
            n_tensors: usize,
        ),
    >,
    /// Optional. Several `get_tensor` at once.
    pub get_tensor_n: Option<
        unsafe extern "C" fn(
            buffer: ggml_backend_buffer_t,
            tensors: *const *const ggml_tensor,
            data: *const *mut c_void,
            offsets: *const usize,
            sizes: *const usize,
            n_tensors: usize,
        ),
    >,
    /// Optional. Makes all of the copies, or none and returns false.
    pub cpy_tensor_n: Option<
        unsafe extern "C" fn(
            buffer: ggml_backend_buffer_t,
            srcs: *const *const ggml_tensor,
            dsts: *const *mut ggml_tensor,
            n_tensors: usize,
        ) -> bool,
    >,
}

/// A block of memory. Made by `ggml_backend_buffer_init`.
#[repr(C)]
#[derive(Debug)]
pub struct ggml_backend_buffer {
    pub iface: ggml_backend_buffer_i,
    pub buft: ggml_backend_buffer_type_t,
    pub context: *mut c_void,
    pub size: usize,
    pub usage: CEnum<ggml_backend_buffer_usage>,
}

/// What a backend may ask of the allocator while it reorders a graph.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct ggml_backend_graph_optimize_params {
    /// Keeps the memory of `tensor` from reuse until the node `until` is computed.
    pub add_alloc_dep:
        Option<unsafe extern "C" fn(user_data: *mut c_void, tensor: *mut ggml_tensor, until: *mut ggml_tensor)>,
    pub user_data: *mut c_void,
}

/// The functions of a backend. All but `get_name`, `free` and `graph_compute` are optional.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct ggml_backend_i {
    pub get_name: Option<unsafe extern "C" fn(backend: ggml_backend_t) -> *const c_char>,
    /// Frees everything, the `ggml_backend` included.
    pub free: Option<unsafe extern "C" fn(backend: ggml_backend_t)>,
    pub set_tensor_async: Option<
        unsafe extern "C" fn(
            backend: ggml_backend_t,
            tensor: *mut ggml_tensor,
            data: *const c_void,
            offset: usize,
            size: usize,
        ),
    >,
    pub get_tensor_async: Option<
        unsafe extern "C" fn(
            backend: ggml_backend_t,
            tensor: *const ggml_tensor,
            data: *mut c_void,
            offset: usize,
            size: usize,
        ),
    >,
    pub set_tensor_2d_async: Option<
        unsafe extern "C" fn(
            backend: ggml_backend_t,
            tensor: *mut ggml_tensor,
            data: *const c_void,
            offset: usize,
            size: usize,
            n_copies: usize,
            stride_tensor: usize,
            stride_data: usize,
        ),
    >,
    pub get_tensor_2d_async: Option<
        unsafe extern "C" fn(
            backend: ggml_backend_t,
            tensor: *const ggml_tensor,
            data: *mut c_void,
            offset: usize,
            size: usize,
            n_copies: usize,
            stride_tensor: usize,
            stride_data: usize,
        ),
    >,
    /// Queues a copy after the work of both backends, or returns false.
    pub cpy_tensor_async: Option<
        unsafe extern "C" fn(
            backend_src: ggml_backend_t,
            backend_dst: ggml_backend_t,
            src: *const ggml_tensor,
            dst: *mut ggml_tensor,
        ) -> bool,
    >,
    /// Waits for all queued work.
    pub synchronize: Option<unsafe extern "C" fn(backend: ggml_backend_t)>,
    pub graph_plan_create:
        Option<unsafe extern "C" fn(backend: ggml_backend_t, cgraph: *const ggml_cgraph) -> ggml_backend_graph_plan_t>,
    pub graph_plan_free: Option<unsafe extern "C" fn(backend: ggml_backend_t, plan: ggml_backend_graph_plan_t)>,
    pub graph_plan_update: Option<
        unsafe extern "C" fn(backend: ggml_backend_t, plan: ggml_backend_graph_plan_t, cgraph: *const ggml_cgraph),
    >,
    pub graph_plan_compute:
        Option<unsafe extern "C" fn(backend: ggml_backend_t, plan: ggml_backend_graph_plan_t) -> CEnum<ggml_status>>,
    /// Computes a graph, or queues it.
    pub graph_compute:
        Option<unsafe extern "C" fn(backend: ggml_backend_t, cgraph: *mut ggml_cgraph) -> CEnum<ggml_status>>,
    /// Makes the event stand for the work queued so far.
    pub event_record: Option<unsafe extern "C" fn(backend: ggml_backend_t, event: ggml_backend_event_t)>,
    /// Holds back later work until the event has passed.
    pub event_wait: Option<unsafe extern "C" fn(backend: ggml_backend_t, event: ggml_backend_event_t)>,
    /// May reorder the nodes, before they are allocated.
    pub graph_optimize: Option<
        unsafe extern "C" fn(
            backend: ggml_backend_t,
            cgraph: *mut ggml_cgraph,
            params: *mut ggml_backend_graph_optimize_params,
        ),
    >,
}

/// A backend: a queue of work on a device.
#[repr(C)]
#[derive(Debug)]
pub struct ggml_backend {
    pub guid: ggml_guid_t,
    pub iface: ggml_backend_i,
    pub device: ggml_backend_dev_t,
    pub context: *mut c_void,
}

/// An event: a point in a backend's queue.
#[repr(C)]
#[derive(Debug)]
pub struct ggml_backend_event {
    pub device: ggml_backend_dev_t,
    pub context: *mut c_void,
}

/// The functions of a device.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct ggml_backend_device_i {
    /// A short name that no other device has, such as `CUDA0`.
    pub get_name: Option<unsafe extern "C" fn(dev: ggml_backend_dev_t) -> *const c_char>,
    pub get_description: Option<unsafe extern "C" fn(dev: ggml_backend_dev_t) -> *const c_char>,
    /// In bytes; both 0 if unknown.
    pub get_memory: Option<unsafe extern "C" fn(dev: ggml_backend_dev_t, free: *mut usize, total: *mut usize)>,
    pub get_type: Option<unsafe extern "C" fn(dev: ggml_backend_dev_t) -> CEnum<ggml_backend_dev_type>>,
    pub get_props: Option<unsafe extern "C" fn(dev: ggml_backend_dev_t, props: *mut ggml_backend_dev_props)>,
    pub init_backend: Option<unsafe extern "C" fn(dev: ggml_backend_dev_t, params: *const c_char) -> ggml_backend_t>,
    /// The buffer type that the device computes in.
    pub get_buffer_type: Option<unsafe extern "C" fn(dev: ggml_backend_dev_t) -> ggml_backend_buffer_type_t>,
    /// Optional. The type of pinned host memory, which the device copies from faster.
    pub get_host_buffer_type: Option<unsafe extern "C" fn(dev: ggml_backend_dev_t) -> ggml_backend_buffer_type_t>,
    /// Optional. Wraps the caller's memory.
    pub buffer_from_host_ptr: Option<
        unsafe extern "C" fn(
            dev: ggml_backend_dev_t,
            ptr: *mut c_void,
            size: usize,
            max_tensor_size: usize,
        ) -> ggml_backend_buffer_t,
    >,
    pub supports_op: Option<unsafe extern "C" fn(dev: ggml_backend_dev_t, op: *const ggml_tensor) -> bool>,
    /// Whether the device can compute on tensors in that memory.
    pub supports_buft: Option<unsafe extern "C" fn(dev: ggml_backend_dev_t, buft: ggml_backend_buffer_type_t) -> bool>,
    /// Optional. Whether the node is so much work that copying its weights here pays.
    pub offload_op: Option<unsafe extern "C" fn(dev: ggml_backend_dev_t, op: *const ggml_tensor) -> bool>,
    /// Optional, with the next two.
    pub event_new: Option<unsafe extern "C" fn(dev: ggml_backend_dev_t) -> ggml_backend_event_t>,
    pub event_free: Option<unsafe extern "C" fn(dev: ggml_backend_dev_t, event: ggml_backend_event_t)>,
    pub event_synchronize: Option<unsafe extern "C" fn(dev: ggml_backend_dev_t, event: ggml_backend_event_t)>,
}

/// One processor and its memory.
#[repr(C)]
#[derive(Debug)]
pub struct ggml_backend_device {
    pub iface: ggml_backend_device_i,
    pub reg: ggml_backend_reg_t,
    pub context: *mut c_void,
}

/// The functions of a registration.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct ggml_backend_reg_i {
    pub get_name: Option<unsafe extern "C" fn(reg: ggml_backend_reg_t) -> *const c_char>,
    pub get_device_count: Option<unsafe extern "C" fn(reg: ggml_backend_reg_t) -> usize>,
    pub get_device: Option<unsafe extern "C" fn(reg: ggml_backend_reg_t, index: usize) -> ggml_backend_dev_t>,
    /// Optional. Finds a function beyond this interface.
    pub get_proc_address: Option<unsafe extern "C" fn(reg: ggml_backend_reg_t, name: *const c_char) -> *mut c_void>,
}

/// A backend's registration. `api_version` is `GGML_BACKEND_API_VERSION`.
#[repr(C)]
#[derive(Debug)]
pub struct ggml_backend_reg {
    pub api_version: c_int,
    pub iface: ggml_backend_reg_i,
    pub context: *mut c_void,
}

/// The function `ggml_backend_init`, which every plug-in exports.
pub type ggml_backend_init_t = Option<unsafe extern "C" fn() -> ggml_backend_reg_t>;
/// The optional function `ggml_backend_score`: 0 if the plug-in cannot run here, else its rank among its variants.
pub type ggml_backend_score_t = Option<unsafe extern "C" fn() -> c_int>;
