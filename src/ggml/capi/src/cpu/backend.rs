//! The CPU as a backend.

use ggml_cpu::{backend, registration, system};

use crate::prelude::*;

/// Chooses the kernels for this CPU. Whatever needs them does so too, so the call is optional.
#[export]
pub extern "C" fn ggml_cpu_init() {
    let _ = ggml_cpu::features::in_use();
}

/// The registration that has the CPU as its one device.
#[export]
pub extern "C" fn ggml_backend_cpu_reg() -> Registration {
    registration()
}

/// A new CPU backend, with `GGML_DEFAULT_N_THREADS` threads.
#[export]
pub extern "C" fn ggml_backend_cpu_init() -> Option<Owned<Backend>> {
    registration().device(0)?.init(None)
}

/// False for NULL.
#[export]
pub extern "C" fn ggml_backend_is_cpu(backend: Option<Backend>) -> bool {
    backend.is_some_and(backend::is_cpu)
}

/// Sets the most threads that a graph runs on. No more are used than the process has CPUs.
#[export]
pub extern "C" fn ggml_backend_cpu_set_n_threads(backend_cpu: Arg<Backend>, n_threads: c_int) {
    backend::set_n_threads(*backend_cpu, n_threads);
}

/// Computes on this pool from now on, or on the backend's own threads for NULL.
#[export]
pub unsafe extern "C" fn ggml_backend_cpu_set_threadpool(backend_cpu: Arg<Backend>, threadpool: ggml_threadpool_t) {
    // SAFETY: the caller keeps the pool alive while it is used.
    unsafe { backend::set_threadpool(*backend_cpu, threadpool) }
}

/// The callback is asked between operators, on the thread that computes. If it returns true, the graph ends with
/// `GGML_STATUS_ABORTED`.
#[export]
pub unsafe extern "C" fn ggml_backend_cpu_set_abort_callback(
    backend_cpu: Arg<Backend>,
    abort_callback: ggml_abort_callback,
    abort_callback_data: *mut c_void,
) {
    // SAFETY: the caller passes a callback that takes its data.
    unsafe { backend::set_abort_callback(*backend_cpu, abort_callback, abort_callback_data) }
}

/// Computes each node by itself with the plain kernels, which are slow and serve to test the others.
#[export]
pub extern "C" fn ggml_backend_cpu_set_use_ref(backend_cpu: Arg<Backend>, use_ref: bool) {
    backend::set_use_ref(*backend_cpu, use_ref);
}

/// Decides where threads run on a NUMA machine. Call it once, before anything is computed.
#[export]
pub extern "C" fn ggml_numa_init(numa: CEnum<ggml_numa_strategy>) {
    system::numa_init(numa);
}

/// Whether `ggml_numa_init` has found several NUMA nodes.
#[export]
pub extern "C" fn ggml_is_numa() -> bool {
    system::is_numa()
}
