//! Recurrent layers, and hyper-connections.

use crate::prelude::*;

/// A causal convolution of each channel: `[width - 1 + tokens, channels, sequences]` and `[width, channels]` give
/// `[channels, tokens, sequences]`.
#[export]
pub extern "C-unwind" fn ggml_ssm_conv(ctx: Arg<Context>, sx: Arg<Tensor>, c: Arg<Tensor>) -> Tensor {
    ctx.ssm_conv(*sx, *c)
}

/// Mamba's selective scan, from the states `s` that `ids` choose. The result holds the outputs, and then the states
/// after each of the last `k` tokens.
#[export]
pub extern "C-unwind" fn ggml_ssm_scan(
    ctx: Arg<Context>,
    s: Arg<Tensor>,
    x: Arg<Tensor>,
    dt: Arg<Tensor>,
    a: Arg<Tensor>,
    b: Arg<Tensor>,
    c: Arg<Tensor>,
    ids: Arg<Tensor>,
    k: i64,
) -> Tensor {
    ctx.ssm_scan([*s, *x, *dt, *a, *b, *c, *ids], size(k))
}

/// RWKV-6's recurrence. The result holds the outputs, and then the final states.
#[export]
pub extern "C-unwind" fn ggml_rwkv_wkv6(
    ctx: Arg<Context>,
    k: Arg<Tensor>,
    v: Arg<Tensor>,
    r: Arg<Tensor>,
    tf: Arg<Tensor>,
    td: Arg<Tensor>,
    state: Arg<Tensor>,
) -> Tensor {
    ctx.rwkv_wkv6([*k, *v, *r, *tf, *td, *state])
}

/// RWKV-7's recurrence. The result holds the outputs, and then the final states.
#[export]
pub extern "C-unwind" fn ggml_rwkv_wkv7(
    ctx: Arg<Context>,
    r: Arg<Tensor>,
    w: Arg<Tensor>,
    k: Arg<Tensor>,
    v: Arg<Tensor>,
    a: Arg<Tensor>,
    b: Arg<Tensor>,
    state: Arg<Tensor>,
) -> Tensor {
    ctx.rwkv_wkv7([*r, *w, *k, *v, *a, *b, *state])
}

/// Gated linear attention. The result holds the outputs, and then the final states.
#[export]
pub extern "C-unwind" fn ggml_gated_linear_attn(
    ctx: Arg<Context>,
    k: Arg<Tensor>,
    v: Arg<Tensor>,
    q: Arg<Tensor>,
    g: Arg<Tensor>,
    state: Arg<Tensor>,
    scale: f32,
) -> Tensor {
    ctx.gated_linear_attn([*k, *v, *q, *g, *state], scale)
}

/// The gated delta rule, on rows of `[len, heads, tokens, sequences]`. The gate `g` is one number a head or one an
/// element. The result holds the outputs, and then the states after the last `n_snapshots` tokens, latest first.
#[export]
pub extern "C-unwind" fn ggml_gated_delta_net(
    ctx: Arg<Context>,
    q: Arg<Tensor>,
    k: Arg<Tensor>,
    v: Arg<Tensor>,
    g: Arg<Tensor>,
    beta: Arg<Tensor>,
    state: Arg<Tensor>,
    n_snapshots: i64,
) -> Tensor {
    ctx.gated_delta_net([*q, *k, *v, *g, *beta, *state], size(n_snapshots))
}

/// Each token's matrix for mixing four residual streams, `[to, from, tokens]`, made doubly stochastic by `n_iter`
/// Sinkhorn iterations.
#[export]
pub extern "C-unwind" fn ggml_dsv4_hc_comb(
    ctx: Arg<Context>,
    mixes: Arg<Tensor>,
    scale: Arg<Tensor>,
    base: Arg<Tensor>,
    eps: f32,
    n_iter: i32,
) -> Tensor {
    ctx.dsv4_hc_comb(*mixes, *scale, *base, eps, size(n_iter))
}

/// The weighted sum of residual streams: `[len, streams, tokens]` and `[streams, tokens]` give `[len, tokens]`.
#[export]
pub extern "C-unwind" fn ggml_dsv4_hc_pre(ctx: Arg<Context>, x: Arg<Tensor>, weights: Arg<Tensor>) -> Tensor {
    ctx.dsv4_hc_pre(*x, *weights, None)
}

/// The sum over the streams of `scale * x * sigmoid(gate)`.
#[export]
pub extern "C-unwind" fn ggml_dsv4_hc_pre_gated(
    ctx: Arg<Context>,
    x: Arg<Tensor>,
    gate: Arg<Tensor>,
    scale: f32,
) -> Tensor {
    ctx.dsv4_hc_pre(*x, *gate, Some(scale))
}

/// The `residual` streams, mixed by `comb` unless that is NULL, each plus a layer's output `x` times its weight in
/// `post`.
#[export]
pub extern "C-unwind" fn ggml_dsv4_hc_post(
    ctx: Arg<Context>,
    x: Arg<Tensor>,
    residual: Arg<Tensor>,
    post: Arg<Tensor>,
    comb: Option<Tensor>,
) -> Tensor {
    ctx.dsv4_hc_post(*x, *residual, *post, comb)
}
