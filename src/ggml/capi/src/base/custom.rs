//! Operators that call the caller's functions.

use ggml_abi::ggml_op::{CUSTOM, MAP_CUSTOM1, MAP_CUSTOM2, MAP_CUSTOM3};
use ggml_core::build::Target::{InPlace, New};

use crate::prelude::*;

fn call<F>(fun: Option<F>, n_tasks: c_int, userdata: *mut c_void) -> ggml_custom_op_params<F> {
    ggml_custom_op_params {
        fun: fun.unwrap_or_else(|| abort!("a custom operator needs a function")),
        n_tasks,
        userdata,
    }
}

/// A result like `a` that `fun` computes on the CPU, on up to `n_tasks` threads at once.
#[export]
pub unsafe extern "C-unwind" fn ggml_map_custom1(
    ctx: Arg<Context>,
    a: Arg<Tensor>,
    fun: ggml_custom1_op_t,
    n_tasks: c_int,
    userdata: *mut c_void,
) -> Tensor {
    // SAFETY: the caller vouches for its function.
    unsafe { ctx.map_custom(MAP_CUSTOM1, *a, &[], call(fun, n_tasks, userdata), New) }
}

/// `ggml_map_custom1` in the memory of `a`.
#[export]
pub unsafe extern "C-unwind" fn ggml_map_custom1_inplace(
    ctx: Arg<Context>,
    a: Arg<Tensor>,
    fun: ggml_custom1_op_t,
    n_tasks: c_int,
    userdata: *mut c_void,
) -> Tensor {
    // SAFETY: the caller vouches for its function.
    unsafe { ctx.map_custom(MAP_CUSTOM1, *a, &[], call(fun, n_tasks, userdata), InPlace) }
}

/// `ggml_map_custom1` with two sources.
#[export]
pub unsafe extern "C-unwind" fn ggml_map_custom2(
    ctx: Arg<Context>,
    a: Arg<Tensor>,
    b: Option<Tensor>,
    fun: ggml_custom2_op_t,
    n_tasks: c_int,
    userdata: *mut c_void,
) -> Tensor {
    // SAFETY: the caller vouches for its function.
    unsafe { ctx.map_custom(MAP_CUSTOM2, *a, &[b], call(fun, n_tasks, userdata), New) }
}

/// `ggml_map_custom2` in the memory of `a`.
#[export]
pub unsafe extern "C-unwind" fn ggml_map_custom2_inplace(
    ctx: Arg<Context>,
    a: Arg<Tensor>,
    b: Option<Tensor>,
    fun: ggml_custom2_op_t,
    n_tasks: c_int,
    userdata: *mut c_void,
) -> Tensor {
    // SAFETY: the caller vouches for its function.
    unsafe { ctx.map_custom(MAP_CUSTOM2, *a, &[b], call(fun, n_tasks, userdata), InPlace) }
}

/// `ggml_map_custom1` with three sources.
#[export]
pub unsafe extern "C-unwind" fn ggml_map_custom3(
    ctx: Arg<Context>,
    a: Arg<Tensor>,
    b: Option<Tensor>,
    c: Option<Tensor>,
    fun: ggml_custom3_op_t,
    n_tasks: c_int,
    userdata: *mut c_void,
) -> Tensor {
    // SAFETY: the caller vouches for its function.
    unsafe { ctx.map_custom(MAP_CUSTOM3, *a, &[b, c], call(fun, n_tasks, userdata), New) }
}

/// `ggml_map_custom3` in the memory of `a`.
#[export]
pub unsafe extern "C-unwind" fn ggml_map_custom3_inplace(
    ctx: Arg<Context>,
    a: Arg<Tensor>,
    b: Option<Tensor>,
    c: Option<Tensor>,
    fun: ggml_custom3_op_t,
    n_tasks: c_int,
    userdata: *mut c_void,
) -> Tensor {
    // SAFETY: the caller vouches for its function.
    unsafe { ctx.map_custom(MAP_CUSTOM3, *a, &[b, c], call(fun, n_tasks, userdata), InPlace) }
}

/// A result of any type and shape that `fun` computes from the sources `args`.
#[export]
pub unsafe extern "C-unwind" fn ggml_custom_4d(
    ctx: Arg<Context>,
    r#type: CEnum<ggml_type>,
    ne0: i64,
    ne1: i64,
    ne2: i64,
    ne3: i64,
    args: *mut *mut ggml_tensor,
    n_args: c_int,
    fun: ggml_custom_op_t,
    n_tasks: c_int,
    userdata: *mut c_void,
) -> Tensor {
    let result = ctx.tensor(known(r#type), shape(&[ne0, ne1, ne2, ne3]));
    // SAFETY: the array holds that many tensors, and the caller vouches for its function.
    unsafe { Context::custom(result, CUSTOM, array(args.cast(), size(n_args)), call(fun, n_tasks, userdata)) }
}

/// `ggml_custom_4d` in the memory of `a`, which is its first source, before `args`.
#[export]
pub unsafe extern "C-unwind" fn ggml_custom_inplace(
    ctx: Arg<Context>,
    a: Arg<Tensor>,
    args: *mut *mut ggml_tensor,
    n_args: c_int,
    fun: ggml_custom_op_t,
    n_tasks: c_int,
    userdata: *mut c_void,
) -> Tensor {
    // SAFETY: the array holds that many tensors, and the caller vouches for its function.
    unsafe { ctx.map_custom(CUSTOM, *a, array(args.cast(), size(n_args)), call(fun, n_tasks, userdata), InPlace) }
}
