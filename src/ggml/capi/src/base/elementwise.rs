//! Functions of single elements, and of the elements at one position in two tensors.

use ggml_abi::ggml_glu_op::*;
use ggml_abi::ggml_op::{ADD, COS, DIV, DUP, LOG, MUL, SIN, SQR, SQRT, SUB};
use ggml_abi::ggml_unary_op::*;
use ggml_core::build::Target::{InPlace, New};

use crate::prelude::*;

/// A copy of `a`.
#[export]
pub extern "C-unwind" fn ggml_dup(ctx: Arg<Context>, a: Arg<Tensor>) -> Tensor {
    ctx.map(DUP, *a, New)
}

/// `ggml_dup` in the memory of `a`.
#[export]
pub extern "C-unwind" fn ggml_dup_inplace(ctx: Arg<Context>, a: Arg<Tensor>) -> Tensor {
    ctx.map(DUP, *a, InPlace)
}

/// `a + b`, with `b` repeated to the shape of `a`.
#[export]
pub extern "C-unwind" fn ggml_add(ctx: Arg<Context>, a: Arg<Tensor>, b: Arg<Tensor>) -> Tensor {
    ctx.binary(ADD, *a, *b, New)
}

/// `ggml_add` in the memory of `a`.
#[export]
pub extern "C-unwind" fn ggml_add_inplace(ctx: Arg<Context>, a: Arg<Tensor>, b: Arg<Tensor>) -> Tensor {
    ctx.binary(ADD, *a, *b, InPlace)
}

