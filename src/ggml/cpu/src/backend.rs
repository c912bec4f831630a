//! The CPU as a backend: its settings, and the C functions that change them.

use std::ffi::{CStr, c_int, c_void};
use std::ptr;
use std::sync::{Mutex, MutexGuard, PoisonError};

use ggml_abi::{
    GGML_DEFAULT_N_THREADS, Graph, ggml_abort_callback, ggml_cplan, ggml_guid, ggml_threadpool, ggml_threadpool_params,
};
use ggml_backend::exception::{MayThrow, catch};
use ggml_backend::implement::BackendImpl;
use ggml_backend::{Backend, Device, Owned, Status, abort};

use crate::executor::{Executor, Settings};
use crate::threads::{PoolConfig, ThreadPool};

static GUID: ggml_guid =
    [0xaa, 0x67, 0xc7, 0x43, 0x96, 0xe6, 0xa3, 0x8a, 0xe3, 0xaf, 0xea, 0x92, 0x36, 0xbc, 0xfc, 0x89];

/// The settings for a graph. Working memory is the executor's own, so the caller need bring none.
pub fn default_plan(n_threads: c_int, threadpool: *mut ggml_threadpool) -> ggml_cplan {
    let work_data = ptr::null_mut();
    let abort_callback_data = ptr::null_mut();
    ggml_cplan {
        work_size: 0,
        work_data,
        n_threads,
        threadpool,
        abort_callback: None,
        abort_callback_data,
        use_ref: false,
    }
}

/// # Safety
/// The plan's pool and callback must be valid, and what [`Executor::run`] demands must hold.
pub unsafe fn compute(executor: &mut Executor, graph: Graph, plan: &ggml_cplan) -> Status {
    // SAFETY: the caller has promised that the plan's pool and callback are valid, and that the graph is in host
    // memory.
    unsafe {
        let should_abort = &|| match plan.abort_callback {
            Some(callback) => catch(|| callback.may_throw()(plan.abort_callback_data)),
            None => Ok(false),
        };
        let pool = pool(plan.threadpool);
        let n_threads = plan.n_threads.max(1) as usize;
        executor.run(graph, &Settings { n_threads, pool, use_ref: plan.use_ref, should_abort })
    }
}

struct Cpu {
    plan: Mutex<ggml_cplan>,
    executor: Mutex<Executor>,
}

// SAFETY: whoever sets the plan's pool and callback promises that the thread that computes may use them.
unsafe impl Send for Cpu {}
// SAFETY: both fields are locked, and the pool and the callback may be used by whichever thread computes.
unsafe impl Sync for Cpu {}

impl Cpu {
    fn plan(&self) -> MutexGuard<'_, ggml_cplan> {
        self.plan.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl BackendImpl for Cpu {
    fn name(&self) -> &CStr {
        c"CPU"
    }

    fn compute(&self, graph: Graph) -> Status {
        let plan = *self.plan();
        // SAFETY: a backend is given graphs in memory that its device can use, and the callers of `set_threadpool`
        // and `set_abort_callback` have promised that what they set stays valid.
        unsafe { compute(&mut self.executor.lock().unwrap_or_else(PoisonError::into_inner), graph, &plan) }
    }
}

pub fn new(device: Device) -> Owned<Backend> {
    let plan = Mutex::new(default_plan(GGML_DEFAULT_N_THREADS, ptr::null_mut()));
    Backend::new(device, &GUID, Cpu { plan, executor: Mutex::default() })
}

pub fn is_cpu(backend: Backend) -> bool {
    backend.downcast::<Cpu>().is_some()
}

fn change(backend: Backend, change: impl FnOnce(&mut ggml_cplan)) {
    let Some(cpu) = backend.downcast::<Cpu>() else { abort!("{:?} is not a CPU backend", backend.name()) };
    change(&mut cpu.plan());
}

pub extern "C" fn set_n_threads(backend: Backend, n_threads: c_int) {
    change(backend, |plan| plan.n_threads = n_threads);
}

pub extern "C" fn set_use_ref(backend: Backend, use_ref: bool) {
    change(backend, |plan| plan.use_ref = use_ref);
}

/// The previous pool is not touched, since programs free theirs while it is still set. Its threads soon sleep.
///
/// # Safety
/// The pool must be null, or live whenever the backend computes.
pub unsafe extern "C" fn set_threadpool(backend: Backend, pool: *mut ggml_threadpool) {
    change(backend, |plan| plan.threadpool = pool);
}

/// # Safety
/// It must be sound to call `callback` with `data` whenever the backend computes.
pub unsafe extern "C" fn set_abort_callback(backend: Backend, callback: ggml_abort_callback, data: *mut c_void) {
    change(backend, |plan| {
        plan.abort_callback = callback;
        plan.abort_callback_data = data;
    });
}

/// Unless the pool starts paused, the calling thread gets the affinity and priority of its first thread.
pub extern "C" fn new_pool(params: &ggml_threadpool_params) -> *mut ggml_threadpool {
    let config = PoolConfig::from(params);
    if !params.paused {
        config.apply(0);
    }
    Box::into_raw(Box::new(ThreadPool::new(config))).cast()
}

/// # Safety
/// The pointer must be null or from [`new_pool`], and not be freed during `'a`.
pub unsafe fn pool<'a>(pool: *mut ggml_threadpool) -> Option<&'a ThreadPool> {
    // SAFETY: the caller has promised null, or a pool from `new_pool` that lives for `'a`.
    unsafe { pool.cast::<ThreadPool>().as_ref() }
}

/// # Safety
/// The pointer must be null or from [`new_pool`], and not be used again.
pub unsafe extern "C" fn free_pool(pool: *mut ggml_threadpool) {
    if !pool.is_null() {
        // SAFETY: the caller has promised a pool from `new_pool` that is not used again.
        drop(unsafe { Box::from_raw(pool.cast::<ThreadPool>()) });
    }
}
