//! Losses, the steps of optimizers, and the operators that only gradients need.

use ggml_core::build::Pooling;
use ggml_core::build::Target::{InPlace, New};
use ggml_ops::ConvParams;

use crate::prelude::*;

/// The mean over rows of the cross entropy between the logits `a` and the probabilities `b`.
#[export]
pub extern "C-unwind" fn ggml_cross_entropy_loss(ctx: Arg<Context>, a: Arg<Tensor>, b: Arg<Tensor>) -> Tensor {
    ctx.cross_entropy_loss(*a, *b)
}

/// The gradient with respect to the logits `b`, given the loss's gradient `a` and the probabilities `c`.
#[export]
pub extern "C-unwind" fn ggml_cross_entropy_loss_back(
    ctx: Arg<Context>,
    a: Arg<Tensor>,
    b: Arg<Tensor>,
    c: Arg<Tensor>,
) -> Tensor {
    ctx.cross_entropy_loss_back(*a, *b, *c)
}

/// The gradient with respect to SiLU's input `b`, given that of its result, `a`.
#[export]
pub extern "C-unwind" fn ggml_silu_back(ctx: Arg<Context>, a: Arg<Tensor>, b: Arg<Tensor>) -> Tensor {
    ctx.silu_back(*a, *b)
}

/// The gradient with respect to the sigmoid's input `b`, given that of its result, `a`.
#[export]
pub extern "C-unwind" fn ggml_sigmoid_back(ctx: Arg<Context>, a: Arg<Tensor>, b: Arg<Tensor>) -> Tensor {
    ctx.sigmoid_back(*a, *b)
}

/// The gradient with respect to the norm's input `b`, given that of its result, `a`.
#[export]
pub extern "C-unwind" fn ggml_rms_norm_back(ctx: Arg<Context>, a: Arg<Tensor>, b: Arg<Tensor>, eps: f32) -> Tensor {
    ctx.rms_norm_back(*a, *b, eps)
}

/// The gradient with respect to a softmax's input, given its result `b` and that one's gradient `a`.
#[export]
pub extern "C-unwind" fn ggml_soft_max_ext_back(
    ctx: Arg<Context>,
    a: Arg<Tensor>,
    b: Arg<Tensor>,
    scale: f32,
    max_bias: f32,
) -> Tensor {
    ctx.soft_max_back(*a, *b, scale, max_bias, New)
}

/// `ggml_soft_max_ext_back` in the memory of `a`.
#[export]
pub extern "C-unwind" fn ggml_soft_max_ext_back_inplace(
    ctx: Arg<Context>,
    a: Arg<Tensor>,
    b: Arg<Tensor>,
    scale: f32,
    max_bias: f32,
) -> Tensor {
    ctx.soft_max_back(*a, *b, scale, max_bias, InPlace)
}

/// The sum of the tiles of `a` that have the shape of `b`.
#[export]
pub extern "C-unwind" fn ggml_repeat_back(ctx: Arg<Context>, a: Arg<Tensor>, b: Arg<Tensor>) -> Tensor {
    ctx.repeat_back(*a, *b)
}

/// A matrix like `c` in which the rows of `a` are added up at the indices `b`.
#[export]
pub extern "C-unwind" fn ggml_get_rows_back(
    ctx: Arg<Context>,
    a: Arg<Tensor>,
    b: Arg<Tensor>,
    c: Arg<Tensor>,
) -> Tensor {
    ctx.get_rows_back(*a, *b, *c)
}

/// The gradient with respect to the input of `ggml_im2col`, whose four lengths are `ne`, given that of the patches,
/// `a`, and the kernel `b`.
#[export]
pub unsafe extern "C-unwind" fn ggml_im2col_back(
    ctx: Arg<Context>,
    a: Arg<Tensor>,
    b: Arg<Tensor>,
    ne: *mut i64,
    s0: c_int,
    s1: c_int,
    p0: c_int,
    p1: c_int,
    d0: c_int,
    d1: c_int,
    is_2d: bool,
) -> Tensor {
    // SAFETY: there are four lengths.
    let ne = shape(unsafe { array(ne, 4) });
    ctx.im2col_back(*a, *b, ne, ConvParams::new([s0, s1], [p0, p1], [d0, d1]), is_2d)
}

/// The gradient with respect to the input `af` of `ggml_pool_2d`, given that of its result, `a`.
#[export]
pub extern "C-unwind" fn ggml_pool_2d_back(
    ctx: Arg<Context>,
    a: Arg<Tensor>,
    af: Arg<Tensor>,
    op: CEnum<ggml_op_pool>,
    k0: c_int,
    k1: c_int,
    s0: c_int,
    s1: c_int,
    p0: f32,
    p1: f32,
) -> Tensor {
    ctx.pool_2d_back(*a, *af, Pooling { kind: known(op), size: [k0, k1], stride: [s0, s1], padding: [p0, p1] }.params())
}

/// One AdamW step on the parameter `a` and its moments `m` and `v`, in place. `adamw_params` holds the learning rate,
/// beta1, beta2, epsilon, the weight decay, and the bias corrections `1 / (1 - beta^step)`.
#[export]
pub extern "C-unwind" fn ggml_opt_step_adamw(
    ctx: Arg<Context>,
    a: Arg<Tensor>,
    grad: Arg<Tensor>,
    m: Arg<Tensor>,
    v: Arg<Tensor>,
    adamw_params: Arg<Tensor>,
) -> Tensor {
    ctx.opt_step_adamw(*a, *grad, [*m, *v], *adamw_params)
}

/// One step of gradient descent on the parameter `a`, in place. `sgd_params` holds the learning rate and the weight
/// decay.
#[export]
pub extern "C-unwind" fn ggml_opt_step_sgd(
    ctx: Arg<Context>,
    a: Arg<Tensor>,
    grad: Arg<Tensor>,
    sgd_params: Arg<Tensor>,
) -> Tensor {
    ctx.opt_step_sgd(*a, *grad, *sgd_params)
}
