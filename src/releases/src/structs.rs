//! The structs that libllama passes by value, with each field that any release has had. Fields have come and gone, but
//! never changed places.

use std::ffi::CStr;

use crate::Release::{self, *};
use crate::layout::Layout;

#[derive(Clone, Copy)]
pub(crate) struct Field {
    pub name: &'static str,
    /// Its alignment too.
    pub size: usize,
    /// The bits of its default value, if all releases agree on that.
    pub default: Option<u64>,
    since: Release,
    removed_in: Option<Release>,
}

const fn field(name: &'static str, size: usize, default: u64) -> Field {
    Field { name, size, default: Some(default), since: Release::OLDEST, removed_in: None }
}

const fn flag(name: &'static str, default: bool) -> Field {
    field(name, 1, default as u64)
}

const fn int(name: &'static str, default: i32) -> Field {
    field(name, 4, default.cast_unsigned() as u64)
}

const fn float(name: &'static str, default: f32) -> Field {
    field(name, 4, default.to_bits() as u64)
}

/// A pointer, a `size_t` or a `double`, which starts as 0.
const fn word(name: &'static str) -> Field {
    field(name, 8, 0)
}

/// A field whose default differs between releases.
const fn varying(name: &'static str, size: usize) -> Field {
    Field { default: None, ..field(name, size, 0) }
}

impl Field {
    const fn since(self, release: Release) -> Self {
        Self { since: release, ..self }
    }

    const fn removed_in(self, release: Release) -> Self {
        Self { removed_in: Some(release), ..self }
    }

    fn is_in(&self, release: Release) -> bool {
        self.since <= release && self.removed_in.is_none_or(|removed| release < removed)
    }
}

const MODEL_PARAMS: &[Field] = &[
    word("devices"),
    word("tensor_buft_overrides"),
    varying("n_gpu_layers", 4),
    int("split_mode", 1),
    int("load_mode", -1).since(V0_1),
    int("lazy_mode", 1).since(V0_5),
    int("main_gpu", 0),
    word("tensor_split"),
    word("progress_callback"),
    word("progress_callback_user_data"),
    word("kv_overrides"),
    flag("vocab_only", false),
    flag("use_mmap", true).removed_in(V0_1),
    varying("use_direct_io", 1).since(B7700).removed_in(V0_1),
    flag("use_mlock", false).removed_in(V0_1),
    flag("check_tensors", false),
    flag("use_extra_bufts", true),
    flag("no_host", false).since(B7700),
    flag("no_alloc", false).since(B7700),
    flag("load_mtp", false).since(V0_1),
];

const CONTEXT_PARAMS: &[Field] = &[
    int("n_ctx", 512),
    int("n_batch", 2048),
    int("n_ubatch", 512),
    int("n_seq_max", 1),
    int("n_rs_seq", 0).since(B9222),
    int("n_outputs_max", 0).since(Python0_3_26),
    int("n_outputs_max_per_seq", 1).since(V0_1),
    int("n_threads", 4),
    int("n_threads_batch", 4),
    int("ctx_type", 0).since(B9222),
    int("rope_scaling_type", -1),
    int("pooling_type", -1),
    int("attention_type", -1),
    int("flash_attn_type", -1).since(B7700),
    float("rope_freq_base", 0.0),
    float("rope_freq_scale", 0.0),
    float("yarn_ext_factor", -1.0),
    varying("yarn_attn_factor", 4),
    varying("yarn_beta_fast", 4),
    varying("yarn_beta_slow", 4),
    int("yarn_orig_ctx", 0),
    float("defrag_thold", -1.0).removed_in(V1_0),
    word("cb_eval"),
    word("cb_eval_user_data"),
    int("type_k", 1),
    int("type_v", 1),
    word("moe_cache_size").since(V0_7),
    float("moe_cache_cpu_share", 0.0).since(V1_0),
    word("abort_callback"),
    word("abort_callback_data"),
    flag("embeddings", false),
    flag("offload_kqv", true),
    flag("flash_attn", false).removed_in(B7700),
    flag("no_perf", true),
    flag("op_offload", true),
    flag("swa_full", true),
    flag("kv_unified", false),
    word("samplers").since(B7700),
    word("n_samplers").since(B7700),
    word("ctx_other").since(Python0_3_34),
];

/// Before b8646 the four pointers lead to C++ containers, and the third is called `tensor_types`.
const QUANTIZE_PARAMS: &[Field] = &[
    int("nthread", 0),
    varying("ftype", 4),
    varying("output_tensor_type", 4),
    varying("token_embedding_type", 4),
    flag("allow_requantize", false),
    flag("quantize_output_tensor", true),
    flag("only_copy", false),
    flag("pure", false),
    flag("keep_split", false),
    flag("dry_run", false).since(B8646),
    word("imatrix"),
    word("kv_overrides"),
    word("tensor_types").removed_in(B8646),
    word("tt_overrides").since(B8646),
    word("prune_layers"),
    varying("max_buf_size", 8).since(V0_5),
];

const PERF_CONTEXT_DATA: &[Field] = &[
    word("t_start_ms"),
    word("t_load_ms"),
    word("t_p_eval_ms"),
    word("t_eval_ms"),
    int("n_p_eval", 0),
    int("n_eval", 0),
    int("n_reused", 0),
    int("n_reallocs_same", 0).since(V0_7),
    int("n_reallocs_diff", 0).since(V0_7),
];

/// The translating library's C++ has the same enumerators.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Struct {
    ModelParams,
    ContextParams,
    QuantizeParams,
    PerfContextData,
}

impl Struct {
    pub const ALL: [Self; 4] = [Self::ModelParams, Self::ContextParams, Self::QuantizeParams, Self::PerfContextData];

    pub fn c_name(self) -> &'static str {
        match self {
            Self::ModelParams => "llama_model_params",
            Self::ContextParams => "llama_context_params",
            Self::QuantizeParams => "llama_model_quantize_params",
            Self::PerfContextData => "llama_perf_context_data",
        }
    }

    /// The function that returns the struct with its default values, given no argument or NULL.
    pub fn source(self) -> &'static CStr {
        match self {
            Self::ModelParams => c"llama_model_default_params",
            Self::ContextParams => c"llama_context_default_params",
            Self::QuantizeParams => c"llama_model_quantize_default_params",
            Self::PerfContextData => c"llama_perf_context",
        }
    }

    pub fn layout(self, release: Release) -> Layout {
        let fields = match self {
            Self::ModelParams => MODEL_PARAMS,
            Self::ContextParams => CONTEXT_PARAMS,
            Self::QuantizeParams => QUANTIZE_PARAMS,
            Self::PerfContextData => PERF_CONTEXT_DATA,
        };
        Layout::new(fields.iter().filter(|field| field.is_in(release)))
    }
}
