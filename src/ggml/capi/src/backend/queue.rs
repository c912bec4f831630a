//! Backends and events.

use ggml_core::graph::Replica;

use crate::prelude::*;

/// The GUID of this kind of backend.
#[export]
pub extern "C-unwind" fn ggml_backend_guid(backend: Option<Backend>) -> ggml_guid_t {
    backend.map_or(ptr::null_mut(), Backend::guid)
}

/// The backend's name, such as `CPU`.
#[export]
pub extern "C-unwind" fn ggml_backend_name(backend: Option<Backend>) -> *const c_char {
    backend.as_ref().map_or(c"NULL", Backend::name).as_ptr()
}

/// Frees a backend. Buffers do not depend on it.
#[export]
pub extern "C-unwind" fn ggml_backend_free(backend: Option<Owned<Backend>>) {
    drop(backend);
}

/// The device that it works on.
#[export]
pub extern "C-unwind" fn ggml_backend_get_device(backend: Arg<Backend>) -> Device {
    backend.device()
}

/// The buffer type that it computes in.
#[export]
pub extern "C-unwind" fn ggml_backend_get_default_buffer_type(backend: Arg<Backend>) -> BufferType {
    backend.device().buffer_type()
}

/// A new buffer in that memory, or NULL.
#[export]
pub extern "C-unwind" fn ggml_backend_alloc_buffer(backend: Arg<Backend>, size: usize) -> Option<Owned<Buffer>> {
    backend.device().buffer_type().alloc(size)
}

/// The alignment of tensors in that memory.
#[export]
pub extern "C-unwind" fn ggml_backend_get_alignment(backend: Arg<Backend>) -> usize {
    backend.device().buffer_type().alignment()
}

/// The size of the largest buffer in that memory.
#[export]
pub extern "C-unwind" fn ggml_backend_get_max_size(backend: Arg<Backend>) -> usize {
    backend.device().buffer_type().max_size()
}

/// `ggml_backend_dev_supports_op` for its device.
#[export]
pub extern "C-unwind" fn ggml_backend_supports_op(backend: Arg<Backend>, op: ConstArg<Tensor>) -> bool {
    backend.device().supports(*op)
}

/// `ggml_backend_dev_supports_buft` for its device.
#[export]
pub extern "C-unwind" fn ggml_backend_supports_buft(backend: Arg<Backend>, buft: Arg<BufferType>) -> bool {
    backend.device().can_use(*buft)
}

/// `ggml_backend_dev_offload_op` for its device.
#[export]
pub extern "C-unwind" fn ggml_backend_offload_op(backend: Arg<Backend>, op: ConstArg<Tensor>) -> bool {
    backend.device().wants_offload(*op)
}

/// Waits for all queued work.
#[export]
pub extern "C-unwind" fn ggml_backend_synchronize(backend: Arg<Backend>) {
    backend.synchronize();
}

/// Computes an allocated graph, and waits for it.
#[export]
pub extern "C-unwind" fn ggml_backend_graph_compute(backend: Arg<Backend>, cgraph: Arg<Graph>) -> CEnum<ggml_status> {
    raw_status(catch_status("compute a graph", || backend.compute(*cgraph)))
}

/// Queues an allocated graph.
#[export]
pub extern "C-unwind" fn ggml_backend_graph_compute_async(
    backend: Arg<Backend>,
    cgraph: Arg<Graph>,
) -> CEnum<ggml_status> {
    raw_status(catch_status("compute a graph", || backend.compute_async(*cgraph)))
}

/// Prepares a graph to be computed many times. Not every backend can.
#[export]
pub extern "C-unwind" fn ggml_backend_graph_plan_create(
    backend: Arg<Backend>,
    cgraph: Arg<Graph>,
) -> ggml_backend_graph_plan_t {
    backend.create_plan(*cgraph)
}

/// Frees a plan.
#[export]
pub unsafe extern "C-unwind" fn ggml_backend_graph_plan_free(backend: Arg<Backend>, plan: ggml_backend_graph_plan_t) {
    // SAFETY: the plan is one of this backend.
    unsafe { backend.free_plan(plan) }
}

