//! Views, copies, and other ways to move elements without changing them. Strides and offsets are in bytes.

use ggml_core::build::Target::{InPlace, New};
use ggml_ops::Region;

use crate::prelude::*;

/// A contiguous `a` seen in the shape of `b`.
#[export]
pub extern "C-unwind" fn ggml_reshape(ctx: Arg<Context>, a: Arg<Tensor>, b: Arg<Tensor>) -> Tensor {
    ctx.reshape(*a, b.ne())
}

/// A contiguous `a` seen as a vector.
#[export]
pub extern "C-unwind" fn ggml_reshape_1d(ctx: Arg<Context>, a: Arg<Tensor>, ne0: i64) -> Tensor {
    ctx.reshape(*a, shape(&[ne0]))
}

/// A contiguous `a` seen as a matrix.
#[export]
pub extern "C-unwind" fn ggml_reshape_2d(ctx: Arg<Context>, a: Arg<Tensor>, ne0: i64, ne1: i64) -> Tensor {
    ctx.reshape(*a, shape(&[ne0, ne1]))
}

/// A contiguous `a` seen in three dimensions.
#[export]
pub extern "C-unwind" fn ggml_reshape_3d(ctx: Arg<Context>, a: Arg<Tensor>, ne0: i64, ne1: i64, ne2: i64) -> Tensor {
    ctx.reshape(*a, shape(&[ne0, ne1, ne2]))
}

/// A contiguous `a` seen in four dimensions.
#[export]
pub extern "C-unwind" fn ggml_reshape_4d(
    ctx: Arg<Context>,
    a: Arg<Tensor>,
    ne0: i64,
    ne1: i64,
    ne2: i64,
    ne3: i64,
) -> Tensor {
    ctx.reshape(*a, shape(&[ne0, ne1, ne2, ne3]))
}

/// A vector in the memory of `a`, `offset` bytes from its start.
#[export]
pub extern "C-unwind" fn ggml_view_1d(ctx: Arg<Context>, a: Arg<Tensor>, ne0: i64, offset: usize) -> Tensor {
    ctx.view_1d(*a, size(ne0), offset)
}

/// A matrix in the memory of `a`, whose rows are `nb1` bytes apart.
#[export]
pub extern "C-unwind" fn ggml_view_2d(
    ctx: Arg<Context>,
    a: Arg<Tensor>,
    ne0: i64,
    ne1: i64,
    nb1: usize,
    offset: usize,
) -> Tensor {
    let all = nb1.wrapping_mul(ne1 as usize);
    ctx.view(*a, shape(&[ne0, ne1]), [nb1, all, all], offset)
}

/// Three dimensions in the memory of `a`, with strides in bytes.
#[export]
pub extern "C-unwind" fn ggml_view_3d(
    ctx: Arg<Context>,
    a: Arg<Tensor>,
    ne0: i64,
    ne1: i64,
    ne2: i64,
    nb1: usize,
    nb2: usize,
    offset: usize,
) -> Tensor {
    ctx.view(*a, shape(&[ne0, ne1, ne2]), [nb1, nb2, nb2.wrapping_mul(ne2 as usize)], offset)
}

/// Four dimensions in the memory of `a`, with strides in bytes.
#[export]
pub extern "C-unwind" fn ggml_view_4d(
    ctx: Arg<Context>,
    a: Arg<Tensor>,
    ne0: i64,
    ne1: i64,
    ne2: i64,
    ne3: i64,
    nb1: usize,
    nb2: usize,
    nb3: usize,
    offset: usize,
) -> Tensor {
    ctx.view(*a, shape(&[ne0, ne1, ne2, ne3]), [nb1, nb2, nb3], offset)
}

/// A view in which dimension 0 of `a` is dimension `axis0`, and so on.
#[export]
pub extern "C-unwind" fn ggml_permute(
    ctx: Arg<Context>,
    a: Arg<Tensor>,
    axis0: c_int,
    axis1: c_int,
    axis2: c_int,
    axis3: c_int,
) -> Tensor {
    ctx.permute(*a, [axis0, axis1, axis2, axis3].map(size))
}

/// A view with the first two dimensions exchanged.
#[export]
pub extern "C-unwind" fn ggml_transpose(ctx: Arg<Context>, a: Arg<Tensor>) -> Tensor {
    ctx.transpose(*a)
}

/// A contiguous copy.
#[export]
pub extern "C-unwind" fn ggml_cont(ctx: Arg<Context>, a: Arg<Tensor>) -> Tensor {
    ctx.cont(*a, a.ne())
}

/// A contiguous copy, as a vector.
#[export]
pub extern "C-unwind" fn ggml_cont_1d(ctx: Arg<Context>, a: Arg<Tensor>, ne0: i64) -> Tensor {
    ctx.cont(*a, shape(&[ne0]))
}

