//! Softmax, RoPE and attention.

use ggml_core::build::Target::{InPlace, New};
use ggml_core::build::amend;
use ggml_ops::{FlashAttnExt, RopeParams};

use crate::prelude::*;

/// The softmax of each row.
#[export]
pub extern "C-unwind" fn ggml_soft_max(ctx: Arg<Context>, a: Arg<Tensor>) -> Tensor {
    ctx.soft_max(*a, None, 1.0, 0.0, New)
}

/// `ggml_soft_max` in the memory of `a`.
#[export]
pub extern "C-unwind" fn ggml_soft_max_inplace(ctx: Arg<Context>, a: Arg<Tensor>) -> Tensor {
    ctx.soft_max(*a, None, 1.0, 0.0, InPlace)
}

/// The softmax of each row of `scale * a + slope * mask`. The mask may be NULL. Each head's ALiBi slope follows from
/// `max_bias`, and is 1 if that is 0.
#[export]
pub extern "C-unwind" fn ggml_soft_max_ext(
    ctx: Arg<Context>,
    a: Arg<Tensor>,
    mask: Option<Tensor>,
    scale: f32,
    max_bias: f32,
) -> Tensor {
    ctx.soft_max(*a, mask, scale, max_bias, New)
}

/// `ggml_soft_max_ext` in the memory of `a`.
#[export]
pub extern "C-unwind" fn ggml_soft_max_ext_inplace(
    ctx: Arg<Context>,
    a: Arg<Tensor>,
    mask: Option<Tensor>,
    scale: f32,
    max_bias: f32,
) -> Tensor {
    ctx.soft_max(*a, mask, scale, max_bias, InPlace)
}

/// Gives the softmax `a` attention sinks: one more logit for each head, which is left out of the result.
#[export]
pub extern "C-unwind" fn ggml_soft_max_add_sinks(a: Arg<Tensor>, sinks: Option<Tensor>) {
    amend::set_soft_max_sinks(*a, sinks);
}

/// RoPE: rotates the first `n_dims` elements of each row of `a`, of shape `[head_dim, n_head, n_tokens]`, by its
/// token's position in `b`. `mode` is a `GGML_ROPE_TYPE_*`. The base frequency is 10000.
#[export]
pub extern "C-unwind" fn ggml_rope(
    ctx: Arg<Context>,
    a: Arg<Tensor>,
    b: Arg<Tensor>,
    n_dims: c_int,
    mode: c_int,
) -> Tensor {
    ctx.rope(*a, *b, None, RopeParams::plain(size(n_dims), mode), New)
}

/// `ggml_rope` in the memory of `a`.
#[export]
pub extern "C-unwind" fn ggml_rope_inplace(
    ctx: Arg<Context>,
    a: Arg<Tensor>,
    b: Arg<Tensor>,
    n_dims: c_int,
    mode: c_int,
) -> Tensor {
    ctx.rope(*a, *b, None, RopeParams::plain(size(n_dims), mode), InPlace)
}

/// `ggml_rope` with YaRN's scaling, which an `ext_factor` of 0 turns off. `c` is NULL, or divides the frequency of each
/// pair.
#[export]
pub extern "C-unwind" fn ggml_rope_ext(
    ctx: Arg<Context>,
    a: Arg<Tensor>,
    b: Arg<Tensor>,
    c: Option<Tensor>,
    n_dims: c_int,
    mode: c_int,
    n_ctx_orig: c_int,
    freq_base: f32,
    freq_scale: f32,
    ext_factor: f32,
    attn_factor: f32,
    beta_fast: f32,
    beta_slow: f32,
) -> Tensor {
    let rope = settings(
        n_dims,
        None,
        mode,
        n_ctx_orig,
        [freq_base, freq_scale, ext_factor, attn_factor, beta_fast, beta_slow],
    );
    ctx.rope(*a, *b, c, rope, New)
}

/// `ggml_rope_ext` in the memory of `a`.
#[export]
pub extern "C-unwind" fn ggml_rope_ext_inplace(
    ctx: Arg<Context>,
    a: Arg<Tensor>,
    b: Arg<Tensor>,
    c: Option<Tensor>,
    n_dims: c_int,
    mode: c_int,
    n_ctx_orig: c_int,
    freq_base: f32,
    freq_scale: f32,
    ext_factor: f32,
    attn_factor: f32,
    beta_fast: f32,
    beta_slow: f32,
) -> Tensor {
    let rope = settings(
        n_dims,
        None,
        mode,
        n_ctx_orig,
        [freq_base, freq_scale, ext_factor, attn_factor, beta_fast, beta_slow],
    );
    ctx.rope(*a, *b, c, rope, InPlace)
}

