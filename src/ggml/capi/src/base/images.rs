//! Pooling, resampling, and the windows and positions of vision models.

use ggml_core::build::Pooling;
use ggml_core::build::Target::{InPlace, New};

use crate::prelude::*;

/// The maximum or mean of windows along each row, of size `k0`, with stride `s0` and padding `p0`.
#[export]
pub extern "C-unwind" fn ggml_pool_1d(
    ctx: Arg<Context>,
    a: Arg<Tensor>,
    op: CEnum<ggml_op_pool>,
    k0: c_int,
    s0: c_int,
    p0: c_int,
) -> Tensor {
    ctx.pool_1d(*a, Pooling { kind: known(op), size: [k0], stride: [s0], padding: [p0 as f32] })
}

/// `ggml_pool_1d` in two dimensions.
#[export]
pub extern "C-unwind" fn ggml_pool_2d(
    ctx: Arg<Context>,
    a: Arg<Tensor>,
    op: CEnum<ggml_op_pool>,
    k0: c_int,
    k1: c_int,
    s0: c_int,
    s1: c_int,
    p0: f32,
    p1: f32,
) -> Tensor {
    ctx.pool_2d(*a, Pooling { kind: known(op), size: [k0, k1], stride: [s0, s1], padding: [p0, p1] })
}

/// Enlarges the first two dimensions by a factor.
#[export]
pub extern "C-unwind" fn ggml_upscale(
    ctx: Arg<Context>,
    a: Arg<Tensor>,
    scale_factor: c_int,
    mode: CEnum<ggml_scale_mode>,
) -> Tensor {
    ctx.upscale(*a, scale_factor, mode.raw() as u32)
}

/// Resamples to this shape. `mode` is a `ggml_scale_mode`, with any `ggml_scale_flag`; it applies to the first two
/// dimensions.
#[export]
pub extern "C-unwind" fn ggml_interpolate(
    ctx: Arg<Context>,
    a: Arg<Tensor>,
    ne0: i64,
    ne1: i64,
    ne2: i64,
    ne3: i64,
    mode: u32,
) -> Tensor {
    ctx.interpolate(*a, shape(&[ne0, ne1, ne2, ne3]), mode)
}

/// For each time step a row of `dim` cosines and sines, with periods up to `max_period`.
#[export]
pub extern "C-unwind" fn ggml_timestep_embedding(
    ctx: Arg<Context>,
    timesteps: Arg<Tensor>,
    dim: c_int,
    max_period: c_int,
) -> Tensor {
    ctx.timestep_embedding(*timesteps, size(dim), max_period)
}

/// Cuts an image of `[channels, width, height]` into squares of side `w`, padded with zeros: `[channels, w, w,
/// squares]`.
#[export]
pub extern "C-unwind" fn ggml_win_part(ctx: Arg<Context>, a: Arg<Tensor>, w: c_int) -> Tensor {
    ctx.win_part(*a, size(w))
}

/// Joins such squares into an image of width `w0` and height `h0`.
#[export]
pub extern "C-unwind" fn ggml_win_unpart(ctx: Arg<Context>, a: Arg<Tensor>, w0: c_int, h0: c_int, w: c_int) -> Tensor {
    ctx.win_unpart(*a, size(w0), size(h0), size(w))
}

/// The row of `a` for the distance between each of `qh` queries and each of as many keys.
#[export]
pub extern "C-unwind" fn ggml_get_rel_pos(ctx: Arg<Context>, a: Arg<Tensor>, qh: c_int, kh: c_int) -> Tensor {
    ctx.get_rel_pos(*a, size(qh), size(kh))
}

/// Adds to the attention scores `a` the term `pw` for each key's column and `ph` for its row.
#[export]
pub extern "C-unwind" fn ggml_add_rel_pos(
    ctx: Arg<Context>,
    a: Arg<Tensor>,
    pw: Arg<Tensor>,
    ph: Arg<Tensor>,
) -> Tensor {
    ctx.add_rel_pos(*a, *pw, *ph, New)
}

/// `ggml_add_rel_pos` in the memory of `a`.
#[export]
pub extern "C-unwind" fn ggml_add_rel_pos_inplace(
    ctx: Arg<Context>,
    a: Arg<Tensor>,
    pw: Arg<Tensor>,
    ph: Arg<Tensor>,
) -> Tensor {
    ctx.add_rel_pos(*a, *pw, *ph, InPlace)
}
