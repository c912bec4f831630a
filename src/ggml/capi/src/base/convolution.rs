//! Convolutions. `a` is the kernel and `b` the input; `s`, `p` and `d` are stride, padding and dilation.

use ggml_ops::ConvParams;

use crate::prelude::*;

fn half(kernel: Tensor, dim: usize) -> c_int {
    (kernel.ne()[dim] / 2) as c_int
}

/// The patches of `b` that the kernel `a` covers, one a row. Here and in the convolutions, `s`, `p` and `d` are the
/// stride, padding and dilation of each dimension.
#[export]
pub extern "C-unwind" fn ggml_im2col(
    ctx: Arg<Context>,
    a: Arg<Tensor>,
    b: Arg<Tensor>,
    s0: c_int,
    s1: c_int,
    p0: c_int,
    p1: c_int,
    d0: c_int,
    d1: c_int,
    is_2d: bool,
    dst_type: CEnum<ggml_type>,
) -> Tensor {
    ctx.im2col(*a, *b, ConvParams::new([s0, s1], [p0, p1], [d0, d1]), is_2d, known(dst_type))
}

/// `ggml_im2col` in three dimensions. The last dimension of both operands holds groups of `n_channels`.
#[export]
pub extern "C-unwind" fn ggml_im2col_3d(
    ctx: Arg<Context>,
    a: Arg<Tensor>,
    b: Arg<Tensor>,
    n_channels: i64,
    s0: c_int,
    s1: c_int,
    s2: c_int,
    p0: c_int,
    p1: c_int,
    p2: c_int,
    d0: c_int,
    d1: c_int,
    d2: c_int,
    dst_type: CEnum<ggml_type>,
) -> Tensor {
    ctx.im2col_3d(*a, *b, size(n_channels), ConvParams::new([s0, s1, s2], [p0, p1, p2], [d0, d1, d2]), known(dst_type))
}

/// Adds up patches that lie `s0` apart, and cuts `p0` off both ends: `[width * oc, patches]` gives `[length, oc]`.
#[export]
pub extern "C-unwind" fn ggml_col2im_1d(ctx: Arg<Context>, a: Arg<Tensor>, s0: c_int, oc: c_int, p0: c_int) -> Tensor {
    ctx.col2im_1d(*a, s0, size(oc), size(p0))
}

/// The kernel `[width, channels, filters]` on `[length, channels, batch]`, by `im2col` and `mul_mat`.
#[export]
pub extern "C-unwind" fn ggml_conv_1d(
    ctx: Arg<Context>,
    a: Arg<Tensor>,
    b: Arg<Tensor>,
    s0: c_int,
    p0: c_int,
    d0: c_int,
) -> Tensor {
    ctx.conv_1d(*a, *b, ConvParams::new([s0], [p0], [d0]))
}

/// `ggml_conv_1d`, padded by half the kernel.
#[export]
pub extern "C-unwind" fn ggml_conv_1d_ph(
    ctx: Arg<Context>,
    a: Arg<Tensor>,
    b: Arg<Tensor>,
    s: c_int,
    d: c_int,
) -> Tensor {
    ctx.conv_1d(*a, *b, ConvParams::new([s], [half(*a, 0)], [d]))
}

/// Each channel of `[length, channels]` with its own filter of `[width, 1, channels]`.
#[export]
pub extern "C-unwind" fn ggml_conv_1d_dw(
    ctx: Arg<Context>,
    a: Arg<Tensor>,
    b: Arg<Tensor>,
    s0: c_int,
    p0: c_int,
    d0: c_int,
) -> Tensor {
    ctx.conv_1d_dw(*a, *b, ConvParams::new([s0], [p0], [d0]))
}

/// `ggml_conv_1d_dw`, padded by half the kernel.
#[export]
pub extern "C-unwind" fn ggml_conv_1d_dw_ph(
    ctx: Arg<Context>,
    a: Arg<Tensor>,
    b: Arg<Tensor>,
    s0: c_int,
    d0: c_int,
) -> Tensor {
    ctx.conv_1d_dw(*a, *b, ConvParams::new([s0], [half(*a, 0)], [d0]))
}

/// The transposed convolution with a kernel of `[width, filters, channels]`. `p0` must be 0, and `d0` 1.
#[export]
pub extern "C-unwind" fn ggml_conv_transpose_1d(
    ctx: Arg<Context>,
    a: Arg<Tensor>,
    b: Arg<Tensor>,
    s0: c_int,
    p0: c_int,
    d0: c_int,
) -> Tensor {
    ctx.conv_transpose_1d(*a, *b, ConvParams::new([s0], [p0], [d0]))
}

