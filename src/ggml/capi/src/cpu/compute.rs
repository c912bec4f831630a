//! Thread pools, and computing a graph without a backend.

use std::cell::Cell;

use ggml_cpu::{Executor, backend};

use crate::prelude::*;

/// A pool whose threads start when they are first needed. Free it with `ggml_threadpool_free`.
#[export]
pub extern "C" fn ggml_threadpool_new(params: Arg<&mut ggml_threadpool_params>) -> *mut ggml_threadpool {
    backend::new_pool(&params)
}

/// Ends the pool's threads. NULL is ignored.
#[export]
pub unsafe extern "C" fn ggml_threadpool_free(threadpool: *mut ggml_threadpool) {
    // SAFETY: the caller passes null or a pool that it will not use again.
    unsafe { backend::free_pool(threadpool) }
}

/// The number of threads that the pool was asked for.
#[export]
pub unsafe extern "C" fn ggml_threadpool_get_n_threads(threadpool: *mut ggml_threadpool) -> c_int {
    // SAFETY: the caller passes null or a live pool.
    unsafe { backend::pool(threadpool) }.map_or(0, |pool| pool.config().requested_threads as c_int)
}

/// Lets the pool's idle threads stop polling and sleep. The next graph wakes them.
#[export]
pub unsafe extern "C" fn ggml_threadpool_pause(threadpool: *mut ggml_threadpool) {
    // SAFETY: the caller passes null or a live pool.
    if let Some(pool) = unsafe { backend::pool(threadpool) } {
        pool.pause();
    }
}

/// Gives the calling thread the priority and affinity of the pool's first thread.
#[export]
pub unsafe extern "C" fn ggml_threadpool_resume(threadpool: *mut ggml_threadpool) {
    // SAFETY: the caller passes null or a live pool.
    if let Some(pool) = unsafe { backend::pool(threadpool) } {
        pool.config().apply(0);
    }
}

/// The settings for `ggml_graph_compute`. `n_threads` of 0 or less stands for the pool's number, or the default.
/// `work_size` is always 0: the library keeps its own working memory.
#[export]
pub unsafe extern "C" fn ggml_graph_plan(
    _cgraph: ConstArg<Graph>,
    n_threads: c_int,
    threadpool: *mut ggml_threadpool,
) -> ggml_cplan {
    // SAFETY: the caller passes null or a live pool.
    let choices = [n_threads, unsafe { ggml_threadpool_get_n_threads(threadpool) }];
    backend::default_plan(
        choices.into_iter().find(|&threads| threads > 0).unwrap_or(GGML_DEFAULT_N_THREADS),
        threadpool,
    )
}

/// Computes a graph whose tensors are in host memory.
#[export]
pub unsafe extern "C" fn ggml_graph_compute(cgraph: Arg<Graph>, cplan: Arg<&mut ggml_cplan>) -> CEnum<ggml_status> {
    // SAFETY: the caller passes a graph in host memory, and a plan whose pool and callback are live.
    unsafe { compute(*cgraph, &cplan) }
}

/// # Safety
/// As for [`backend::compute`].
unsafe fn compute(graph: Graph, plan: &ggml_cplan) -> CEnum<ggml_status> {
    thread_local! {
        /// Taken out while in use, since a custom operator may compute a graph of its own.
        static IDLE: Cell<Option<Executor>> = const { Cell::new(None) };
    }
    // In an exit handler or a later thread-local destructor `IDLE` is gone, and the executor lasts for this call.
    let mut executor = IDLE.try_with(Cell::take).ok().flatten().unwrap_or_default();
    // SAFETY: the caller has promised a graph in host memory, and a plan whose pool and callback are live.
    let status = unsafe { backend::compute(&mut executor, graph, plan) };
    let _ = IDLE.try_with(|idle| idle.set(Some(executor)));
    raw_status(status)
}

/// `ggml_graph_compute` with a default plan. It takes no memory from the context.
#[export]
pub unsafe extern "C" fn ggml_graph_compute_with_ctx(
    _ctx: Arg<Context>,
    cgraph: Arg<Graph>,
    n_threads: c_int,
) -> CEnum<ggml_status> {
    // SAFETY: the caller passes a graph in host memory.
    unsafe { compute(*cgraph, &ggml_graph_plan(cgraph, n_threads, ptr::null_mut())) }
}