/// `ggml_rope_ext` with four positions a token. `b` holds all first positions, then all second ones, and so on. The
/// four `sections` say how many pairs each rotates.
#[export]
pub extern "C-unwind" fn ggml_rope_multi(
    ctx: Arg<Context>,
    a: Arg<Tensor>,
    b: Arg<Tensor>,
    c: Option<Tensor>,
    n_dims: c_int,
    sections: Option<&mut [c_int; 4]>,
    mode: c_int,
    n_ctx_orig: c_int,
    freq_base: f32,
    freq_scale: f32,
    ext_factor: f32,
    attn_factor: f32,
    beta_fast: f32,
    beta_slow: f32,
) -> Tensor {
    let rope = settings(
        n_dims,
        sections,
        mode,
        n_ctx_orig,
        [freq_base, freq_scale, ext_factor, attn_factor, beta_fast, beta_slow],
    );
    ctx.rope(*a, *b, c, rope, New)
}

/// `ggml_rope_multi` in the memory of `a`.
#[export]
pub extern "C-unwind" fn ggml_rope_multi_inplace(
    ctx: Arg<Context>,
    a: Arg<Tensor>,
    b: Arg<Tensor>,
    c: Option<Tensor>,
    n_dims: c_int,
    sections: Option<&mut [c_int; 4]>,
    mode: c_int,
    n_ctx_orig: c_int,
    freq_base: f32,
    freq_scale: f32,
    ext_factor: f32,
    attn_factor: f32,
    beta_fast: f32,
    beta_slow: f32,
) -> Tensor {
    let rope = settings(
        n_dims,
        sections,
        mode,
        n_ctx_orig,
        [freq_base, freq_scale, ext_factor, attn_factor, beta_fast, beta_slow],
    );
    ctx.rope(*a, *b, c, rope, InPlace)
}

/// The inverse rotation of `ggml_rope_ext`.
#[export]
pub extern "C-unwind" fn ggml_rope_ext_back(
    ctx: Arg<Context>,
    a: Arg<Tensor>,
    b: Arg<Tensor>,
    c: Option<Tensor>,
    n_dims: c_int,
    mode: c_int,
    n_ctx_orig: c_int,
    freq_base: f32,
    freq_scale: f32,
    ext_factor: f32,
    attn_factor: f32,
    beta_fast: f32,
    beta_slow: f32,
) -> Tensor {
    let rope = settings(
        n_dims,
        None,
        mode,
        n_ctx_orig,
        [freq_base, freq_scale, ext_factor, attn_factor, beta_fast, beta_slow],
    );
    ctx.rope_back(*a, *b, c, rope)
}

/// The inverse rotation of `ggml_rope_multi`.
#[export]
pub extern "C-unwind" fn ggml_rope_multi_back(
    ctx: Arg<Context>,
    a: Arg<Tensor>,
    b: Arg<Tensor>,
    c: Option<Tensor>,
    n_dims: c_int,
    sections: Option<&mut [c_int; 4]>,
    mode: c_int,
    n_ctx_orig: c_int,
    freq_base: f32,
    freq_scale: f32,
    ext_factor: f32,
    attn_factor: f32,
    beta_fast: f32,
    beta_slow: f32,
) -> Tensor {
    let rope = settings(
        n_dims,
        sections,
        mode,
        n_ctx_orig,
        [freq_base, freq_scale, ext_factor, attn_factor, beta_fast, beta_slow],
    );
    ctx.rope_back(*a, *b, c, rope)
}

fn settings(
    n_dims: c_int,
    sections: Option<&mut [c_int; 4]>,
    mode: c_int,
    n_ctx_orig: c_int,
    scaling: [f32; 6],
) -> RopeParams {
    let [freq_base, freq_scale, ext_factor, attn_factor, beta_fast, beta_slow] = scaling;
    let sections = sections.map_or([0; 4], |sections| *sections);
    let plain = RopeParams::plain(size(n_dims), mode);
    RopeParams { sections, freq_base, freq_scale, n_ctx_orig, ext_factor, attn_factor, beta_fast, beta_slow, ..plain }
}

/// Makes the RoPE node `a` start after the first `n_offs` elements of each row, and returns it.
#[export]
pub extern "C-unwind" fn ggml_rope_set_offset(a: Arg<Tensor>, n_offs: c_int) -> Tensor {
    amend::set_rope_offset(*a, size(n_offs));
    *a
}

/// Says whether the RoPE node `a` widens YaRN's blend to whole dimensions, as it does at first, and returns it.
#[export]
pub extern "C-unwind" fn ggml_rope_set_truncate(a: Arg<Tensor>, truncate: bool) -> Tensor {
    amend::set_rope_truncation(*a, truncate);
    *a
}

