//! The settings that a Rust program starts from. They are those of `llama_model_default_params` and
//! `llama_context_default_params`.

use ggml_abi::GGML_DEFAULT_N_THREADS;
use ggml_client::{Callback, SchedulerParams, Type};

use crate::{ContextParams, DeviceParams, FlashAttention, LoadParams, MmapMode, MoeCacheParams, Sizes, SplitMode};

impl LoadParams {
    /// By default, a table of this size is left on disk.
    pub const DEFAULT_LAZY_FROM: usize = 4usize.saturating_mul(1 << 30);
}

impl Default for LoadParams {
    fn default() -> Self {
        Self {
            devices: DeviceParams {
                devices: None,
                split_mode: SplitMode::Layers,
                tensor_split: Vec::new(),
                n_gpu_layers: usize::MAX,
                use_extra_bufts: true,
                use_pinned_memory: true,
            },
            tensor_buft_overrides: Vec::new(),
            mapping: MmapMode::Auto,
            use_mlock: false,
            lazy_from: Self::DEFAULT_LAZY_FROM,
            vocab_only: false,
            check_tensors: false,
            load_mtp: false,
            no_alloc: false,
        }
    }
}

impl Default for ContextParams {
    fn default() -> Self {
        Self {
            sizes: Sizes {
                n_ctx: 512,
                n_batch: 2048,
                n_ubatch: 512,
                n_seq_max: 1,
                n_outputs_max_per_seq: 1,
                ..Sizes::default()
            },
            n_threads: [GGML_DEFAULT_N_THREADS; 2],
            rope: Default::default(),
            pooling: None,
            causal: None,
            embeddings: false,
            flash_attention: FlashAttention::Auto,
            type_k: Type::F16,
            type_v: Type::F16,
            offload_kqv: true,
            swa_full: true,
            kv_unified: false,
            moe_cache: MoeCacheParams { bytes: 0, cpu_share: 0.0 },
            is_mtp: false,
            n_rs_seq: 0,
            target: None,
            timed: false,
            scheduler: SchedulerParams { op_offload: true, pipelined: false, eval_callback: Callback::NONE },
            abort_callback: Callback::NONE,
        }
    }
}
