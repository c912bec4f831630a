//! The types of `ggml-backend.h`.

use std::ffi::{c_char, c_int, c_void};

use crate::*;

/// An event: a point in a backend's queue that others can wait for.
pub type ggml_backend_event_t = *mut ggml_backend_event;
/// A backend's own preparation of a graph.
pub type ggml_backend_graph_plan_t = *mut c_void;
/// A backend's registration, which lists its devices, such as all CUDA devices.
pub type ggml_backend_reg_t = *mut ggml_backend_reg;
/// One processor and its memory.
pub type ggml_backend_dev_t = *mut ggml_backend_device;
/// Spreads a graph over several backends, allocates it and copies tensors between them.
pub type ggml_backend_sched_t = *mut ggml_backend_sched;

/// What a buffer holds.
/// cbindgen:prefix-with-name
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum ggml_backend_buffer_usage {
    ANY,
    /// The scheduler runs an operator where its weights are, if it can.
    WEIGHTS,
    /// The intermediate results of a graph.
    COMPUTE,
}

crate::enumeration!(ggml_backend_buffer_usage: ANY WEIGHTS COMPUTE);

/// The kinds of device.
/// cbindgen:prefix-with-name
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum ggml_backend_dev_type {
    CPU,
    /// With memory of its own.
    GPU,
    /// A GPU that shares the host's memory.
    IGPU,
    /// Takes over some of the CPU's operators, in the CPU's memory.
    ACCEL,
    /// Several devices that each hold a slice of every tensor.
    META,
}

crate::enumeration!(ggml_backend_dev_type: CPU GPU IGPU ACCEL META);

/// The optional abilities of a device.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct ggml_backend_dev_caps {
    /// Calls may return before their work is done.
    pub r#async: bool,
    /// It offers host memory that it copies from faster.
    pub host_buffer: bool,
    /// It can wrap the caller's memory in a buffer.
    pub buffer_from_host_ptr: bool,
    pub events: bool,
    /// Weights may be loaded into it from a mapped file.
    pub mmap_support: bool,
}

/// Everything about a device. The strings live as long as it does.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct ggml_backend_dev_props {
    pub name: *const c_char,
    pub description: *const c_char,
    /// In bytes.
    pub memory_free: usize,
    /// In bytes.
    pub memory_total: usize,
    pub r#type: CEnum<ggml_backend_dev_type>,
    /// A PCI address such as `0000:01:00.0`, or NULL.
    pub device_id: *const c_char,
    pub caps: ggml_backend_dev_caps,
}

/// A fact about how a backend was built or what it found. A list of them ends with a NULL name.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct ggml_backend_feature {
    pub name: *const c_char,
    pub value: *const c_char,
}

/// The procedure `ggml_backend_comm_init`: joins backends of this process in a group that can add up tensors.
pub type ggml_backend_comm_init_t =
    Option<unsafe extern "C" fn(backends: *mut ggml_backend_t, n_backends: usize) -> *mut c_void>;
/// Sends `size` bytes to every process of a group, and receives those of all, in order of rank.
pub type ggml_backend_comm_bootstrap_callback = Option<
    unsafe extern "C" fn(user_data: *mut c_void, send_buf: *const c_void, recv_buf: *mut c_void, size: usize) -> bool,
>;
/// The procedure `ggml_backend_comm_init_rank`: joins a group with one backend a process, and waits for the others.
pub type ggml_backend_comm_init_rank_t = Option<
    unsafe extern "C" fn(
        backend: ggml_backend_t,
        rank: c_int,
        world_size: c_int,
        bootstrap_callback: ggml_backend_comm_bootstrap_callback,
        bootstrap_callback_data: *mut c_void,
    ) -> *mut c_void,
>;
/// The procedure `ggml_backend_comm_free`.
pub type ggml_backend_comm_free_t = Option<unsafe extern "C" fn(comm_ctx: *mut c_void)>;
/// The procedure `ggml_backend_comm_allreduce_tensor`: replaces each member's tensor by the sum of all.
pub type ggml_backend_comm_allreduce_tensor_t =
    Option<unsafe extern "C" fn(comm_ctx: *mut c_void, tensors: *mut *mut ggml_tensor) -> bool>;
/// The procedure `ggml_backend_split_buffer_type`: memory that divides a matrix's rows among devices.
pub type ggml_backend_split_buffer_type_t =
    Option<unsafe extern "C" fn(main_device: c_int, tensor_split: *const f32) -> ggml_backend_buffer_type_t>;
