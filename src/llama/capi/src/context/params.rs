//! How to set a context up.

use std::ffi::c_char;
use std::ptr;

use anyhow::{Result, ensure};
use ggml_abi::{CEnum, GGML_DEFAULT_N_THREADS, ggml_type};
use ggml_client::{Callback, SchedulerParams};
use llama_abi::*;
use llama_models::blocks::Pooling;
use llama_models::{RopeRequest, RopeScaling};
use llama_runtime::{ContextParams, FlashAttention, MoeCacheParams, Sizes};

use crate::boundary::known;

/// A context of 512 tokens for one sequence, with an F16 KV cache.
#[unsafe(no_mangle)]
pub extern "C" fn llama_context_default_params() -> llama_context_params {
    llama_context_params {
        n_ctx: 512,
        n_batch: 2048,
        n_ubatch: 512,
        n_seq_max: 1,
        n_rs_seq: 0,
        n_outputs_max: 0,
        n_outputs_max_per_seq: 1,
        n_threads: GGML_DEFAULT_N_THREADS,
        n_threads_batch: GGML_DEFAULT_N_THREADS,
        ctx_type: llama_context_type::DEFAULT.into(),
        rope_scaling_type: llama_rope_scaling_type::UNSPECIFIED.into(),
        pooling_type: llama_pooling_type::UNSPECIFIED.into(),
        attention_type: llama_attention_type::UNSPECIFIED.into(),
        flash_attn_type: llama_flash_attn_type::AUTO.into(),
        rope_freq_base: 0.0,
        rope_freq_scale: 0.0,
        yarn_ext_factor: -1.0,
        yarn_attn_factor: -1.0,
        yarn_beta_fast: -1.0,
        yarn_beta_slow: -1.0,
        yarn_orig_ctx: 0,
        cb_eval: None,
        cb_eval_user_data: ptr::null_mut(),
        type_k: ggml_type::F16.into(),
        type_v: ggml_type::F16.into(),
        moe_cache_size: 0,
        moe_cache_cpu_share: 0.0,
        abort_callback: None,
        abort_callback_data: ptr::null_mut(),
        embeddings: false,
        offload_kqv: true,
        no_perf: true,
        op_offload: true,
        swa_full: true,
        kv_unified: false,
        samplers: ptr::null_mut(),
        n_samplers: 0,
        ctx_other: ptr::null_mut(),
    }
}

fn rope(params: &llama_context_params) -> Result<RopeRequest> {
    let usable = [params.rope_freq_base, params.rope_freq_scale].iter().all(|it| *it >= 0.0 && it.is_finite());
    ensure!(usable, "rope_freq_base and rope_freq_scale must be positive, or 0");
    let scalings = [RopeScaling::None, RopeScaling::Linear, RopeScaling::Yarn, RopeScaling::LongRope];
    let positive = |it: f32| (it > 0.0).then_some(it);
    let unsigned = |it: f32| (it >= 0.0).then_some(it);
    Ok(RopeRequest {
        scaling: scalings.get(known(params.rope_scaling_type, "rope_scaling_type")? as usize).copied(),
        freq_base: positive(params.rope_freq_base),
        freq_scale: positive(params.rope_freq_scale),
        n_ctx_orig: Some(params.yarn_orig_ctx).filter(|&it| it > 0),
        ext_factor: unsigned(params.yarn_ext_factor),
        attn_factor: unsigned(params.yarn_attn_factor),
        beta_fast: unsigned(params.yarn_beta_fast),
        beta_slow: unsigned(params.yarn_beta_slow),
    })
}

/// # Safety
/// Each callback must be able to take its pointer for as long as the context lives.
pub(super) unsafe fn convert(params: &llama_context_params, target: Option<&llama::Context>) -> Result<ContextParams> {
    let attention = known(params.attention_type, "attention_type")?;
    // SAFETY: the callback can take this pointer for as long as the context lives.
    let observer = unsafe { Callback::new(params.cb_eval, params.cb_eval_user_data) };
    // SAFETY: the callback can take this pointer for as long as the context lives.
    let abort = unsafe { Callback::new(params.abort_callback, params.abort_callback_data) };
    Ok(ContextParams {
        sizes: Sizes {
            n_ctx: params.n_ctx as usize,
            n_ctx_seq: 0,
            n_batch: params.n_batch as usize,
            n_ubatch: params.n_ubatch as usize,
            n_seq_max: params.n_seq_max as usize,
            n_outputs_max: params.n_outputs_max as usize,
            n_outputs_max_per_seq: params.n_outputs_max_per_seq as usize,
        },
        n_threads: [params.n_threads, params.n_threads_batch],
        rope: rope(params)?,
        pooling: Pooling::ALL.get(known(params.pooling_type, "pooling_type")? as usize).copied(),
        causal: (attention != llama_attention_type::UNSPECIFIED).then_some(attention == llama_attention_type::CAUSAL),
        embeddings: params.embeddings,
        flash_attention: match known(params.flash_attn_type, "flash_attn_type")? {
            llama_flash_attn_type::AUTO => FlashAttention::Auto,
            llama_flash_attn_type::DISABLED => FlashAttention::Off,
            llama_flash_attn_type::ENABLED => FlashAttention::On,
        },
        type_k: known(params.type_k, "type_k")?,
        type_v: known(params.type_v, "type_v")?,
        offload_kqv: params.offload_kqv,
        swa_full: params.swa_full,
        kv_unified: params.kv_unified,
        moe_cache: MoeCacheParams { bytes: params.moe_cache_size, cpu_share: params.moe_cache_cpu_share },
        is_mtp: known(params.ctx_type, "ctx_type")? != llama_context_type::DEFAULT,
        n_rs_seq: params.n_rs_seq as usize,
        target: target.map(llama::Context::as_target),
        timed: !params.no_perf,
        scheduler: SchedulerParams { op_offload: params.op_offload, pipelined: false, eval_callback: observer },
        abort_callback: abort,
    })
}

/// "auto", "disabled", "enabled" or "unknown".
#[unsafe(no_mangle)]
pub extern "C" fn llama_flash_attn_type_name(flash_attn_type: CEnum<llama_flash_attn_type>) -> *const c_char {
    let name = match flash_attn_type.get() {
        Some(llama_flash_attn_type::AUTO) => c"auto",
        Some(llama_flash_attn_type::DISABLED) => c"disabled",
        Some(llama_flash_attn_type::ENABLED) => c"enabled",
        None => c"unknown",
    };
    name.as_ptr()
}
