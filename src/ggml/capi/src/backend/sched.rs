//! The scheduler.

use ggml_core::Scheduler;
use ggml_core::sched::{CopyCallback, EvalCallback, EvalPhase, ReallocCallback};

use crate::prelude::*;

/// A scheduler for backends in order of preference, a CPU last. `bufts` is NULL, or a buffer type for each.
/// With `parallel`, a computation can start before the last has ended. With `op_offload`, a device may take large nodes
/// whose weights are in host memory. `graph_size` is no limit.
#[export]
pub unsafe extern "C-unwind" fn ggml_backend_sched_new(
    backends: *mut ggml_backend_t,
    bufts: *mut ggml_backend_buffer_type_t,
    n_backends: c_int,
    _graph_size: usize,
    parallel: bool,
    op_offload: bool,
) -> Box<Scheduler> {
    // SAFETY: each array has an entry for each backend.
    let (backends, types): (Vec<Backend>, Vec<BufferType>) = unsafe {
        (handles(backends, size(n_backends)), handles(bufts, if bufts.is_null() { 0 } else { size(n_backends) }))
    };
    let with_buft = |(index, backend): (usize, Backend)| {
        (backend, types.get(index).copied().unwrap_or_else(|| backend.device().buffer_type()))
    };
    let backends: Vec<_> = backends.into_iter().enumerate().map(with_buft).collect();
    // SAFETY: the header forbids the use of a graph after a reset, or once the scheduler is freed.
    Box::new(unsafe { Scheduler::new(&backends, parallel, op_offload) })
}

/// Frees a scheduler and its buffers, but not its backends. The graphs that it allocated must not be used again.
#[export]
pub extern "C-unwind" fn ggml_backend_sched_free(sched: Option<Box<Scheduler>>) {
    drop(sched);
}

/// Allocates buffers for the largest graph, so that later graphs need no more, and resets the scheduler. False on
/// failure.
#[export]
pub extern "C-unwind" fn ggml_backend_sched_reserve(sched: Arg<&Scheduler>, measure_graph: Arg<Graph>) -> bool {
    catch_logged("reserve memory for a graph", || sched.reserve(*measure_graph).is_ok()).unwrap_or(false)
}

/// Stores in `sizes` the bytes that `ggml_backend_sched_reserve` would allocate for each backend.
#[export]
pub unsafe extern "C-unwind" fn ggml_backend_sched_reserve_size(
    sched: Arg<&Scheduler>,
    measure_graph: Arg<Graph>,
    sizes: *mut usize,
) {
    let measured =
        sched.measure(*measure_graph).unwrap_or_else(|_| abort!("the graph cannot be computed on these backends"));
    // SAFETY: there is a size for each backend.
    unsafe { array_mut(sizes, measured.len()) }.copy_from_slice(&measured);
}

/// How many backends it has.
#[export]
pub extern "C-unwind" fn ggml_backend_sched_get_n_backends(sched: Arg<&Scheduler>) -> c_int {
    sched.backends().len() as c_int
}

/// One of them, or NULL.
#[export]
pub extern "C-unwind" fn ggml_backend_sched_get_backend(sched: Arg<&Scheduler>, i: c_int) -> Option<Backend> {
    sched.backends().nth(i as usize)
}

/// How many splits the last graph has: runs of nodes on one backend.
#[export]
pub extern "C-unwind" fn ggml_backend_sched_get_n_splits(sched: Arg<&Scheduler>) -> c_int {
    sched.n_splits() as c_int
}

/// How many computations can be under way at once.
#[export]
pub extern "C-unwind" fn ggml_backend_sched_get_n_copies(sched: Arg<&Scheduler>) -> c_int {
    sched.n_copies() as c_int
}

/// The buffer type that a backend computes in.
#[export]
pub extern "C-unwind" fn ggml_backend_sched_get_buffer_type(
    sched: Arg<&Scheduler>,
    backend: Arg<Backend>,
) -> BufferType {
    sched.buffer_type(*backend)
}

/// The bytes allocated in that memory.
#[export]
pub extern "C-unwind" fn ggml_backend_sched_get_buffer_size(sched: Arg<&Scheduler>, backend: Arg<Backend>) -> usize {
    sched.buffer_size(*backend)
}