/// Computes a plan, whose graph must still exist.
#[export]
pub unsafe extern "C-unwind" fn ggml_backend_graph_plan_compute(
    backend: Arg<Backend>,
    plan: ggml_backend_graph_plan_t,
) -> CEnum<ggml_status> {
    // SAFETY: the header demands a plan of this backend, whose graph still exists.
    raw_status(catch_status("compute a graph", || unsafe { backend.compute_plan(plan) }))
}

/// A new event, or NULL if the device has none.
#[export]
pub extern "C-unwind" fn ggml_backend_event_new(device: Option<Device>) -> Option<Owned<Event>> {
    device?.new_event()
}

/// Frees an event.
#[export]
pub extern "C-unwind" fn ggml_backend_event_free(event: Option<Owned<Event>>) {
    drop(event);
}

/// Makes the event stand for the work that the backend has queued so far.
#[export]
pub extern "C-unwind" fn ggml_backend_event_record(event: Arg<Event>, backend: Arg<Backend>) {
    backend.record(*event);
}

/// Waits until the event has passed.
#[export]
pub extern "C-unwind" fn ggml_backend_event_synchronize(event: Arg<Event>) {
    event.synchronize();
}

/// Holds back the backend's later work until the event has passed.
#[export]
pub extern "C-unwind" fn ggml_backend_event_wait(backend: Arg<Backend>, event: Arg<Event>) {
    backend.wait(*event);
}

/// Copies an allocated graph, with its data, to a backend.
#[export]
pub extern "C-unwind" fn ggml_backend_graph_copy(backend: Arg<Backend>, graph: Arg<Graph>) -> ggml_backend_graph_copy {
    let null = ptr::null_mut();
    let failed = ggml_backend_graph_copy {
        buffer: ptr::null_mut(),
        ctx_allocated: null,
        ctx_unallocated: null,
        graph: ptr::null_mut(),
    };
    // SAFETY: the owners are released to the caller, who frees them last, with `ggml_backend_graph_copy_free`.
    unsafe { Replica::new(*graph, *backend) }.map_or(failed, |copy| ggml_backend_graph_copy {
        buffer: copy.buffer.release().as_ptr(),
        ctx_allocated: copy.owners.release().as_ptr().cast(),
        ctx_unallocated: copy.views.release().as_ptr().cast(),
        graph: copy.graph.as_ptr(),
    })
}

/// Frees such a copy.
#[export]
pub unsafe extern "C-unwind" fn ggml_backend_graph_copy_free(copy: ggml_backend_graph_copy) {
    // SAFETY: each part is null or the copy's own.
    unsafe {
        drop(Buffer::from_raw(copy.buffer).map(|buffer| Owned::new(buffer)));
        drop(
            [copy.ctx_allocated, copy.ctx_unallocated]
                .map(|context| Some(Owned::new(Context::from_raw(context.cast())?))),
        );
    }
}

/// Computes a graph on `backend1` and a copy of it on `backend2`, and shows `callback` both results: of the
/// `test_nodes` at the end or, if there are none, of each node in turn. False if copying or computing fails.
#[export]
pub unsafe extern "C-unwind" fn ggml_backend_compare_graph_backend(
    backend1: Arg<Backend>,
    backend2: Arg<Backend>,
    graph: Arg<Graph>,
    callback: ggml_backend_eval_callback,
    user_data: *mut c_void,
    test_nodes: *const *const ggml_tensor,
    num_test_nodes: usize,
) -> bool {
    // SAFETY: the array holds that many tensors.
    let chosen = unsafe { handles(test_nodes, num_test_nodes) };
    let show = |index: usize, first: Tensor, second: Tensor| {
        // SAFETY: the caller vouches for its callback.
        callback.is_none_or(|callback| unsafe {
            callback.may_throw()(index as c_int, first.as_ptr(), second.as_ptr(), user_data)
        })
    };
    let compare = |copy: Replica| copy.compare(*graph, [*backend1, *backend2], &chosen, show).is_ok();
    // SAFETY: the copy's tensors are lent to the callback only for its call.
    let copy = || unsafe { Replica::new(*graph, *backend2) };
    catch_logged("compare two backends", || copy().is_some_and(compare)).unwrap_or(false)
}
