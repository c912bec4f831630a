//! The functions of libggml that this crate calls. The final link decides whose they are.
//!
//! [`Tensor`] stands for a pointer that is never null, and `Option<Tensor>` for one that may be.
#![allow(clippy::too_many_arguments, clippy::missing_safety_doc)]

use std::ffi::{c_char, c_int, c_void};

use ggml_abi::*;
use ggml_exception::{Exception, catch};

type Context = *mut ggml_context;
type Buft = ggml_backend_buffer_type_t;
type Buffer = ggml_backend_buffer_t;
type Dev = ggml_backend_dev_t;
type Sched = ggml_backend_sched_t;

/// Declares functions that reach a backend or a callback, and so may throw. `$handle` gets the outcome.
macro_rules! throwing {
    ($handle:path; $(pub fn $name:ident($($argument:ident: $ty:ty),* $(,)?) $(-> $result:ty)?;)+) => {$(
        pub unsafe fn $name($($argument: $ty),*) $(-> $result)? {
            unsafe extern "C-unwind" {
                fn $name($($argument: $ty),*) $(-> $result)?;
            }
            // SAFETY: this wrapper has the C function's signature, and its caller must meet that function's
            // preconditions.
            $handle(catch(|| unsafe { $name($($argument),*) }))
        }
    )+};
}

/// The exception unwinds as a panic, to [`catch_raised`](crate::catch_raised) or to the exported function.
fn raise<T>(outcome: Result<T, Exception>) -> T {
    outcome.unwrap_or_else(|exception| exception.raise())
}

unsafe extern "C" {
    pub safe fn ggml_time_init();
    pub safe fn ggml_time_us() -> i64;
    pub fn ggml_quantize_free();
    pub fn ggml_log_set(callback: ggml_log_callback, user_data: *mut c_void);
    pub safe fn ggml_get_type_traits(ty: ggml_type) -> &'static ggml_type_traits;
    pub fn ggml_validate_row_data(ty: ggml_type, data: *const c_void, bytes: usize) -> bool;
    pub fn gguf_get_meta_size(file: *const gguf_context) -> usize;
    pub fn gguf_get_meta_data(file: *const gguf_context, data: *mut c_void);

    pub fn ggml_init(params: ggml_init_params) -> Context;
    pub fn ggml_free(context: Context);
    pub fn ggml_used_mem(context: Context) -> usize;
    pub fn ggml_get_mem_size(context: Context) -> usize;
    pub safe fn ggml_tensor_overhead() -> usize;
    pub safe fn ggml_graph_overhead_custom(size: usize, grads: bool) -> usize;
    pub fn ggml_new_graph_custom(context: Context, size: usize, grads: bool) -> *mut ggml_cgraph;
    pub fn ggml_build_forward_expand(graph: *mut ggml_cgraph, tensor: Tensor);
    pub fn ggml_graph_n_nodes(graph: *mut ggml_cgraph) -> c_int;
    pub fn ggml_graph_node(graph: *mut ggml_cgraph, index: c_int) -> Tensor;
    pub fn ggml_new_tensor(context: Context, ty: ggml_type, n_dims: c_int, ne: *const i64) -> Tensor;

    pub fn ggml_reshape_4d(context: Context, a: Tensor, ne0: i64, ne1: i64, ne2: i64, ne3: i64) -> Tensor;
    pub fn ggml_cont_4d(context: Context, a: Tensor, ne0: i64, ne1: i64, ne2: i64, ne3: i64) -> Tensor;
    pub fn ggml_view_1d(context: Context, a: Tensor, ne0: i64, offset: usize) -> Tensor;
    pub fn ggml_view_4d(
        context: Context,
        a: Tensor,
        ne0: i64,
        ne1: i64,
        ne2: i64,
        ne3: i64,
        nb1: usize,
        nb2: usize,
        nb3: usize,
        offset: usize,
    ) -> Tensor;
    pub fn ggml_permute(context: Context, a: Tensor, to0: c_int, to1: c_int, to2: c_int, to3: c_int) -> Tensor;
    pub fn ggml_transpose(context: Context, a: Tensor) -> Tensor;
    pub fn ggml_cast(context: Context, a: Tensor, ty: ggml_type) -> Tensor;
    pub fn ggml_cpy(context: Context, from: Tensor, to: Tensor) -> Tensor;
    pub fn ggml_get_rows(context: Context, a: Tensor, rows: Tensor) -> Tensor;
    pub fn ggml_set_rows(context: Context, a: Tensor, values: Tensor, rows: Tensor) -> Tensor;

    pub fn ggml_mul(context: Context, a: Tensor, b: Tensor) -> Tensor;
    pub fn ggml_sum_rows(context: Context, a: Tensor) -> Tensor;
    pub fn ggml_rms_norm(context: Context, a: Tensor, eps: f32) -> Tensor;

    pub fn ggml_map_custom1_inplace(
        context: Context,
        a: Tensor,
        function: ggml_custom1_op_t,
        n_tasks: c_int,
        user_data: *mut c_void,
    ) -> Tensor;

    pub fn ggml_mul_mat(context: Context, a: Tensor, b: Tensor) -> Tensor;
    pub fn ggml_mul_mat_id(context: Context, experts: Tensor, b: Tensor, ids: Tensor) -> Tensor;
    pub fn ggml_mul_mat_set_hint(mul_mat: Tensor, hint: ggml_op_hint);
    pub fn ggml_prec_set_acc(mul_mat: Tensor, precision: ggml_prec) -> bool;
    pub fn ggml_prec_set_src(mul_mat: Tensor, precision: ggml_prec, source: c_int) -> bool;
    pub fn ggml_flash_attn_ext(
        context: Context,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        mask: Tensor,
        scale: f32,
        max_bias: f32,
        softcap: f32,
    ) -> Tensor;

    pub safe fn ggml_backend_cpu_buffer_type() -> Buft;
}

