//! How to set a context up.

use std::ffi::{c_char, c_void};
use std::ptr;

use anyhow::{Result, ensure};
use ggml_abi::{
    CEnum, GGML_DEFAULT_N_THREADS, enumeration, ggml_abort_callback, ggml_backend_sched_eval_callback, ggml_type,
};
use ggml_client::{Callback, SchedulerParams};
use llama_models::blocks::Pooling;
use llama_models::{RopeRequest, RopeScaling};
use llama_runtime::{ContextParams, FlashAttention, MoeCacheParams, Sizes};

use super::llama_context;
use crate::boundary::{Handle, known};
use crate::graph_sampling::llama_sampler_seq_config;

/// How positions are stretched beyond the context that a model was trained on.
/// cbindgen:prefix-with-name
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum llama_rope_scaling_type {
    /// As the model says.
    UNSPECIFIED = -1,
    NONE = 0,
    LINEAR = 1,
    YARN = 2,
    LONGROPE = 3,
}

enumeration!(llama_rope_scaling_type: UNSPECIFIED NONE LINEAR YARN LONGROPE);

/// The largest `llama_rope_scaling_type`.
pub const LLAMA_ROPE_SCALING_TYPE_MAX_VALUE: i32 = 3;

/// How the embeddings of a sequence's tokens become one.
/// cbindgen:prefix-with-name
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum llama_pooling_type {
    /// As the model says.
    UNSPECIFIED = -1,
    /// They do not: each token keeps its own.
    NONE = 0,
    MEAN = 1,
    /// The first token's.
    CLS = 2,
    LAST = 3,
    /// The scores of the model's classifier.
    RANK = 4,
}

enumeration!(llama_pooling_type: UNSPECIFIED NONE MEAN CLS LAST RANK);

/// Whether a token sees only those before it.
/// cbindgen:prefix-with-name
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum llama_attention_type {
    /// As the model says.
    UNSPECIFIED = -1,
    CAUSAL = 0,
    NON_CAUSAL = 1,
}

enumeration!(llama_attention_type: UNSPECIFIED CAUSAL NON_CAUSAL);

/// Whether attention is one fused node. Only then are logits the same whatever the batch.
/// cbindgen:prefix-with-name
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum llama_flash_attn_type {
    /// If every device that has a layer supports it.
    AUTO = -1,
    DISABLED = 0,
    ENABLED = 1,
}

enumeration!(llama_flash_attn_type: AUTO DISABLED ENABLED);

/// Which part of a model a context runs.
/// cbindgen:prefix-with-name
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum llama_context_type {
    DEFAULT = 0,
    /// The layers that predict further tokens.
    MTP = 1,
}

enumeration!(llama_context_type: DEFAULT MTP);

/// Start from `llama_context_default_params`.
#[repr(C)]
pub struct llama_context_params {
    /// The tokens to remember, of all sequences together. 0 stands for what the model was trained on.
    pub n_ctx: u32,
    /// The most entries that a batch may have.
    pub n_batch: u32,
    /// The most entries that are computed at once.
    pub n_ubatch: u32,
    /// The sequences that batches may name.
    pub n_seq_max: u32,
    /// How many tokens a recurrent state should be able to roll back by.
    pub n_rs_seq: u32,
    /// The outputs of a micro-batch to set memory aside for. 0 stands for `n_batch`.
    pub n_outputs_max: u32,
    /// The most outputs that a sequence with a sampler may have in a batch. 0 stands for `n_outputs_max`.
    pub n_outputs_max_per_seq: u32,
    /// The CPU's threads for a batch of one entry.
    pub n_threads: i32,
    /// The CPU's threads for a larger batch.
    pub n_threads_batch: i32,
    pub ctx_type: CEnum<llama_context_type>,
    pub rope_scaling_type: CEnum<llama_rope_scaling_type>,
    pub pooling_type: CEnum<llama_pooling_type>,
    pub attention_type: CEnum<llama_attention_type>,
    pub flash_attn_type: CEnum<llama_flash_attn_type>,
    /// For this and the next, 0 stands for the model's.
    pub rope_freq_base: f32,
    pub rope_freq_scale: f32,
    /// For this and the next three, a negative number stands for the model's.
    pub yarn_ext_factor: f32,
    pub yarn_attn_factor: f32,
    pub yarn_beta_fast: f32,
    pub yarn_beta_slow: f32,
    /// The context before it was stretched. 0 stands for the model's.
    pub yarn_orig_ctx: u32,
    /// Is shown each node of each graph.
    pub cb_eval: ggml_backend_sched_eval_callback,
    pub cb_eval_user_data: *mut c_void,
    /// The types that keys and values are cached in. Quantized values need flash attention.
    pub type_k: CEnum<ggml_type>,
    pub type_v: CEnum<ggml_type>,
    /// The bytes, on all devices together, for the most used of the experts that lie in host memory. 0 for none.
    pub moe_cache_size: usize,
    /// The share of that cache's misses that the CPU computes once it is full, from 0 to 1. The rest are uploaded.
    pub moe_cache_cpu_share: f32,
    /// As for `llama_set_abort_callback`.
    pub abort_callback: ggml_abort_callback,
    pub abort_callback_data: *mut c_void,
    /// Gives embeddings. Without pooling there are logits too.
    pub embeddings: bool,
    /// Keeps each layer's cache on that layer's device.
    pub offload_kqv: bool,
    /// Counts tokens, but takes no times.
    pub no_perf: bool,
    /// Lets a device fetch weights from the host when a batch is large enough to repay it.
    pub op_offload: bool,
    /// Lets layers with a window remember as much as the others, so that any part of a sequence can be removed.
    pub swa_full: bool,
    /// Lets all sequences share the `n_ctx` tokens, and a common prefix. Otherwise each has an equal part.
    pub kv_unified: bool,
    /// Chains to run inside the graph, which must outlast the context's batches.
    pub samplers: *mut llama_sampler_seq_config,
    pub n_samplers: usize,
    /// The context that a draft model's context works for. Other models ignore it.
    pub ctx_other: Handle<llama_context>,
}

