//! Contexts, and making tensors in them.

use ::ggml_backend::info;
use ggml_core::{Object, TENSOR_OVERHEAD};

use crate::prelude::*;

/// A new context, or NULL if there is not enough memory.
#[export]
pub unsafe extern "C-unwind" fn ggml_init(params: ggml_init_params) -> Option<Owned<Context>> {
    if params.mem_buffer.is_null() {
        return Context::new(params.mem_size, params.no_alloc);
    }
    // SAFETY: the caller leaves that memory to the context.
    Some(unsafe { Context::in_memory(params.mem_buffer.cast(), params.mem_size, params.no_alloc) })
}

/// Empties a context. Its tensors and graphs must not be used again.
#[export]
pub unsafe extern "C-unwind" fn ggml_reset(ctx: Option<Context>) {
    if let Some(ctx) = ctx {
        // SAFETY: the header forbids further use of the tensors and graphs.
        unsafe { ctx.reset() }
    }
}

/// Frees a context with its tensors and graphs.
#[export]
pub extern "C-unwind" fn ggml_free(ctx: Option<Owned<Context>>) {
    drop(ctx);
}

/// The bytes that a tensor takes in a context, without its data.
#[export]
pub extern "C-unwind" fn ggml_tensor_overhead() -> usize {
    TENSOR_OVERHEAD
}

/// The bytes of the context that are taken.
#[export]
pub extern "C-unwind" fn ggml_used_mem(ctx: ConstArg<Context>) -> usize {
    ctx.used()
}

/// Whether new tensors are left without data.
#[export]
pub extern "C-unwind" fn ggml_get_no_alloc(ctx: Arg<Context>) -> bool {
    ctx.no_alloc()
}

/// Says whether new tensors are left without data.
#[export]
pub extern "C-unwind" fn ggml_set_no_alloc(ctx: Arg<Context>, no_alloc: bool) {
    ctx.set_no_alloc(no_alloc);
}

/// The context's memory.
#[export]
pub extern "C-unwind" fn ggml_get_mem_buffer(ctx: ConstArg<Context>) -> *mut c_void {
    ctx.memory().cast()
}

/// The bytes of that memory.
#[export]
pub extern "C-unwind" fn ggml_get_mem_size(ctx: ConstArg<Context>) -> usize {
    ctx.size()
}

/// The bytes of the context's largest tensor.
#[export]
pub extern "C-unwind" fn ggml_get_max_tensor_size(ctx: ConstArg<Context>) -> usize {
    ctx.tensors().map(Tensor::n_bytes).max().unwrap_or(0)
}

/// Logs one allocation of a context.
#[export]
pub extern "C-unwind" fn ggml_print_object(obj: Arg<&Object>) {
    info!("{}", *obj);
}

/// Logs each allocation of a context.
#[export]
pub extern "C-unwind" fn ggml_print_objects(ctx: ConstArg<Context>) {
    for object in ctx.objects() {
        info!("{object}");
    }
}

/// Uninitialised memory that lasts as long as the context's tensors.
#[export]
pub extern "C-unwind" fn ggml_new_buffer(ctx: Arg<Context>, nbytes: usize) -> *mut c_void {
    ctx.allocate(ggml_object_type::WORK_BUFFER, nbytes).cast()
}

/// A contiguous tensor of 1 to 4 dimensions. Like all that takes room in a context, it aborts if there is none.
#[export]
pub unsafe extern "C-unwind" fn ggml_new_tensor(
    ctx: Arg<Context>,
    r#type: CEnum<ggml_type>,
    n_dims: c_int,
    ne: *const i64,
) -> Tensor {
    // SAFETY: there is a length for each dimension.
    ctx.tensor(known(r#type), shape(unsafe { array(ne, size(n_dims)) }))
}

/// A vector.
#[export]
pub extern "C-unwind" fn ggml_new_tensor_1d(ctx: Arg<Context>, r#type: CEnum<ggml_type>, ne0: i64) -> Tensor {
    ctx.tensor(known(r#type), shape(&[ne0]))
}

/// A matrix of `ne1` rows with `ne0` elements each.
#[export]
pub extern "C-unwind" fn ggml_new_tensor_2d(ctx: Arg<Context>, r#type: CEnum<ggml_type>, ne0: i64, ne1: i64) -> Tensor {
    ctx.tensor(known(r#type), shape(&[ne0, ne1]))
}

/// A tensor of three dimensions.
#[export]
pub extern "C-unwind" fn ggml_new_tensor_3d(
    ctx: Arg<Context>,
    r#type: CEnum<ggml_type>,
    ne0: i64,
    ne1: i64,
    ne2: i64,
) -> Tensor {
    ctx.tensor(known(r#type), shape(&[ne0, ne1, ne2]))
}

/// A tensor of four dimensions.
#[export]
pub extern "C-unwind" fn ggml_new_tensor_4d(
    ctx: Arg<Context>,
    r#type: CEnum<ggml_type>,
    ne0: i64,
    ne1: i64,
    ne2: i64,
    ne3: i64,
) -> Tensor {
    ctx.tensor(known(r#type), shape(&[ne0, ne1, ne2, ne3]))
}

/// A new tensor of the same type and shape. No data is copied.
#[export]
pub extern "C-unwind" fn ggml_dup_tensor(ctx: Arg<Context>, src: ConstArg<Tensor>) -> Tensor {
    ctx.tensor_like(*src)
}

/// A tensor with the layout and the memory of `src`, and no operator.
#[export]
pub extern "C-unwind" fn ggml_view_tensor(ctx: Arg<Context>, src: Arg<Tensor>) -> Tensor {
    ctx.view_tensor(*src)
}

/// The context's oldest tensor, or NULL.
#[export]
pub extern "C-unwind" fn ggml_get_first_tensor(ctx: ConstArg<Context>) -> Option<Tensor> {
    ctx.tensors().next()
}

/// The tensor that was made after this one, or NULL.
#[export]
pub extern "C-unwind" fn ggml_get_next_tensor(ctx: ConstArg<Context>, tensor: Arg<Tensor>) -> Option<Tensor> {
    ctx.tensor_after(*tensor)
}

/// The context's first tensor of this name, or NULL.
#[export]
pub extern "C-unwind" fn ggml_get_tensor(ctx: Arg<Context>, name: Arg<Text>) -> Option<Tensor> {
    let name = name.bytes();
    ctx.tensors().find(|tensor| tensor.name().as_bytes() == name)
}