// Destructors call these, and can do nothing about an exception.
throwing! {
    drop;
    pub fn ggml_backend_free(backend: ggml_backend_t);
    pub fn ggml_backend_buffer_free(buffer: Buffer);
    pub fn ggml_backend_sched_free(sched: Sched);
    pub fn ggml_opt_free(opt: ggml_opt_context_t);
}

throwing! {
    raise;
    pub fn ggml_backend_load_all();
    pub fn ggml_backend_reg_count() -> usize;
    pub fn ggml_backend_reg_get(index: usize) -> ggml_backend_reg_t;
    pub fn ggml_backend_reg_name(registry: ggml_backend_reg_t) -> *const c_char;
    pub fn ggml_backend_reg_dev_count(registry: ggml_backend_reg_t) -> usize;
    pub fn ggml_backend_reg_dev_get(registry: ggml_backend_reg_t, index: usize) -> Dev;
    pub fn ggml_backend_reg_get_proc_address(registry: ggml_backend_reg_t, name: *const c_char) -> *mut c_void;
    pub fn ggml_backend_dev_count() -> usize;
    pub fn ggml_backend_dev_get(index: usize) -> Dev;
    pub fn ggml_backend_dev_name(device: Dev) -> *const c_char;
    pub fn ggml_backend_dev_type(device: Dev) -> CEnum<ggml_backend_dev_type>;
    pub fn ggml_backend_dev_get_props(device: Dev, props: *mut ggml_backend_dev_props);
    pub fn ggml_backend_dev_backend_reg(device: Dev) -> ggml_backend_reg_t;
    pub fn ggml_backend_dev_init(device: Dev, params: *const c_char) -> ggml_backend_t;
    pub fn ggml_backend_dev_buffer_type(device: Dev) -> Buft;
    pub fn ggml_backend_dev_host_buffer_type(device: Dev) -> Buft;
    pub fn ggml_backend_dev_buffer_from_host_ptr(device: Dev, data: *mut c_void, size: usize, largest: usize)
    -> Buffer;
    pub fn ggml_backend_dev_supports_op(device: Dev, op: Tensor) -> bool;
    pub fn ggml_backend_meta_device(
        devices: *mut Dev,
        count: usize,
        divide: ggml_backend_meta_get_split_state_t,
        user_data: *mut c_void,
    ) -> Dev;
    pub fn ggml_backend_get_device(backend: ggml_backend_t) -> Dev;
    pub fn ggml_backend_synchronize(backend: ggml_backend_t);

    pub fn ggml_backend_cpu_buffer_from_ptr(data: *mut c_void, size: usize) -> Buffer;
    pub fn ggml_backend_buft_name(buft: Buft) -> *const c_char;
    pub fn ggml_backend_buft_get_device(buft: Buft) -> Dev;
    pub fn ggml_backend_buft_get_alignment(buft: Buft) -> usize;
    pub fn ggml_backend_buft_get_alloc_size(buft: Buft, tensor: *const ggml_tensor) -> usize;
    pub fn ggml_backend_buft_is_host(buft: Buft) -> bool;
    pub fn ggml_backend_buft_alloc_buffer(buft: Buft, size: usize) -> Buffer;
    pub fn ggml_backend_alloc_ctx_tensors_from_buft(context: Context, buft: Buft) -> Buffer;
    pub fn ggml_backend_alloc_ctx_tensors_from_buft_size(context: Context, buft: Buft) -> usize;
    pub fn ggml_backend_buffer_name(buffer: Buffer) -> *const c_char;
    pub fn ggml_backend_buffer_get_type(buffer: Buffer) -> Buft;
    pub fn ggml_backend_buffer_get_size(buffer: Buffer) -> usize;
    pub fn ggml_backend_buffer_is_host(buffer: Buffer) -> bool;
    pub fn ggml_backend_buffer_clear(buffer: Buffer, value: u8);
    pub fn ggml_backend_buffer_set_usage(buffer: Buffer, usage: ggml_backend_buffer_usage);

    pub fn ggml_backend_tensor_alloc(buffer: Buffer, tensor: Tensor, address: *mut c_void) -> CEnum<ggml_status>;
    pub fn ggml_backend_view_init(view: Tensor) -> CEnum<ggml_status>;
    pub fn ggml_backend_tensor_copy(from: Tensor, to: Tensor);
    pub fn ggml_backend_tensor_set(tensor: Tensor, data: *const c_void, offset: usize, size: usize);
    pub fn ggml_backend_tensor_get(tensor: Tensor, data: *mut c_void, offset: usize, size: usize);
    pub fn ggml_backend_tensor_set_2d(
        tensor: Tensor,
        data: *const c_void,
        offset: usize,
        size: usize,
        count: usize,
        tensor_stride: usize,
        data_stride: usize,
    );
    pub fn ggml_backend_tensor_get_2d(
        tensor: Tensor,
        data: *mut c_void,
        offset: usize,
        size: usize,
        count: usize,
        tensor_stride: usize,
        data_stride: usize,
    );
    pub fn ggml_backend_tensor_copy_async(source: ggml_backend_t, target: ggml_backend_t, from: Tensor, to: Tensor);
    pub fn ggml_backend_tensor_set_async(
        backend: ggml_backend_t,
        tensor: Tensor,
        data: *const c_void,
        offset: usize,
        size: usize,
    );
    pub fn ggml_backend_tensor_get_async(
        backend: ggml_backend_t,
        tensor: Tensor,
        data: *mut c_void,
        offset: usize,
        size: usize,
    );

    pub fn ggml_backend_sched_new(
        backends: *const ggml_backend_t,
        bufts: *const Buft,
        n_backends: c_int,
        graph_size: usize,
        parallel: bool,
        op_offload: bool,
    ) -> Sched;
    pub fn ggml_backend_sched_reset(sched: Sched);
    pub fn ggml_backend_sched_synchronize(sched: Sched);
    pub fn ggml_backend_sched_reserve(sched: Sched, graph: *mut ggml_cgraph) -> bool;
    pub fn ggml_backend_sched_reserve_size(sched: Sched, graph: *mut ggml_cgraph, sizes: *mut usize);
    pub fn ggml_backend_sched_alloc_graph(sched: Sched, graph: *mut ggml_cgraph) -> bool;
    pub fn ggml_backend_sched_graph_compute_async(sched: Sched, graph: *mut ggml_cgraph) -> CEnum<ggml_status>;
    pub fn ggml_backend_sched_get_n_splits(sched: Sched) -> c_int;
    pub fn ggml_backend_sched_get_buffer_size(sched: Sched, backend: ggml_backend_t) -> usize;
    pub fn ggml_backend_sched_set_tensor_backend(sched: Sched, node: Tensor, backend: ggml_backend_t);
    pub fn ggml_backend_sched_get_tensor_backend(sched: Sched, node: Tensor) -> ggml_backend_t;
    pub fn ggml_backend_sched_set_eval_callback(
        sched: Sched,
        callback: ggml_backend_sched_eval_callback,
        user_data: *mut c_void,
    );
    pub fn ggml_backend_sched_set_copy_callback(
        sched: Sched,
        callback: ggml_backend_sched_copy_callback,
        user_data: *mut c_void,
    );
    pub fn ggml_backend_sched_set_realloc_callback(
        sched: Sched,
        callback: ggml_backend_sched_realloc_callback,
        user_data: *mut c_void,
    );

    pub fn ggml_opt_default_params(sched: Sched, loss: ggml_opt_loss_type) -> ggml_opt_params;
    pub fn ggml_opt_init(params: ggml_opt_params) -> ggml_opt_context_t;
    pub fn ggml_opt_prepare_alloc(
        opt: ggml_opt_context_t,
        context: Context,
        graph: *mut ggml_cgraph,
        inputs: Tensor,
        outputs: Tensor,
    );
    pub fn ggml_opt_alloc(opt: ggml_opt_context_t, backward: bool);
    pub fn ggml_opt_eval(opt: ggml_opt_context_t, result: ggml_opt_result_t);
    pub fn ggml_opt_labels(opt: ggml_opt_context_t) -> Option<Tensor>;
    pub fn ggml_opt_dataset_ndata(dataset: ggml_opt_dataset_t) -> i64;
    pub fn ggml_opt_dataset_data(dataset: ggml_opt_dataset_t) -> Option<Tensor>;
    pub fn ggml_opt_dataset_labels(dataset: ggml_opt_dataset_t) -> Option<Tensor>;
    pub fn ggml_opt_dataset_get_batch_host(
        dataset: ggml_opt_dataset_t,
        data: *mut c_void,
        data_bytes: usize,
        labels: *mut c_void,
        index: i64,
    );
}
