//! The scheduler.

use ggml_core::Scheduler;
use ggml_core::sched::{CopyCallback, EvalCallback, MisfitCallback, Moment};

use crate::prelude::*;

/// A scheduler for back ends in order of preference, a CPU last. `bufts` is NULL, or the memory for each to compute in.
/// With `parallel`, a computation can start before the last has ended. With `op_offload`, a device may take large nodes
/// whose weights are in host memory. `graph_size` is no limit.
#[unsafe(no_mangle)]
pub unsafe extern "C-unwind" fn ggml_backend_sched_new(
    backends: *mut ggml_backend_t,
    bufts: *mut ggml_backend_buffer_type_t,
    n_backends: c_int,
    _graph_size: usize,
    parallel: bool,
    op_offload: bool,
) -> Box<Scheduler> {
    // SAFETY: each array has an entry for each back end.
    let (backends, types): (Vec<Backend>, Vec<BufferType>) = unsafe {
        (handles(backends, size(n_backends)), handles(bufts, if bufts.is_null() { 0 } else { size(n_backends) }))
    };
    let with_memory = |(index, backend): (usize, Backend)| {
        (backend, types.get(index).copied().unwrap_or_else(|| backend.device().buffer_type()))
    };
    Box::new(Scheduler::new(
        &backends.into_iter().enumerate().map(with_memory).collect::<Vec<_>>(),
        parallel,
        op_offload,
    ))
}

/// Frees a scheduler and its buffers, but not its back ends.
#[unsafe(no_mangle)]
pub extern "C-unwind" fn ggml_backend_sched_free(sched: Option<Box<Scheduler>>) {
    drop(sched);
}

/// Allocates buffers for the largest graph, so that later graphs need no more, and resets the scheduler. False on
/// failure.
#[unsafe(no_mangle)]
pub extern "C-unwind" fn ggml_backend_sched_reserve(sched: Arg<&Scheduler>, measure_graph: Arg<Graph>) -> bool {
    catch_logged("reserve memory for a graph", || sched.reserve(*measure_graph).is_ok()).unwrap_or(false)
}

/// Stores in `sizes` the bytes that `ggml_backend_sched_reserve` would allocate for each back end.
#[unsafe(no_mangle)]
pub unsafe extern "C-unwind" fn ggml_backend_sched_reserve_size(
    sched: Arg<&Scheduler>,
    measure_graph: Arg<Graph>,
    sizes: *mut usize,
) {
    let measured =
        sched.measure(*measure_graph).unwrap_or_else(|_| abort!("the graph cannot be computed on these back ends"));
    // SAFETY: there is a size for each back end.
    unsafe { array_mut(sizes, measured.len()) }.copy_from_slice(&measured);
}

/// How many back ends it has.
#[unsafe(no_mangle)]
pub extern "C-unwind" fn ggml_backend_sched_get_n_backends(sched: Arg<&Scheduler>) -> c_int {
    sched.backends().len() as c_int
}

/// One of them, or NULL.
#[unsafe(no_mangle)]
pub extern "C-unwind" fn ggml_backend_sched_get_backend(sched: Arg<&Scheduler>, i: c_int) -> Option<Backend> {
    sched.backends().nth(i as usize)
}

/// How many runs of nodes on one back end the last graph has.
#[unsafe(no_mangle)]
pub extern "C-unwind" fn ggml_backend_sched_get_n_splits(sched: Arg<&Scheduler>) -> c_int {
    sched.n_splits() as c_int
}

/// How many computations can be under way at once.
#[unsafe(no_mangle)]
pub extern "C-unwind" fn ggml_backend_sched_get_n_copies(sched: Arg<&Scheduler>) -> c_int {
    sched.n_copies() as c_int
}

/// The memory that a back end computes in.
#[unsafe(no_mangle)]
pub extern "C-unwind" fn ggml_backend_sched_get_buffer_type(
    sched: Arg<&Scheduler>,
    backend: Arg<Backend>,
) -> BufferType {
    sched.buffer_type(*backend)
}

/// The bytes allocated in that memory.
#[unsafe(no_mangle)]
pub extern "C-unwind" fn ggml_backend_sched_get_buffer_size(sched: Arg<&Scheduler>, backend: Arg<Backend>) -> usize {
    sched.buffer_size(*backend)
}