/// Chooses the backend for a tensor of the next graph, until the scheduler is reset.
#[export]
pub extern "C-unwind" fn ggml_backend_sched_set_tensor_backend(
    sched: Arg<&Scheduler>,
    node: Arg<Tensor>,
    backend: Arg<Backend>,
) {
    sched.assign(*node, *backend);
}

/// The backend that a tensor has been given, or NULL.
#[export]
pub extern "C-unwind" fn ggml_backend_sched_get_tensor_backend(
    sched: Arg<&Scheduler>,
    node: Option<Tensor>,
) -> Option<Backend> {
    sched.backend_of(node?)
}

/// Gives each tensor a backend and splits the graph, without allocating. Nodes that need the copy of a source get it
/// as their source.
#[export]
pub extern "C-unwind" fn ggml_backend_sched_split_graph(sched: Arg<&Scheduler>, graph: Arg<Graph>) {
    // A failure is logged, and allocating the graph would meet it again.
    let _ = sched.split(*graph);
}

/// Splits a graph and gives its tensors memory, so that its inputs can be set. False on failure.
#[export]
pub extern "C-unwind" fn ggml_backend_sched_alloc_graph(sched: Arg<&Scheduler>, graph: Arg<Graph>) -> bool {
    catch_logged("allocate a graph", || sched.allocate(*graph).is_ok()).unwrap_or(false)
}

/// Computes the allocated graph, and waits for it. If none is allocated, `graph` is allocated first.
#[export]
pub extern "C-unwind" fn ggml_backend_sched_graph_compute(
    sched: Arg<&Scheduler>,
    graph: Arg<Graph>,
) -> CEnum<ggml_status> {
    raw_status(catch_status("compute a graph", || sched.compute(*graph)))
}

/// `ggml_backend_sched_graph_compute` without the wait.
#[export]
pub extern "C-unwind" fn ggml_backend_sched_graph_compute_async(
    sched: Arg<&Scheduler>,
    graph: Arg<Graph>,
) -> CEnum<ggml_status> {
    raw_status(catch_status("compute a graph", || sched.compute_async(*graph)))
}

/// Waits for every backend.
#[export]
pub extern "C-unwind" fn ggml_backend_sched_synchronize(sched: Arg<&Scheduler>) {
    sched.synchronize();
}

/// Forgets the graph and the choices of backends, to make way for another graph. The old one must not be used
/// once that is allocated.
#[export]
pub extern "C-unwind" fn ggml_backend_sched_reset(sched: Arg<&Scheduler>) {
    sched.reset();
}

/// Lets `callback` watch nodes being computed. NULL ends that.
#[export]
pub unsafe extern "C-unwind" fn ggml_backend_sched_set_eval_callback(
    sched: Arg<&Scheduler>,
    callback: ggml_backend_sched_eval_callback,
    user_data: *mut c_void,
) {
    sched.callbacks.borrow_mut().eval = callback.map(|callback| -> EvalCallback {
        // SAFETY: the caller vouches for its callback.
        Box::new(move |node, phase| unsafe {
            callback.may_throw()(node.as_ptr(), phase == EvalPhase::Before, user_data)
        })
    });
}

/// Lets `callback` copy only what is needed of weights in host memory. NULL ends that.
#[export]
pub unsafe extern "C-unwind" fn ggml_backend_sched_set_copy_callback(
    sched: Arg<&Scheduler>,
    callback: ggml_backend_sched_copy_callback,
    user_data: *mut c_void,
) {
    sched.callbacks.borrow_mut().copy = callback.map(|callback| -> CopyCallback {
        // SAFETY: the caller vouches for its callback.
        Box::new(move |backend, src, dst, graph| unsafe {
            callback.may_throw()(backend.as_ptr(), src.as_ptr(), dst.as_ptr(), graph.as_ptr(), user_data)
        })
    });
}

/// Tells `callback` of each graph that does not fit what was reserved. NULL ends that.
#[export]
pub unsafe extern "C-unwind" fn ggml_backend_sched_set_realloc_callback(
    sched: Arg<&Scheduler>,
    callback: ggml_backend_sched_realloc_callback,
    user_data: *mut c_void,
) {
    sched.callbacks.borrow_mut().realloc = callback.map(|callback| -> ReallocCallback {
        Box::new(move |sched, graph, why| {
            let sched = ptr::from_ref(sched).cast_mut().cast();
            // SAFETY: the caller vouches for its callback.
            unsafe { callback.may_throw()(sched, graph.as_ptr(), why.backends_changed, why.size_changed, user_data) }
        })
    });
}
