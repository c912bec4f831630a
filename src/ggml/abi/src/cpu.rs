//! The types of `ggml-cpu.h`.

use std::ffi::{c_int, c_void};

use crate::{CEnum, ggml_abort_callback, ggml_from_float_t, ggml_threadpool, ggml_type};

/// How to compute a graph on the CPU. Start from `ggml_graph_plan`.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct ggml_cplan {
    /// Bytes of scratch memory that the caller must provide.
    pub work_size: usize,
    /// That memory.
    pub work_data: *mut u8,
    pub n_threads: c_int,
    /// The threads to compute on, or NULL.
    pub threadpool: *mut ggml_threadpool,
    pub abort_callback: ggml_abort_callback,
    pub abort_callback_data: *mut c_void,
    /// Compute each node on its own with the plain kernels.
    pub use_ref: bool,
}

/// Where threads run on a machine with several memory nodes.
/// cbindgen:prefix-with-name
/// cbindgen:enum-trailing-values=[COUNT]
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum ggml_numa_strategy {
    /// Anywhere.
    DISABLED,
    /// Spread evenly over the nodes.
    DISTRIBUTE,
    /// On the node where the process started.
    ISOLATE,
    /// On the CPUs that the process was given.
    NUMACTL,
    /// Reserved.
    MIRROR,
}

crate::enumeration!(ggml_numa_strategy: DISABLED DISTRIBUTE ISOLATE NUMACTL MIRROR);

/// Stores in `s` the dot product of `n` elements of `x` and `y`. With `nrc` rows at once, `bs`, `bx` and `by` are strides.
pub type ggml_vec_dot_t = Option<
    unsafe extern "C" fn(
        n: c_int,
        s: *mut f32,
        bs: usize,
        x: *const c_void,
        bx: usize,
        y: *const c_void,
        by: usize,
        nrc: c_int,
    ),
>;

/// How the CPU multiplies a `ggml_type`.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct ggml_type_traits_cpu {
    pub from_float: ggml_from_float_t,
    pub vec_dot: ggml_vec_dot_t,
    /// The type of `vec_dot`'s second operand.
    pub vec_dot_type: CEnum<ggml_type>,
    /// Rows that `vec_dot` takes at once.
    pub nrows: i64,
}
