//! A context's parameters and timings.

use std::ffi::c_void;

use ggml_abi::{CEnum, enumeration, ggml_abort_callback, ggml_backend_sched_eval_callback, ggml_type};

use crate::{llama_context, llama_sampler_seq_config};

/// How RoPE is scaled beyond the context size that a model was trained with.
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

/// How the embeddings of a sequence's tokens are pooled into one.
/// cbindgen:prefix-with-name
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum llama_pooling_type {
    /// As the model says.
    UNSPECIFIED = -1,
    /// They are not: each token keeps its own.
    NONE = 0,
    MEAN = 1,
    /// The first token's.
    CLS = 2,
    LAST = 3,
    /// The scores of the model's classifier.
    RANK = 4,
}

enumeration!(llama_pooling_type: UNSPECIFIED NONE MEAN CLS LAST RANK);

/// Whether attention is causal: whether a token sees only those before it.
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

/// Whether to use flash attention. Only then are logits the same whatever the batch.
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
    /// The MTP (NextN) layers, which predict further tokens.
    MTP = 1,
}

enumeration!(llama_context_type: DEFAULT MTP);

/// Start from `llama_context_default_params`.
#[repr(C)]
pub struct llama_context_params {
    /// The context size: how many tokens the KV cache can hold, over all sequences. 0 stands for the model's.
    pub n_ctx: u32,
    /// The logical batch size: the most tokens that one call can decode.
    pub n_batch: u32,
    /// The physical batch size: the most tokens in one ubatch, which is computed as one graph.
    pub n_ubatch: u32,
    /// The number of sequences. Every `seq_id` is below it.
    pub n_seq_max: u32,
    /// How many tokens a recurrent state should be able to roll back by.
    pub n_rs_seq: u32,
    /// The outputs of a ubatch to set memory aside for. 0 stands for `n_batch`.
    pub n_outputs_max: u32,
    /// The most outputs that a sequence with a backend sampler may have in a batch. 0 stands for `n_outputs_max`.
    pub n_outputs_max_per_seq: u32,
    /// The CPU's threads for generation: a batch of one token.
    pub n_threads: i32,
    /// The CPU's threads for prefill: any larger batch.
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
    /// The context size before YaRN scaled it. 0 stands for the model's.
    pub yarn_orig_ctx: u32,
    /// The eval callback, which is shown each node of each graph.
    pub cb_eval: ggml_backend_sched_eval_callback,
    pub cb_eval_user_data: *mut c_void,
    /// The types of the KV cache's keys and values. Quantized values need flash attention.
    pub type_k: CEnum<ggml_type>,
    pub type_v: CEnum<ggml_type>,
    /// The size of the MoE cache: bytes, on all devices together, for the most used of the experts in host memory. 0 for none.
    pub moe_cache_size: usize,
    /// The share of that cache's misses that the CPU computes once it is full, from 0 to 1. The rest are uploaded.
    pub moe_cache_cpu_share: f32,
    /// As for `llama_set_abort_callback`.
    pub abort_callback: ggml_abort_callback,
    pub abort_callback_data: *mut c_void,
    /// Gives embeddings. Without pooling there are logits too.
    pub embeddings: bool,
    /// Keeps each layer's KV cache on that layer's device.
    pub offload_kqv: bool,
    /// Counts tokens, but takes no times.
    pub no_perf: bool,
    /// Lets a device fetch weights from the host when a batch is large enough to repay it.
    pub op_offload: bool,
    /// Gives SWA layers a full-size KV cache, so that any part of a sequence can be removed.
    pub swa_full: bool,
    /// Lets all sequences share the `n_ctx` cells of the KV cache, and a common prefix. Otherwise each has an equal part.
    pub kv_unified: bool,
    /// Backend samplers: chains to run inside the graph, which must outlast the context's batches.
    pub samplers: *mut llama_sampler_seq_config,
    pub n_samplers: usize,
    /// For a draft model: its target's context. Other models ignore it.
    pub ctx_other: *mut llama_context,
}

/// Times are in milliseconds. Those of batches are 0 if the context has `no_perf`.
#[repr(C)]
#[derive(Clone, Copy, Default)]
pub struct llama_perf_context_data {
    /// When counting began, on the clock of `llama_time_us`.
    pub t_start_ms: f64,
    /// From the start of the model's load to the first results.
    pub t_load_ms: f64,
    /// In prefill: batches of several tokens.
    pub t_p_eval_ms: f64,
    /// In generation: batches of one token.
    pub t_eval_ms: f64,
    /// The tokens in those two kinds of batch. Each is at least 1, so that it can be divided by.
    pub n_p_eval: i32,
    pub n_eval: i32,
    /// The ubatches that reused a graph.
    pub n_reused: i32,
    /// Graphs whose memory had to be planned anew: of the size of the one before, and of another.
    pub n_reallocs_same: i32,
    pub n_reallocs_diff: i32,
}
