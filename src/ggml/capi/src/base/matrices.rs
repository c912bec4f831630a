//! `mul_mat`, its relatives, and triangular matrices.

use ggml_core::build::amend;

use crate::prelude::*;

/// The dot product of each row of the weights `a` with each row of the activations `b`: `[k, n]` and `[k, m]` give
/// `[n, m]`. In dimensions 2 and 3, `a` is broadcast: each of its matrices serves consecutive matrices of `b`.
#[export]
pub extern "C-unwind" fn ggml_mul_mat(ctx: Arg<Context>, a: Arg<Tensor>, b: Arg<Tensor>) -> Tensor {
    ctx.mul_mat(*a, *b)
}

/// Tells backends something about the `mul_mat` node `a`.
#[export]
pub extern "C-unwind" fn ggml_mul_mat_set_hint(a: Arg<Tensor>, hint: CEnum<ggml_op_hint>) {
    amend::set_hint(*a, hint);
}

/// For each token, multiplies its rows of `b` with the matrices that its `ids` choose: `[k, n, n_expert]`,
/// `[k, 1 or n_expert_used, n_tokens]` and `[n_expert_used, n_tokens]` give `[n, n_expert_used, n_tokens]`. An id of -1
/// gives a row of zeros.
#[export]
pub extern "C-unwind" fn ggml_mul_mat_id(
    ctx: Arg<Context>,
    experts: Arg<Tensor>,
    b: Arg<Tensor>,
    ids: Arg<Tensor>,
) -> Tensor {
    ctx.mul_mat_id(*experts, *b, *ids)
}

/// The sum of the outer products of matching rows: `[m, k]` and `[p, k]` give `[m, p]`.
#[export]
pub extern "C-unwind" fn ggml_out_prod(ctx: Arg<Context>, a: Arg<Tensor>, b: Arg<Tensor>) -> Tensor {
    ctx.out_prod(*a, *b)
}

/// Sets the lowest precision in which the node `a` may add up. False if its operator has no such option.
#[export]
pub extern "C-unwind" fn ggml_prec_set_acc(a: Arg<Tensor>, prec: CEnum<ggml_prec>) -> bool {
    amend::set_acc_prec(*a, prec)
}

/// Sets the lowest precision to which the node `a` may round its source `idx`. False if it has no such option.
#[export]
pub extern "C-unwind" fn ggml_prec_set_src(a: Arg<Tensor>, prec: CEnum<ggml_prec>, idx: c_int) -> bool {
    amend::set_src_prec(*a, size(idx), prec)
}

/// What `ggml_prec_set_acc` has set.
#[export]
pub extern "C-unwind" fn ggml_prec_get_acc(a: ConstArg<Tensor>) -> CEnum<ggml_prec> {
    amend::acc_prec(*a)
}

/// What `ggml_prec_set_src` has set.
#[export]
pub extern "C-unwind" fn ggml_prec_get_src(a: ConstArg<Tensor>, idx: c_int) -> CEnum<ggml_prec> {
    amend::src_prec(*a, size(idx))
}

/// The square matrix with the row `a` on its diagonal.
#[export]
pub extern "C-unwind" fn ggml_diag(ctx: Arg<Context>, a: Arg<Tensor>) -> Tensor {
    ctx.diag(*a)
}

/// A square matrix with zeros outside one of its triangles.
#[export]
pub extern "C-unwind" fn ggml_tri(ctx: Arg<Context>, a: Arg<Tensor>, r#type: CEnum<ggml_tri_type>) -> Tensor {
    ctx.tri(*a, known(r#type))
}

/// Solves `a x = b` for a lower triangular `a`. `left` and `lower` must be true, and `uni` false.
#[export]
pub extern "C-unwind" fn ggml_solve_tri(
    ctx: Arg<Context>,
    a: Arg<Tensor>,
    b: Arg<Tensor>,
    left: bool,
    lower: bool,
    uni: bool,
) -> Tensor {
    require!(left && lower && !uni, "only a lower triangle on the left, with its own diagonal, can be solved");
    ctx.solve_tri(*a, *b)
}