/// Chooses the back end for a tensor of the next graph, until the scheduler is reset.
#[unsafe(no_mangle)]
pub extern "C-unwind" fn ggml_backend_sched_set_tensor_backend(
    sched: Arg<&Scheduler>,
    node: Arg<Tensor>,
    backend: Arg<Backend>,
) {
    sched.assign(*node, *backend);
}

/// The back end that a tensor has been given, or NULL.
#[unsafe(no_mangle)]
pub extern "C-unwind" fn ggml_backend_sched_get_tensor_backend(
    sched: Arg<&Scheduler>,
    node: Option<Tensor>,
) -> Option<Backend> {
    sched.backend_of(node?)
}

/// Gives each tensor a back end and splits the graph, without allocating. Nodes that need the copy of a source get it
/// as their source.
#[unsafe(no_mangle)]
pub extern "C-unwind" fn ggml_backend_sched_split_graph(sched: Arg<&Scheduler>, graph: Arg<Graph>) {
    // A failure is logged, and allocating the graph would meet it again.
    let _ = sched.split(*graph);
}

/// Splits a graph and gives its tensors memory, so that its inputs can be set. False on failure.
#[unsafe(no_mangle)]
pub extern "C-unwind" fn ggml_backend_sched_alloc_graph(sched: Arg<&Scheduler>, graph: Arg<Graph>) -> bool {
    catch_logged("allocate a graph", || sched.allocate(*graph).is_ok()).unwrap_or(false)
}

/// Computes the allocated graph, and waits for it. If none is allocated, `graph` is allocated first.
#[unsafe(no_mangle)]
pub extern "C-unwind" fn ggml_backend_sched_graph_compute(
    sched: Arg<&Scheduler>,
    graph: Arg<Graph>,
) -> CEnum<ggml_status> {
    raw_status(catch_status("compute a graph", || sched.compute(*graph)))
}

/// `ggml_backend_sched_graph_compute` without the wait.
#[unsafe(no_mangle)]
pub extern "C-unwind" fn ggml_backend_sched_graph_compute_async(
    sched: Arg<&Scheduler>,
    graph: Arg<Graph>,
) -> CEnum<ggml_status> {
    raw_status(catch_status("compute a graph", || sched.compute_async(*graph)))
}

/// Waits for every back end.
#[unsafe(no_mangle)]
pub extern "C-unwind" fn ggml_backend_sched_synchronize(sched: Arg<&Scheduler>) {
    sched.synchronize();
}

/// Forgets the graph and the choices of back ends, to make way for another graph.
#[unsafe(no_mangle)]
pub extern "C-unwind" fn ggml_backend_sched_reset(sched: Arg<&Scheduler>) {
    sched.reset();
}

/// Lets `callback` watch nodes being computed. NULL ends that.
#[unsafe(no_mangle)]
pub unsafe extern "C-unwind" fn ggml_backend_sched_set_eval_callback(
    sched: Arg<&Scheduler>,
    callback: ggml_backend_sched_eval_callback,
    user_data: *mut c_void,
) {
    sched.callbacks.borrow_mut().eval = callback.map(|callback| -> EvalCallback {
        // SAFETY: the caller vouches for its callback.
        Box::new(move |node, moment| unsafe {
            callback.may_throw()(node.as_ptr(), moment == Moment::Before, user_data)
        })
    });
}

/// Lets `callback` copy only what is needed of weights in host memory. NULL ends that.
#[unsafe(no_mangle)]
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
#[unsafe(no_mangle)]
pub unsafe extern "C-unwind" fn ggml_backend_sched_set_realloc_callback(
    sched: Arg<&Scheduler>,
    callback: ggml_backend_sched_realloc_callback,
    user_data: *mut c_void,
) {
    sched.callbacks.borrow_mut().misfit = callback.map(|callback| -> MisfitCallback {
        Box::new(move |sched, graph, why| {
            let sched = ptr::from_ref(sched).cast_mut().cast();
            // SAFETY: the caller vouches for its callback.
            unsafe { callback.may_throw()(sched, graph.as_ptr(), why.backends_changed, why.size_changed, user_data) }
        })
    });
}