/// A contiguous copy, as a matrix.
#[export]
pub extern "C-unwind" fn ggml_cont_2d(ctx: Arg<Context>, a: Arg<Tensor>, ne0: i64, ne1: i64) -> Tensor {
    ctx.cont(*a, shape(&[ne0, ne1]))
}

/// A contiguous copy in three dimensions.
#[export]
pub extern "C-unwind" fn ggml_cont_3d(ctx: Arg<Context>, a: Arg<Tensor>, ne0: i64, ne1: i64, ne2: i64) -> Tensor {
    ctx.cont(*a, shape(&[ne0, ne1, ne2]))
}

/// A contiguous copy in four dimensions.
#[export]
pub extern "C-unwind" fn ggml_cont_4d(
    ctx: Arg<Context>,
    a: Arg<Tensor>,
    ne0: i64,
    ne1: i64,
    ne2: i64,
    ne3: i64,
) -> Tensor {
    ctx.cont(*a, shape(&[ne0, ne1, ne2, ne3]))
}

/// Converts `a` into the memory of `b`, which has as many elements. The result stands for `b` after that.
#[export]
pub extern "C-unwind" fn ggml_cpy(ctx: Arg<Context>, a: Arg<Tensor>, b: Arg<Tensor>) -> Tensor {
    ctx.cpy(*a, *b)
}