/// `a + b` in another type, for a quantized or 16-bit `a`.
#[export]
pub extern "C-unwind" fn ggml_add_cast(
    ctx: Arg<Context>,
    a: Arg<Tensor>,
    b: Arg<Tensor>,
    r#type: CEnum<ggml_type>,
) -> Tensor {
    ctx.add_cast(*a, *b, known(r#type))
}

/// Adds to row `[i, j]` of `a` the row `ids[i, j]` of `b`. An id of -1 adds nothing.
#[export]
pub extern "C-unwind" fn ggml_add_id(ctx: Arg<Context>, a: Arg<Tensor>, b: Arg<Tensor>, ids: Arg<Tensor>) -> Tensor {
    ctx.add_id(*a, *b, *ids)
}

/// `a - b`, with `b` repeated to the shape of `a`.
#[export]
pub extern "C-unwind" fn ggml_sub(ctx: Arg<Context>, a: Arg<Tensor>, b: Arg<Tensor>) -> Tensor {
    ctx.binary(SUB, *a, *b, New)
}

/// `ggml_sub` in the memory of `a`.
#[export]
pub extern "C-unwind" fn ggml_sub_inplace(ctx: Arg<Context>, a: Arg<Tensor>, b: Arg<Tensor>) -> Tensor {
    ctx.binary(SUB, *a, *b, InPlace)
}

/// `a * b`, with `b` repeated to the shape of `a`.
#[export]
pub extern "C-unwind" fn ggml_mul(ctx: Arg<Context>, a: Arg<Tensor>, b: Arg<Tensor>) -> Tensor {
    ctx.binary(MUL, *a, *b, New)
}

/// `ggml_mul` in the memory of `a`.
#[export]
pub extern "C-unwind" fn ggml_mul_inplace(ctx: Arg<Context>, a: Arg<Tensor>, b: Arg<Tensor>) -> Tensor {
    ctx.binary(MUL, *a, *b, InPlace)
}

/// `a / b`, with `b` repeated to the shape of `a`.
#[export]
pub extern "C-unwind" fn ggml_div(ctx: Arg<Context>, a: Arg<Tensor>, b: Arg<Tensor>) -> Tensor {
    ctx.binary(DIV, *a, *b, New)
}

/// `ggml_div` in the memory of `a`.
#[export]
pub extern "C-unwind" fn ggml_div_inplace(ctx: Arg<Context>, a: Arg<Tensor>, b: Arg<Tensor>) -> Tensor {
    ctx.binary(DIV, *a, *b, InPlace)
}

/// `s * a`.
#[export]
pub extern "C-unwind" fn ggml_scale(ctx: Arg<Context>, a: Arg<Tensor>, s: f32) -> Tensor {
    ctx.scale(*a, s, 0.0, New)
}

/// `ggml_scale` in the memory of `a`.
#[export]
pub extern "C-unwind" fn ggml_scale_inplace(ctx: Arg<Context>, a: Arg<Tensor>, s: f32) -> Tensor {
    ctx.scale(*a, s, 0.0, InPlace)
}

/// `s * a + b`.
#[export]
pub extern "C-unwind" fn ggml_scale_bias(ctx: Arg<Context>, a: Arg<Tensor>, s: f32, b: f32) -> Tensor {
    ctx.scale(*a, s, b, New)
}

/// `ggml_scale_bias` in the memory of `a`.
#[export]
pub extern "C-unwind" fn ggml_scale_bias_inplace(ctx: Arg<Context>, a: Arg<Tensor>, s: f32, b: f32) -> Tensor {
    ctx.scale(*a, s, b, InPlace)
}

/// Each element, clamped between `min` and `max`.
#[export]
pub extern "C-unwind" fn ggml_clamp(ctx: Arg<Context>, a: Arg<Tensor>, min: f32, max: f32) -> Tensor {
    ctx.clamp(*a, min, max, New)
}

/// `ggml_clamp` in the memory of `a`.
#[export]
pub extern "C-unwind" fn ggml_clamp_inplace(ctx: Arg<Context>, a: Arg<Tensor>, min: f32, max: f32) -> Tensor {
    ctx.clamp(*a, min, max, InPlace)
}

/// A tensor like `a` in which every element is `c`.
#[export]
pub extern "C-unwind" fn ggml_fill(ctx: Arg<Context>, a: Arg<Tensor>, c: f32) -> Tensor {
    ctx.fill(*a, c, New)
}

/// `ggml_fill` in the memory of `a`.
#[export]
pub extern "C-unwind" fn ggml_fill_inplace(ctx: Arg<Context>, a: Arg<Tensor>, c: f32) -> Tensor {
    ctx.fill(*a, c, InPlace)
}

/// `start`, `start + step` and so on, up to but without `stop`.
#[export]
pub extern "C-unwind" fn ggml_arange(ctx: Arg<Context>, start: f32, stop: f32, step: f32) -> Tensor {
    ctx.arange(start, stop, step)
}

/// The square.
#[export]
pub extern "C-unwind" fn ggml_sqr(ctx: Arg<Context>, a: Arg<Tensor>) -> Tensor {
    ctx.map(SQR, *a, New)
}

/// `ggml_sqr` in the memory of `a`.
#[export]
pub extern "C-unwind" fn ggml_sqr_inplace(ctx: Arg<Context>, a: Arg<Tensor>) -> Tensor {
    ctx.map(SQR, *a, InPlace)
}

/// The square root.
#[export]
pub extern "C-unwind" fn ggml_sqrt(ctx: Arg<Context>, a: Arg<Tensor>) -> Tensor {
    ctx.map(SQRT, *a, New)
}

/// `ggml_sqrt` in the memory of `a`.
#[export]
pub extern "C-unwind" fn ggml_sqrt_inplace(ctx: Arg<Context>, a: Arg<Tensor>) -> Tensor {
    ctx.map(SQRT, *a, InPlace)
}

/// The natural logarithm.
#[export]
pub extern "C-unwind" fn ggml_log(ctx: Arg<Context>, a: Arg<Tensor>) -> Tensor {
    ctx.map(LOG, *a, New)
}

/// `ggml_log` in the memory of `a`.
#[export]
pub extern "C-unwind" fn ggml_log_inplace(ctx: Arg<Context>, a: Arg<Tensor>) -> Tensor {
    ctx.map(LOG, *a, InPlace)
}

/// The sine.
#[export]
pub extern "C-unwind" fn ggml_sin(ctx: Arg<Context>, a: Arg<Tensor>) -> Tensor {
    ctx.map(SIN, *a, New)
}

/// `ggml_sin` in the memory of `a`.
#[export]
pub extern "C-unwind" fn ggml_sin_inplace(ctx: Arg<Context>, a: Arg<Tensor>) -> Tensor {
    ctx.map(SIN, *a, InPlace)
}

/// The cosine.
#[export]
pub extern "C-unwind" fn ggml_cos(ctx: Arg<Context>, a: Arg<Tensor>) -> Tensor {
    ctx.map(COS, *a, New)
}

/// `ggml_cos` in the memory of `a`.
#[export]
pub extern "C-unwind" fn ggml_cos_inplace(ctx: Arg<Context>, a: Arg<Tensor>) -> Tensor {
    ctx.map(COS, *a, InPlace)
}

/// The function `op` of each element.
#[export]
pub extern "C-unwind" fn ggml_unary(ctx: Arg<Context>, a: Arg<Tensor>, op: CEnum<ggml_unary_op>) -> Tensor {
    ctx.unary(known(op), *a, New)
}

/// `ggml_unary` in the memory of `a`.
#[export]
pub extern "C-unwind" fn ggml_unary_inplace(ctx: Arg<Context>, a: Arg<Tensor>, op: CEnum<ggml_unary_op>) -> Tensor {
    ctx.unary(known(op), *a, InPlace)
}

/// The absolute value.
#[export]
pub extern "C-unwind" fn ggml_abs(ctx: Arg<Context>, a: Arg<Tensor>) -> Tensor {
    ctx.unary(ABS, *a, New)
}

/// `ggml_abs` in the memory of `a`.
#[export]
pub extern "C-unwind" fn ggml_abs_inplace(ctx: Arg<Context>, a: Arg<Tensor>) -> Tensor {
    ctx.unary(ABS, *a, InPlace)
}

/// The sign: -1, 0 or 1.
#[export]
pub extern "C-unwind" fn ggml_sgn(ctx: Arg<Context>, a: Arg<Tensor>) -> Tensor {
    ctx.unary(SGN, *a, New)
}

/// `ggml_sgn` in the memory of `a`.
#[export]
pub extern "C-unwind" fn ggml_sgn_inplace(ctx: Arg<Context>, a: Arg<Tensor>) -> Tensor {
    ctx.unary(SGN, *a, InPlace)
}

/// `-a`.
#[export]
pub extern "C-unwind" fn ggml_neg(ctx: Arg<Context>, a: Arg<Tensor>) -> Tensor {
    ctx.unary(NEG, *a, New)
}

/// `ggml_neg` in the memory of `a`.
#[export]
pub extern "C-unwind" fn ggml_neg_inplace(ctx: Arg<Context>, a: Arg<Tensor>) -> Tensor {
    ctx.unary(NEG, *a, InPlace)
}

/// 1 where `a` is positive, and else 0.
#[export]
pub extern "C-unwind" fn ggml_step(ctx: Arg<Context>, a: Arg<Tensor>) -> Tensor {
    ctx.unary(STEP, *a, New)
}

/// `ggml_step` in the memory of `a`.
#[export]
pub extern "C-unwind" fn ggml_step_inplace(ctx: Arg<Context>, a: Arg<Tensor>) -> Tensor {
    ctx.unary(STEP, *a, InPlace)
}

/// The hyperbolic tangent.
#[export]
pub extern "C-unwind" fn ggml_tanh(ctx: Arg<Context>, a: Arg<Tensor>) -> Tensor {
    ctx.unary(TANH, *a, New)
}

/// `ggml_tanh` in the memory of `a`.
#[export]
pub extern "C-unwind" fn ggml_tanh_inplace(ctx: Arg<Context>, a: Arg<Tensor>) -> Tensor {
    ctx.unary(TANH, *a, InPlace)
}

/// `a` where it is positive, and else `exp(a) - 1`.
#[export]
pub extern "C-unwind" fn ggml_elu(ctx: Arg<Context>, a: Arg<Tensor>) -> Tensor {
    ctx.unary(ELU, *a, New)
}

/// `ggml_elu` in the memory of `a`.
#[export]
pub extern "C-unwind" fn ggml_elu_inplace(ctx: Arg<Context>, a: Arg<Tensor>) -> Tensor {
    ctx.unary(ELU, *a, InPlace)
}

/// `max(a, 0)`.
#[export]
pub extern "C-unwind" fn ggml_relu(ctx: Arg<Context>, a: Arg<Tensor>) -> Tensor {
    ctx.unary(RELU, *a, New)
}

/// `ggml_relu` in the memory of `a`.
#[export]
pub extern "C-unwind" fn ggml_relu_inplace(ctx: Arg<Context>, a: Arg<Tensor>) -> Tensor {
    ctx.unary(RELU, *a, InPlace)
}

/// `a` where it is positive, and else `negative_slope * a`.
#[export]
pub extern "C-unwind" fn ggml_leaky_relu(
    ctx: Arg<Context>,
    a: Arg<Tensor>,
    negative_slope: f32,
    inplace: bool,
) -> Tensor {
    ctx.leaky_relu(*a, negative_slope, if inplace { InPlace } else { New })
}

/// `1 / (1 + exp(-a))`.
#[export]
pub extern "C-unwind" fn ggml_sigmoid(ctx: Arg<Context>, a: Arg<Tensor>) -> Tensor {
    ctx.unary(SIGMOID, *a, New)
}

/// `ggml_sigmoid` in the memory of `a`.
#[export]
pub extern "C-unwind" fn ggml_sigmoid_inplace(ctx: Arg<Context>, a: Arg<Tensor>) -> Tensor {
    ctx.unary(SIGMOID, *a, InPlace)
}

/// GELU, approximated with `tanh`.
#[export]
pub extern "C-unwind" fn ggml_gelu(ctx: Arg<Context>, a: Arg<Tensor>) -> Tensor {
    ctx.unary(GELU, *a, New)
}

/// `ggml_gelu` in the memory of `a`.
#[export]
pub extern "C-unwind" fn ggml_gelu_inplace(ctx: Arg<Context>, a: Arg<Tensor>) -> Tensor {
    ctx.unary(GELU, *a, InPlace)
}

/// GELU, computed with the error function.
#[export]
pub extern "C-unwind" fn ggml_gelu_erf(ctx: Arg<Context>, a: Arg<Tensor>) -> Tensor {
    ctx.unary(GELU_ERF, *a, New)
}

/// `ggml_gelu_erf` in the memory of `a`.
#[export]
pub extern "C-unwind" fn ggml_gelu_erf_inplace(ctx: Arg<Context>, a: Arg<Tensor>) -> Tensor {
    ctx.unary(GELU_ERF, *a, InPlace)
}

/// GELU, approximated as `a * sigmoid(1.702 * a)`.
#[export]
pub extern "C-unwind" fn ggml_gelu_quick(ctx: Arg<Context>, a: Arg<Tensor>) -> Tensor {
    ctx.unary(GELU_QUICK, *a, New)
}

/// `ggml_gelu_quick` in the memory of `a`.
#[export]
pub extern "C-unwind" fn ggml_gelu_quick_inplace(ctx: Arg<Context>, a: Arg<Tensor>) -> Tensor {
    ctx.unary(GELU_QUICK, *a, InPlace)
}

/// `a * sigmoid(a)`.
#[export]
pub extern "C-unwind" fn ggml_silu(ctx: Arg<Context>, a: Arg<Tensor>) -> Tensor {
    ctx.unary(SILU, *a, New)
}

/// `ggml_silu` in the memory of `a`.
#[export]
pub extern "C-unwind" fn ggml_silu_inplace(ctx: Arg<Context>, a: Arg<Tensor>) -> Tensor {
    ctx.unary(SILU, *a, InPlace)
}

/// `a * hardsigmoid(a)`.
#[export]
pub extern "C-unwind" fn ggml_hardswish(ctx: Arg<Context>, a: Arg<Tensor>) -> Tensor {
    ctx.unary(HARDSWISH, *a, New)
}

/// `(a + 3) / 6`, clamped between 0 and 1.
#[export]
pub extern "C-unwind" fn ggml_hardsigmoid(ctx: Arg<Context>, a: Arg<Tensor>) -> Tensor {
    ctx.unary(HARDSIGMOID, *a, New)
}

/// The exponential.
#[export]
pub extern "C-unwind" fn ggml_exp(ctx: Arg<Context>, a: Arg<Tensor>) -> Tensor {
    ctx.unary(EXP, *a, New)
}

/// `ggml_exp` in the memory of `a`.
#[export]
pub extern "C-unwind" fn ggml_exp_inplace(ctx: Arg<Context>, a: Arg<Tensor>) -> Tensor {
    ctx.unary(EXP, *a, InPlace)
}

/// `exp(a) - 1`.
#[export]
pub extern "C-unwind" fn ggml_expm1(ctx: Arg<Context>, a: Arg<Tensor>) -> Tensor {
    ctx.unary(EXPM1, *a, New)
}

/// `ggml_expm1` in the memory of `a`.
#[export]
pub extern "C-unwind" fn ggml_expm1_inplace(ctx: Arg<Context>, a: Arg<Tensor>) -> Tensor {
    ctx.unary(EXPM1, *a, InPlace)
}

/// `log(1 + exp(a))`.
#[export]
pub extern "C-unwind" fn ggml_softplus(ctx: Arg<Context>, a: Arg<Tensor>) -> Tensor {
    ctx.unary(SOFTPLUS, *a, New)
}

/// `ggml_softplus` in the memory of `a`.
#[export]
pub extern "C-unwind" fn ggml_softplus_inplace(ctx: Arg<Context>, a: Arg<Tensor>) -> Tensor {
    ctx.unary(SOFTPLUS, *a, InPlace)
}

/// Rounds down.
#[export]
pub extern "C-unwind" fn ggml_floor(ctx: Arg<Context>, a: Arg<Tensor>) -> Tensor {
    ctx.unary(FLOOR, *a, New)
}

/// `ggml_floor` in the memory of `a`.
#[export]
pub extern "C-unwind" fn ggml_floor_inplace(ctx: Arg<Context>, a: Arg<Tensor>) -> Tensor {
    ctx.unary(FLOOR, *a, InPlace)
}

/// Rounds up.
#[export]
pub extern "C-unwind" fn ggml_ceil(ctx: Arg<Context>, a: Arg<Tensor>) -> Tensor {
    ctx.unary(CEIL, *a, New)
}

/// `ggml_ceil` in the memory of `a`.
#[export]
pub extern "C-unwind" fn ggml_ceil_inplace(ctx: Arg<Context>, a: Arg<Tensor>) -> Tensor {
    ctx.unary(CEIL, *a, InPlace)
}

/// Rounds to the nearest integer.
#[export]
pub extern "C-unwind" fn ggml_round(ctx: Arg<Context>, a: Arg<Tensor>) -> Tensor {
    ctx.unary(ROUND, *a, New)
}

/// `ggml_round` in the memory of `a`.
#[export]
pub extern "C-unwind" fn ggml_round_inplace(ctx: Arg<Context>, a: Arg<Tensor>) -> Tensor {
    ctx.unary(ROUND, *a, InPlace)
}

/// Rounds towards 0.
#[export]
pub extern "C-unwind" fn ggml_trunc(ctx: Arg<Context>, a: Arg<Tensor>) -> Tensor {
    ctx.unary(TRUNC, *a, New)
}

/// `ggml_trunc` in the memory of `a`.
#[export]
pub extern "C-unwind" fn ggml_trunc_inplace(ctx: Arg<Context>, a: Arg<Tensor>) -> Tensor {
    ctx.unary(TRUNC, *a, InPlace)
}

/// The xIELU activation. The alphas are as trained, before the softplus that keeps them positive.
#[export]
pub extern "C-unwind" fn ggml_xielu(
    ctx: Arg<Context>,
    a: Arg<Tensor>,
    alpha_n: f32,
    alpha_p: f32,
    beta: f32,
    eps: f32,
) -> Tensor {
    ctx.xielu(*a, alpha_n, alpha_p, beta, eps)
}

/// A gated linear unit: the activation `op` of the first half of each row, times the second half. `swapped` exchanges
/// the halves.
#[export]
pub extern "C-unwind" fn ggml_glu(ctx: Arg<Context>, a: Arg<Tensor>, op: CEnum<ggml_glu_op>, swapped: bool) -> Tensor {
    ctx.glu_of_halves(known(op), *a, swapped)
}

/// A gated linear unit: the activation `op` of `a`, times `b`.
#[export]
pub extern "C-unwind" fn ggml_glu_split(
    ctx: Arg<Context>,
    a: Arg<Tensor>,
    b: Option<Tensor>,
    op: CEnum<ggml_glu_op>,
) -> Tensor {
    ctx.glu(known(op), *a, b)
}

/// `ggml_glu` with ReLU.
#[export]
pub extern "C-unwind" fn ggml_reglu(ctx: Arg<Context>, a: Arg<Tensor>) -> Tensor {
    ctx.glu_of_halves(REGLU, *a, false)
}

/// `ggml_glu` with ReLU on the second half.
#[export]
pub extern "C-unwind" fn ggml_reglu_swapped(ctx: Arg<Context>, a: Arg<Tensor>) -> Tensor {
    ctx.glu_of_halves(REGLU, *a, true)
}

/// `relu(a) * b`.
#[export]
pub extern "C-unwind" fn ggml_reglu_split(ctx: Arg<Context>, a: Arg<Tensor>, b: Option<Tensor>) -> Tensor {
    ctx.glu(REGLU, *a, b)
}

/// `ggml_glu` with GELU.
#[export]
pub extern "C-unwind" fn ggml_geglu(ctx: Arg<Context>, a: Arg<Tensor>) -> Tensor {
    ctx.glu_of_halves(GEGLU, *a, false)
}

/// `ggml_glu` with GELU on the second half.
#[export]
pub extern "C-unwind" fn ggml_geglu_swapped(ctx: Arg<Context>, a: Arg<Tensor>) -> Tensor {
    ctx.glu_of_halves(GEGLU, *a, true)
}

/// `gelu(a) * b`.
#[export]
pub extern "C-unwind" fn ggml_geglu_split(ctx: Arg<Context>, a: Arg<Tensor>, b: Option<Tensor>) -> Tensor {
    ctx.glu(GEGLU, *a, b)
}

/// `ggml_glu` with SiLU.
#[export]
pub extern "C-unwind" fn ggml_swiglu(ctx: Arg<Context>, a: Arg<Tensor>) -> Tensor {
    ctx.glu_of_halves(SWIGLU, *a, false)
}

/// `ggml_glu` with SiLU on the second half.
#[export]
pub extern "C-unwind" fn ggml_swiglu_swapped(ctx: Arg<Context>, a: Arg<Tensor>) -> Tensor {
    ctx.glu_of_halves(SWIGLU, *a, true)
}

/// `silu(a) * b`.
#[export]
pub extern "C-unwind" fn ggml_swiglu_split(ctx: Arg<Context>, a: Arg<Tensor>, b: Option<Tensor>) -> Tensor {
    ctx.glu(SWIGLU, *a, b)
}

/// `ggml_glu` with the exact GELU.
#[export]
pub extern "C-unwind" fn ggml_geglu_erf(ctx: Arg<Context>, a: Arg<Tensor>) -> Tensor {
    ctx.glu_of_halves(GEGLU_ERF, *a, false)
}

/// `ggml_glu` with the exact GELU on the second half.
#[export]
pub extern "C-unwind" fn ggml_geglu_erf_swapped(ctx: Arg<Context>, a: Arg<Tensor>) -> Tensor {
    ctx.glu_of_halves(GEGLU_ERF, *a, true)
}

/// `gelu_erf(a) * b`.
#[export]
pub extern "C-unwind" fn ggml_geglu_erf_split(ctx: Arg<Context>, a: Arg<Tensor>, b: Option<Tensor>) -> Tensor {
    ctx.glu(GEGLU_ERF, *a, b)
}

/// `ggml_glu` with the quick GELU.
#[export]
pub extern "C-unwind" fn ggml_geglu_quick(ctx: Arg<Context>, a: Arg<Tensor>) -> Tensor {
    ctx.glu_of_halves(GEGLU_QUICK, *a, false)
}

/// `ggml_glu` with the quick GELU on the second half.
#[export]
pub extern "C-unwind" fn ggml_geglu_quick_swapped(ctx: Arg<Context>, a: Arg<Tensor>) -> Tensor {
    ctx.glu_of_halves(GEGLU_QUICK, *a, true)
}

/// `gelu_quick(a) * b`.
#[export]
pub extern "C-unwind" fn ggml_geglu_quick_split(ctx: Arg<Context>, a: Arg<Tensor>, b: Option<Tensor>) -> Tensor {
    ctx.glu(GEGLU_QUICK, *a, b)
}

/// `x * sigmoid(alpha * x) * (y + 1)`, where `x` is `a` up to `limit`, and `y` is `b` within `limit` of 0.
#[export]
pub extern "C-unwind" fn ggml_swiglu_oai(
    ctx: Arg<Context>,
    a: Arg<Tensor>,
    b: Option<Tensor>,
    alpha: f32,
    limit: f32,
) -> Tensor {
    ctx.clamped_glu(SWIGLU_OAI, *a, b, alpha, limit)
}

/// `silu(x) * y`, where `x` is `a` up to `limit`, and `y` is `b` within `limit` of 0.
#[export]
pub extern "C-unwind" fn ggml_swiglu_clamp(ctx: Arg<Context>, a: Arg<Tensor>, b: Option<Tensor>, limit: f32) -> Tensor {
    ctx.clamped_glu(SWIGLU_CLAMP, *a, b, 0.0, limit)
}
