//! The settings of a thread pool.

use std::ffi::c_int;

use crate::CEnum;

/// The most threads in a pool.
pub const GGML_MAX_N_THREADS: usize = 512;
/// The number of threads when the caller names none.
pub const GGML_DEFAULT_N_THREADS: c_int = 4;

/// The priority of a pool's threads.
/// cbindgen:prefix-with-name
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum ggml_sched_priority {
    LOW = -1,
    NORMAL = 0,
    MEDIUM = 1,
    HIGH = 2,
    REALTIME = 3,
}

crate::enumeration!(ggml_sched_priority: LOW NORMAL MEDIUM HIGH REALTIME);

/// The settings of a thread pool. Start from `ggml_threadpool_params_default`.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct ggml_threadpool_params {
    /// The CPUs that the threads may use. All false leaves their affinity alone.
    pub cpumask: [bool; GGML_MAX_N_THREADS],
    pub n_threads: c_int,
    pub prio: CEnum<ggml_sched_priority>,
    /// How long idle threads spin before they sleep, from 0 to 100.
    pub poll: u32,
    /// Pin each thread to one CPU of the mask.
    pub strict_cpu: bool,
    /// Start the pool asleep.
    pub paused: bool,
}

impl ggml_threadpool_params {
    pub fn new(n_threads: c_int) -> Self {
        Self {
            cpumask: [false; GGML_MAX_N_THREADS],
            n_threads,
            prio: ggml_sched_priority::NORMAL.into(),
            poll: 50,
            strict_cpu: false,
            paused: false,
        }
    }
}

/// A thread pool.
pub type ggml_threadpool_t = *mut crate::ggml_threadpool;