/// Flash attention. `q` is `[head_dim, n_tokens, n_head, n_seq]`, `k` and `v` are `[head_dim, n_kv, n_head_kv, n_seq]`,
/// and `mask` is NULL or `F16` of `[n_kv, n_tokens, ..]`. With GQA, `n_head` is a multiple of `n_head_kv`. The result
/// is `[head_dim of v, n_head, n_tokens, n_seq]`.
#[export]
pub extern "C-unwind" fn ggml_flash_attn_ext(
    ctx: Arg<Context>,
    q: Arg<Tensor>,
    k: Arg<Tensor>,
    v: Arg<Tensor>,
    mask: Option<Tensor>,
    scale: f32,
    max_bias: f32,
    logit_softcap: f32,
) -> Tensor {
    ctx.flash_attn_ext(FlashAttnExt { mask, scale, max_bias, logit_softcap, ..FlashAttnExt::new(*q, *k, *v) })
}

/// `ggml_flash_attn_ext` for sequences that share `k` and `v`. `kv_rows`, `I32` of `[n_kv, n_seq]`, names the row
/// that each column of the mask stands for. A negative row is padding, and must be masked.
#[export]
pub extern "C-unwind" fn ggml_flash_attn_ext_rows(
    ctx: Arg<Context>,
    q: Arg<Tensor>,
    k: Arg<Tensor>,
    v: Arg<Tensor>,
    mask: Option<Tensor>,
    kv_rows: Option<Tensor>,
    scale: f32,
    max_bias: f32,
    logit_softcap: f32,
) -> Tensor {
    ctx.flash_attn_ext(FlashAttnExt { mask, kv_rows, scale, max_bias, logit_softcap, ..FlashAttnExt::new(*q, *k, *v) })
}

/// The same as `ggml_prec_get_acc`.
#[export]
pub extern "C-unwind" fn ggml_flash_attn_ext_get_prec(a: ConstArg<Tensor>) -> CEnum<ggml_prec> {
    amend::acc_prec(*a)
}

/// Promises that no row of the mask of the attention `a` has more than `n_kv_max` finite entries. 0 promises nothing.
#[export]
pub extern "C-unwind" fn ggml_flash_attn_ext_set_n_kv_max(a: Arg<Tensor>, n_kv_max: i32) {
    amend::set_n_kv_max(*a, size(n_kv_max));
}

/// Gives the attention `a` attention sinks: one more logit for each head, which has no value.
#[export]
pub extern "C-unwind" fn ggml_flash_attn_ext_add_sinks(a: Arg<Tensor>, sinks: Option<Tensor>) {
    amend::set_flash_attn_sinks(*a, sinks);
}

/// Always aborts: ggml defines no gradient for flash attention.
#[export]
pub extern "C-unwind" fn ggml_flash_attn_back(
    _ctx: Arg<Context>,
    _q: Arg<Tensor>,
    _k: Arg<Tensor>,
    _v: Arg<Tensor>,
    _d: Arg<Tensor>,
    _masked: bool,
) -> Tensor {
    abort!("flash attention has no gradient: build attention from products and a softmax to train it")
}

/// The lightning indexer, which scores keys for sparse attention. `q` is `[head_dim, n_head, n_tokens, n]`, `k`
/// `[head_dim, 1, n_kv, n]`, `weights` `[n_head, n_tokens, 1, n]`, and `mask` `F16` of `[n_kv, n_tokens, 1, ..]`, which
/// is also the shape of the result.
#[export]
pub extern "C-unwind" fn ggml_lightning_indexer(
    ctx: Arg<Context>,
    q: Arg<Tensor>,
    k: Arg<Tensor>,
    weights: Arg<Tensor>,
    mask: Arg<Tensor>,
) -> Tensor {
    ctx.lightning_indexer(*q, *k, *weights, *mask)
}

/// The mask, with minus infinity in every column that a row's `top_k` does not pick. Each of the rest may be NULL: a
/// pick with a `score` of minus infinity does not count, `blocks` lists the columns that each pick stands for, and
/// `extra` lists columns that stay in any case.
#[export]
pub extern "C-unwind" fn ggml_top_k_mask(
    ctx: Arg<Context>,
    mask: Arg<Tensor>,
    top_k: Arg<Tensor>,
    score: Option<Tensor>,
    blocks: Option<Tensor>,
    extra: Option<Tensor>,
) -> Tensor {
    ctx.top_k_mask(*mask, *top_k, score, blocks, extra)
}
