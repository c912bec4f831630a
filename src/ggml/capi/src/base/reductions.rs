//! Sums, norms and rankings.

use ggml_core::build::Target::{InPlace, New};

use crate::prelude::*;

/// The sum of all elements.
#[export]
pub extern "C-unwind" fn ggml_sum(ctx: Arg<Context>, a: Arg<Tensor>) -> Tensor {
    ctx.sum(*a)
}

/// The sum of each row.
#[export]
pub extern "C-unwind" fn ggml_sum_rows(ctx: Arg<Context>, a: Arg<Tensor>) -> Tensor {
    ctx.sum_rows(*a)
}

/// The cumulative sum along each row.
#[export]
pub extern "C-unwind" fn ggml_cumsum(ctx: Arg<Context>, a: Arg<Tensor>) -> Tensor {
    ctx.cumsum(*a)
}

/// The mean of each row.
#[export]
pub extern "C-unwind" fn ggml_mean(ctx: Arg<Context>, a: Arg<Tensor>) -> Tensor {
    ctx.mean(*a)
}

/// How many elements of `a` equal those of `b`, as an `I64`.
#[export]
pub extern "C-unwind" fn ggml_count_equal(ctx: Arg<Context>, a: Arg<Tensor>, b: Arg<Tensor>) -> Tensor {
    ctx.count_equal(*a, *b)
}

/// LayerNorm without weights: each row with mean 0 and variance 1.
#[export]
pub extern "C-unwind" fn ggml_norm(ctx: Arg<Context>, a: Arg<Tensor>, eps: f32) -> Tensor {
    ctx.norm(*a, eps, New)
}

/// `ggml_norm` in the memory of `a`.
#[export]
pub extern "C-unwind" fn ggml_norm_inplace(ctx: Arg<Context>, a: Arg<Tensor>, eps: f32) -> Tensor {
    ctx.norm(*a, eps, InPlace)
}

/// RMSNorm without weights: each row divided by its root mean square.
#[export]
pub extern "C-unwind" fn ggml_rms_norm(ctx: Arg<Context>, a: Arg<Tensor>, eps: f32) -> Tensor {
    ctx.rms_norm(*a, eps, New)
}

/// `ggml_rms_norm` in the memory of `a`.
#[export]
pub extern "C-unwind" fn ggml_rms_norm_inplace(ctx: Arg<Context>, a: Arg<Tensor>, eps: f32) -> Tensor {
    ctx.rms_norm(*a, eps, InPlace)
}

/// Each row divided by its L2 norm, or by `eps` if that is more.
#[export]
pub extern "C-unwind" fn ggml_l2_norm(ctx: Arg<Context>, a: Arg<Tensor>, eps: f32) -> Tensor {
    ctx.l2_norm(*a, eps, New)
}

/// `ggml_l2_norm` in the memory of `a`.
#[export]
pub extern "C-unwind" fn ggml_l2_norm_inplace(ctx: Arg<Context>, a: Arg<Tensor>, eps: f32) -> Tensor {
    ctx.l2_norm(*a, eps, InPlace)
}

/// Each of `n_groups` groups of channels (dimension 2) with mean 0 and variance 1.
#[export]
pub extern "C-unwind" fn ggml_group_norm(ctx: Arg<Context>, a: Arg<Tensor>, n_groups: c_int, eps: f32) -> Tensor {
    ctx.group_norm(*a, size(n_groups), eps, New)
}

/// `ggml_group_norm` in the memory of `a`.
#[export]
pub extern "C-unwind" fn ggml_group_norm_inplace(
    ctx: Arg<Context>,
    a: Arg<Tensor>,
    n_groups: c_int,
    eps: f32,
) -> Tensor {
    ctx.group_norm(*a, size(n_groups), eps, InPlace)
}

/// The index of the largest element in each row of a matrix.
#[export]
pub extern "C-unwind" fn ggml_argmax(ctx: Arg<Context>, a: Arg<Tensor>) -> Tensor {
    ctx.argmax(*a)
}

/// The indices that sort each row.
#[export]
pub extern "C-unwind" fn ggml_argsort(ctx: Arg<Context>, a: Arg<Tensor>, order: CEnum<ggml_sort_order>) -> Tensor {
    ctx.argsort(*a, known(order))
}

/// The indices of each row's `k` largest elements, largest first.
#[export]
pub extern "C-unwind" fn ggml_argsort_top_k(ctx: Arg<Context>, a: Arg<Tensor>, k: c_int) -> Tensor {
    ctx.argsort_top_k(*a, size(k))
}

/// The indices of each row's `k` largest elements, in any order.
#[export]
pub extern "C-unwind" fn ggml_top_k(ctx: Arg<Context>, a: Arg<Tensor>, k: c_int) -> Tensor {
    ctx.top_k(*a, size(k))
}