/// A copy in another type. Floats become integers by losing their fraction.
#[export]
pub extern "C-unwind" fn ggml_cast(ctx: Arg<Context>, a: Arg<Tensor>, r#type: CEnum<ggml_type>) -> Tensor {
    ctx.cast(*a, known(r#type))
}

/// `a` with `b` added to the part of it that has these strides and this offset, in bytes.
#[export]
pub extern "C-unwind" fn ggml_acc(
    ctx: Arg<Context>,
    a: Arg<Tensor>,
    b: Arg<Tensor>,
    nb1: usize,
    nb2: usize,
    nb3: usize,
    offset: usize,
) -> Tensor {
    ctx.acc(*a, *b, Region { strides: [nb1, nb2, nb3], offset }, New)
}

/// `ggml_acc` in the memory of `a`.
#[export]
pub extern "C-unwind" fn ggml_acc_inplace(
    ctx: Arg<Context>,
    a: Arg<Tensor>,
    b: Arg<Tensor>,
    nb1: usize,
    nb2: usize,
    nb3: usize,
    offset: usize,
) -> Tensor {
    ctx.acc(*a, *b, Region { strides: [nb1, nb2, nb3], offset }, InPlace)
}

/// `a` with `b` in place of the part of it that has these strides and this offset, in bytes.
#[export]
pub extern "C-unwind" fn ggml_set(
    ctx: Arg<Context>,
    a: Arg<Tensor>,
    b: Arg<Tensor>,
    nb1: usize,
    nb2: usize,
    nb3: usize,
    offset: usize,
) -> Tensor {
    ctx.set(*a, *b, Region { strides: [nb1, nb2, nb3], offset }, New)
}

/// `ggml_set` in the memory of `a`.
#[export]
pub extern "C-unwind" fn ggml_set_inplace(
    ctx: Arg<Context>,
    a: Arg<Tensor>,
    b: Arg<Tensor>,
    nb1: usize,
    nb2: usize,
    nb3: usize,
    offset: usize,
) -> Tensor {
    ctx.set(*a, *b, Region { strides: [nb1, nb2, nb3], offset }, InPlace)
}

/// `ggml_set` with the strides of `a`.
#[export]
pub extern "C-unwind" fn ggml_set_1d(ctx: Arg<Context>, a: Arg<Tensor>, b: Arg<Tensor>, offset: usize) -> Tensor {
    let [_, strides @ ..] = a.nb();
    ctx.set(*a, *b, Region { strides, offset }, New)
}

/// `ggml_set_1d` in the memory of `a`.
#[export]
pub extern "C-unwind" fn ggml_set_1d_inplace(
    ctx: Arg<Context>,
    a: Arg<Tensor>,
    b: Arg<Tensor>,
    offset: usize,
) -> Tensor {
    let [_, strides @ ..] = a.nb();
    ctx.set(*a, *b, Region { strides, offset }, InPlace)
}

/// `ggml_set` with the strides of `a`, but for that of rows.
#[export]
pub extern "C-unwind" fn ggml_set_2d(
    ctx: Arg<Context>,
    a: Arg<Tensor>,
    b: Arg<Tensor>,
    nb1: usize,
    offset: usize,
) -> Tensor {
    ctx.set(*a, *b, Region { strides: [nb1, a.nb()[2], a.nb()[3]], offset }, New)
}

/// `ggml_set_2d` in the memory of `a`.
#[export]
pub extern "C-unwind" fn ggml_set_2d_inplace(
    ctx: Arg<Context>,
    a: Arg<Tensor>,
    b: Arg<Tensor>,
    nb1: usize,
    offset: usize,
) -> Tensor {
    ctx.set(*a, *b, Region { strides: [nb1, a.nb()[2], a.nb()[3]], offset }, InPlace)
}

/// The rows of `a` that the `I32` indices `b` name, as `F32` (or `I32` if `a` is). Each row of `b` picks from its own
/// matrix of `a`.
#[export]
pub extern "C-unwind" fn ggml_get_rows(ctx: Arg<Context>, a: Arg<Tensor>, b: Arg<Tensor>) -> Tensor {
    ctx.get_rows(*a, *b)
}

/// Writes the rows of `b` into `a` at the indices `c`, which must differ from each other. The result stands for `a`
/// after that.
#[export]
pub extern "C-unwind" fn ggml_set_rows(ctx: Arg<Context>, a: Arg<Tensor>, b: Arg<Tensor>, c: Arg<Tensor>) -> Tensor {
    ctx.set_rows(*a, *b, *c)
}

/// `a` tiled to the shape of `b`.
#[export]
pub extern "C-unwind" fn ggml_repeat(ctx: Arg<Context>, a: Arg<Tensor>, b: Arg<Tensor>) -> Tensor {
    ctx.repeat(*a, b.ne())
}

/// `a` tiled to this shape.
#[export]
pub extern "C-unwind" fn ggml_repeat_4d(
    ctx: Arg<Context>,
    a: Arg<Tensor>,
    ne0: i64,
    ne1: i64,
    ne2: i64,
    ne3: i64,
) -> Tensor {
    ctx.repeat(*a, shape(&[ne0, ne1, ne2, ne3]))
}

/// `a` followed by `b` along the dimension `dim`.
#[export]
pub extern "C-unwind" fn ggml_concat(ctx: Arg<Context>, a: Arg<Tensor>, b: Arg<Tensor>, dim: c_int) -> Tensor {
    ctx.concat(*a, *b, size(dim))
}

/// Appends zeros to each dimension.
#[export]
pub extern "C-unwind" fn ggml_pad(
    ctx: Arg<Context>,
    a: Arg<Tensor>,
    p0: c_int,
    p1: c_int,
    p2: c_int,
    p3: c_int,
) -> Tensor {
    ctx.pad(*a, [p0, p1, p2, p3].map(|after| [0, after]), false)
}

/// Appends to each dimension the elements from its start.
#[export]
pub extern "C-unwind" fn ggml_pad_circular(
    ctx: Arg<Context>,
    a: Arg<Tensor>,
    p0: c_int,
    p1: c_int,
    p2: c_int,
    p3: c_int,
) -> Tensor {
    ctx.pad(*a, [p0, p1, p2, p3].map(|after| [0, after]), true)
}

/// Puts zeros before (`lp`) and after (`rp`) each dimension.
#[export]
pub extern "C-unwind" fn ggml_pad_ext(
    ctx: Arg<Context>,
    a: Arg<Tensor>,
    lp0: c_int,
    rp0: c_int,
    lp1: c_int,
    rp1: c_int,
    lp2: c_int,
    rp2: c_int,
    lp3: c_int,
    rp3: c_int,
) -> Tensor {
    ctx.pad(*a, [[lp0, rp0], [lp1, rp1], [lp2, rp2], [lp3, rp3]], false)
}

/// `ggml_pad_ext` with the elements from the other end in place of zeros.
#[export]
pub extern "C-unwind" fn ggml_pad_ext_circular(
    ctx: Arg<Context>,
    a: Arg<Tensor>,
    lp0: c_int,
    rp0: c_int,
    lp1: c_int,
    rp1: c_int,
    lp2: c_int,
    rp2: c_int,
    lp3: c_int,
    rp3: c_int,
) -> Tensor {
    ctx.pad(*a, [[lp0, rp0], [lp1, rp1], [lp2, rp2], [lp3, rp3]], true)
}

/// Extends each row by `p0` and `p1` elements, mirrored about its first and its last.
#[export]
pub extern "C-unwind" fn ggml_pad_reflect_1d(ctx: Arg<Context>, a: Arg<Tensor>, p0: c_int, p1: c_int) -> Tensor {
    ctx.pad_reflect_1d(*a, size(p0), size(p1))
}

/// Shifts each dimension. What leaves at one end enters at the other.
#[export]
pub extern "C-unwind" fn ggml_roll(
    ctx: Arg<Context>,
    a: Arg<Tensor>,
    shift0: c_int,
    shift1: c_int,
    shift2: c_int,
    shift3: c_int,
) -> Tensor {
    ctx.roll(*a, [shift0, shift1, shift2, shift3])
}

/// A view of `a` that keeps its backend busy for `us` microseconds, to test what happens meanwhile.
#[export]
pub extern "C-unwind" fn ggml_sleep(ctx: Arg<Context>, a: Arg<Tensor>, us: i32) -> Tensor {
    ctx.sleep(*a, us)
}