/// The kernel `[width, height, channels, filters]` on `[width, height, channels, batch]`, by `im2col` and `mul_mat`.
#[export]
pub extern "C-unwind" fn ggml_conv_2d(
    ctx: Arg<Context>,
    a: Arg<Tensor>,
    b: Arg<Tensor>,
    s0: c_int,
    s1: c_int,
    p0: c_int,
    p1: c_int,
    d0: c_int,
    d1: c_int,
) -> Tensor {
    ctx.conv_2d(*a, *b, ConvParams::new([s0, s1], [p0, p1], [d0, d1]))
}

/// `ggml_conv_2d` on patches that do not overlap, without padding.
#[export]
pub extern "C-unwind" fn ggml_conv_2d_sk_p0(ctx: Arg<Context>, a: Arg<Tensor>, b: Arg<Tensor>) -> Tensor {
    ctx.conv_2d(*a, *b, ConvParams::new([0, 1].map(|dim| a.ne()[dim] as c_int), [0; 2], [1; 2]))
}

/// `ggml_conv_2d` with a stride of 1, padded by half the kernel.
#[export]
pub extern "C-unwind" fn ggml_conv_2d_s1_ph(ctx: Arg<Context>, a: Arg<Tensor>, b: Arg<Tensor>) -> Tensor {
    ctx.conv_2d(*a, *b, ConvParams::new([1; 2], [half(*a, 0), half(*a, 1)], [1; 2]))
}

/// `ggml_conv_2d` in one node, without the memory for patches.
#[export]
pub extern "C-unwind" fn ggml_conv_2d_direct(
    ctx: Arg<Context>,
    a: Arg<Tensor>,
    b: Arg<Tensor>,
    s0: c_int,
    s1: c_int,
    p0: c_int,
    p1: c_int,
    d0: c_int,
    d1: c_int,
) -> Tensor {
    ctx.conv_2d_direct(*a, *b, ConvParams::new([s0, s1], [p0, p1], [d0, d1]))
}

/// Each channel with its own filter of `[width, height, 1, channels]`, by `im2col` and `mul_mat`.
#[export]
pub extern "C-unwind" fn ggml_conv_2d_dw(
    ctx: Arg<Context>,
    a: Arg<Tensor>,
    b: Arg<Tensor>,
    s0: c_int,
    s1: c_int,
    p0: c_int,
    p1: c_int,
    d0: c_int,
    d1: c_int,
) -> Tensor {
    ctx.conv_2d_dw(*a, *b, ConvParams::new([s0, s1], [p0, p1], [d0, d1]))
}

/// `ggml_conv_2d_dw` in one node. If the input has its channels innermost, so does the result.
#[export]
pub extern "C-unwind" fn ggml_conv_2d_dw_direct(
    ctx: Arg<Context>,
    a: Arg<Tensor>,
    b: Arg<Tensor>,
    s0: c_int,
    s1: c_int,
    p0: c_int,
    p1: c_int,
    d0: c_int,
    d1: c_int,
) -> Tensor {
    ctx.conv_2d_dw_direct(*a, *b, ConvParams::new([s0, s1], [p0, p1], [d0, d1]))
}

/// The transposed convolution with a kernel of `[width, height, filters, channels]`, without padding.
#[export]
pub extern "C-unwind" fn ggml_conv_transpose_2d_p0(
    ctx: Arg<Context>,
    a: Arg<Tensor>,
    b: Arg<Tensor>,
    stride: c_int,
) -> Tensor {
    ctx.conv_transpose_2d(*a, *b, stride)
}

/// The kernel `[width, height, depth, channels * filters]` on `[width, height, depth, channels * batch]`, by `im2col`
/// and `mul_mat`.
#[export]
pub extern "C-unwind" fn ggml_conv_3d(
    ctx: Arg<Context>,
    a: Arg<Tensor>,
    b: Arg<Tensor>,
    n_channels: i64,
    s0: c_int,
    s1: c_int,
    s2: c_int,
    p0: c_int,
    p1: c_int,
    p2: c_int,
    d0: c_int,
    d1: c_int,
    d2: c_int,
) -> Tensor {
    ctx.conv_3d(*a, *b, size(n_channels), ConvParams::new([s0, s1, s2], [p0, p1, p2], [d0, d1, d2]))
}

/// `ggml_conv_3d` in one node.
#[export]
pub extern "C-unwind" fn ggml_conv_3d_direct(
    ctx: Arg<Context>,
    a: Arg<Tensor>,
    b: Arg<Tensor>,
    s0: c_int,
    s1: c_int,
    s2: c_int,
    p0: c_int,
    p1: c_int,
    p2: c_int,
    d0: c_int,
    d1: c_int,
    d2: c_int,
    n_channels: c_int,
    n_batch: c_int,
    n_channels_out: c_int,
) -> Tensor {
    ctx.conv_3d_direct(
        *a,
        *b,
        ConvParams::new([s0, s1, s2], [p0, p1, p2], [d0, d1, d2]),
        [n_channels, n_batch, n_channels_out].map(size),
    )
}