/// A context of 512 tokens for one sequence, with an F16 cache.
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
        ctx_other: Handle::NULL,
    }
}

impl llama_context_params {
    fn rope(&self) -> Result<RopeRequest> {
        let usable = [self.rope_freq_base, self.rope_freq_scale].iter().all(|it| *it >= 0.0 && it.is_finite());
        ensure!(usable, "rope_freq_base and rope_freq_scale must be positive, or 0");
        let scalings = [RopeScaling::None, RopeScaling::Linear, RopeScaling::Yarn, RopeScaling::LongRope];
        let (positive, unsigned) = (|it: f32| (it > 0.0).then_some(it), |it: f32| (it >= 0.0).then_some(it));
        Ok(RopeRequest {
            scaling: scalings.get(known(self.rope_scaling_type, "rope_scaling_type")? as usize).copied(),
            freq_base: positive(self.rope_freq_base),
            freq_scale: positive(self.rope_freq_scale),
            n_ctx_orig: Some(self.yarn_orig_ctx).filter(|&it| it > 0),
            ext_factor: unsigned(self.yarn_ext_factor),
            attn_factor: unsigned(self.yarn_attn_factor),
            beta_fast: unsigned(self.yarn_beta_fast),
            beta_slow: unsigned(self.yarn_beta_slow),
        })
    }

    /// # Safety
    /// Each callback must be able to take its pointer for as long as the context lives.
    pub(super) unsafe fn convert(&self) -> Result<ContextParams> {
        let attention = known(self.attention_type, "attention_type")?;
        // SAFETY: as required above.
        let (observer, abort) = unsafe {
            (
                Callback::new(self.cb_eval, self.cb_eval_user_data),
                Callback::new(self.abort_callback, self.abort_callback_data),
            )
        };
        Ok(ContextParams {
            sizes: Sizes {
                n_ctx: self.n_ctx as usize,
                n_ctx_seq: 0,
                n_batch: self.n_batch as usize,
                n_ubatch: self.n_ubatch as usize,
                n_seq_max: self.n_seq_max as usize,
                n_outputs_max: self.n_outputs_max as usize,
                n_outputs_max_per_seq: self.n_outputs_max_per_seq as usize,
            },
            threads: [self.n_threads, self.n_threads_batch],
            rope: self.rope()?,
            pooling: Pooling::ALL.get(known(self.pooling_type, "pooling_type")? as usize).copied(),
            causal: (attention != llama_attention_type::UNSPECIFIED)
                .then_some(attention == llama_attention_type::CAUSAL),
            embeddings: self.embeddings,
            flash_attention: match known(self.flash_attn_type, "flash_attn_type")? {
                llama_flash_attn_type::AUTO => FlashAttention::Auto,
                llama_flash_attn_type::DISABLED => FlashAttention::Off,
                llama_flash_attn_type::ENABLED => FlashAttention::On,
            },
            type_k: known(self.type_k, "type_k")?,
            type_v: known(self.type_v, "type_v")?,
            offload_kqv: self.offload_kqv,
            swa_full: self.swa_full,
            kv_unified: self.kv_unified,
            moe_cache: MoeCacheParams { bytes: self.moe_cache_size, cpu_share: self.moe_cache_cpu_share },
            is_mtp: known(self.ctx_type, "ctx_type")? != llama_context_type::DEFAULT,
            n_rs_seq: self.n_rs_seq as usize,
            target: self.ctx_other.get().map(llama_context::as_target),
            timed: !self.no_perf,
            scheduler: SchedulerParams { op_offload: self.op_offload, pipelined: false, observer },
            abort,
        })
    }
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