/// The procedure `ggml_backend_set_n_threads`.
pub type ggml_backend_set_n_threads_t = Option<unsafe extern "C" fn(backend: ggml_backend_t, n_threads: c_int)>;
/// The procedure `ggml_backend_dev_get_extra_bufts`: further buffer types for weights, in a list that ends with NULL.
pub type ggml_backend_dev_get_extra_bufts_t =
    Option<unsafe extern "C" fn(device: ggml_backend_dev_t) -> *mut ggml_backend_buffer_type_t>;
/// The procedure `ggml_backend_set_abort_callback`.
pub type ggml_backend_set_abort_callback_t = Option<
    unsafe extern "C" fn(
        backend: ggml_backend_t,
        abort_callback: ggml_abort_callback,
        abort_callback_data: *mut c_void,
    ),
>;
/// The procedure `ggml_backend_get_features`.
pub type ggml_backend_get_features_t =
    Option<unsafe extern "C" fn(reg: ggml_backend_reg_t) -> *mut ggml_backend_feature>;

/// Called with `ask` before a node is computed: true means that it wants to see the result.
/// It is then called without `ask` once that is ready, and false skips the rest of the node's split.
pub type ggml_backend_sched_eval_callback =
    Option<unsafe extern "C" fn(t: *mut ggml_tensor, ask: bool, user_data: *mut c_void) -> bool>;
/// Offered each weight in host memory that the split `graph` needs on `backend`, once its other inputs are there.
/// True means that it copied what is needed of `src` to `dst`; false leaves the scheduler to copy all.
pub type ggml_backend_sched_copy_callback = Option<
    unsafe extern "C" fn(
        backend: ggml_backend_t,
        src: *const ggml_tensor,
        dst: *mut ggml_tensor,
        graph: *mut ggml_cgraph,
        user_data: *mut c_void,
    ) -> bool,
>;
/// Told when `graph` does not fit the reserved layout, which costs a wait for every backend.
pub type ggml_backend_sched_realloc_callback = Option<
    unsafe extern "C" fn(
        sched: ggml_backend_sched_t,
        graph: *mut ggml_cgraph,
        backend_ids_changed: bool,
        graph_size_changed: bool,
        user_data: *mut c_void,
    ),
>;
/// Sees a node as each of two backends computed it. False ends the comparison.
pub type ggml_backend_eval_callback = Option<
    unsafe extern "C" fn(node_index: c_int, t1: *mut ggml_tensor, t2: *mut ggml_tensor, user_data: *mut c_void) -> bool,
>;

/// A graph copied to another backend, with all that must be freed with it.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct ggml_backend_graph_copy {
    /// NULL if the copy failed.
    pub buffer: ggml_backend_buffer_t,
    pub ctx_allocated: *mut ggml_context,
    pub ctx_unallocated: *mut ggml_context,
    pub graph: *mut ggml_cgraph,
}

/// The most devices in a meta device.
pub const GGML_BACKEND_META_MAX_DEVICES: usize = 16;

/// How a meta device divides a tensor: along a dimension, or otherwise.
/// cbindgen:prefix-with-name
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum ggml_backend_meta_split_axis {
    DIM_0 = 0,
    DIM_1 = 1,
    DIM_2 = 2,
    DIM_3 = 3,
    /// Each device holds all of it.
    MIRRORED = 10,
    /// It is the sum of what the devices hold.
    PARTIAL = 11,
    NONE = 98,
    UNKNOWN = 99,
}

crate::enumeration!(ggml_backend_meta_split_axis: DIM_0 DIM_1 DIM_2 DIM_3 MIRRORED PARTIAL NONE UNKNOWN);

/// The slices of a tensor on a meta device. A fused tensor has several segments, each divided on its own.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct ggml_backend_meta_split_state {
    pub axis: CEnum<ggml_backend_meta_split_axis>,
    /// The length of each device's slice, segment after segment.
    pub ne: [i64; 256],
    /// How often each segment occurs in a row.
    pub nr: [u32; 16],
    pub n_segments: u32,
}

/// Says how to divide a weight.
pub type ggml_backend_meta_get_split_state_t =
    Option<unsafe extern "C" fn(tensor: *const ggml_tensor, userdata: *mut c_void) -> ggml_backend_meta_split_state>;
