//! A context's parameters, and how their defaults follow from the model.

use std::ffi::c_void;
use std::sync::Arc;

use anyhow::{Result, ensure};
use ggml_client::{Callback, SchedulerParams, Type};
use llama_models::blocks::Pooling;
use llama_models::{MAX_SEQUENCES, RopeRequest};

use super::Target;
use crate::memory::PADDING;
use crate::{Model, MoeCacheParams};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FlashAttention {
    /// If every device that has a layer supports it.
    Auto,
    Off,
    On,
}

/// A context's limits. When they are asked for, 0 stands for the default.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Sizes {
    /// How many tokens the KV cache can hold, over all sequences and for one.
    pub n_ctx: usize,
    pub n_ctx_seq: usize,
    pub n_batch: usize,
    pub n_ubatch: usize,
    pub n_seq_max: usize,
    /// The outputs of a ubatch that memory is set aside for.
    pub n_outputs_max: usize,
    /// The outputs of one sequence that backend sampling serves.
    pub n_outputs_max_per_seq: usize,
}

/// Where there is an option, `None` leaves the choice to the model.
pub struct ContextParams {
    pub sizes: Sizes,
    /// n_threads for decode (one token), and n_threads_batch for prefill.
    pub n_threads: [i32; 2],
    pub rope: RopeRequest,
    pub pooling: Option<Pooling>,
    pub causal: Option<bool>,
    pub embeddings: bool,
    pub flash_attention: FlashAttention,
    pub type_k: Type,
    pub type_v: Type,
    pub offload_kqv: bool,
    /// Whether the KV cache of SWA layers is as large as that of the others.
    pub swa_full: bool,
    /// Whether all sequences share one KV-cache stream.
    pub kv_unified: bool,
    pub moe_cache: MoeCacheParams,
    /// Whether to run the MTP (NextN) layers.
    pub is_mtp: bool,
    /// How many tokens a recurrent state can be rolled back by, where the architecture allows it.
    pub n_rs_seq: usize,
    /// The context that a draft model reads from.
    pub target: Option<Arc<dyn Target>>,
    pub timed: bool,
    pub scheduler: SchedulerParams,
    pub abort_callback: Callback<unsafe extern "C" fn(*mut c_void) -> bool>,
}

impl Sizes {
    pub(super) fn resolve(self, n_ctx_train: usize, causal: bool, kv_unified: bool) -> Result<Self> {
        let or = |asked: usize, default: usize| if asked == 0 { default } else { asked };
        let asked = or(self.n_ctx, n_ctx_train);
        let n_seq_max = self.n_seq_max.max(1);
        ensure!(asked > 0, "n_ctx is 0, and the model does not say what it was trained on");
        ensure!(self.n_batch > 0 || self.n_ubatch > 0, "n_batch and n_ubatch are both 0");
        ensure!(n_seq_max <= MAX_SEQUENCES, "n_seq_max is {n_seq_max}, and at most {MAX_SEQUENCES} are possible");

        let n_streams = if kv_unified { 1 } else { n_seq_max };
        let n_ctx_seq = (asked.next_multiple_of(PADDING) / n_streams).next_multiple_of(PADDING);
        ensure!(
            i32::try_from(n_ctx_seq * n_streams).is_ok(),
            "n_ctx is {asked}, which is more than positions can count"
        );
        let n_batch = or(self.n_batch, self.n_ubatch).min(if causal { asked } else { usize::MAX });
        let n_ubatch = or(self.n_ubatch, n_batch).min(n_batch);
        let n_outputs_max = or(self.n_outputs_max, n_batch);
        let n_outputs_max_per_seq = or(self.n_outputs_max_per_seq, n_outputs_max).min(n_outputs_max);
        Ok(Self {
            n_ctx: n_ctx_seq * n_streams,
            n_ctx_seq,
            n_batch,
            n_ubatch,
            n_seq_max,
            n_outputs_max,
            n_outputs_max_per_seq,
        })
    }
}

impl ContextParams {
    /// A quantized V cache can be read only by flash attention, which some architectures cannot use.
    pub(super) fn flash_attention_for(&self, model: &Model) -> Result<FlashAttention> {
        if !self.type_v.is_quantized() {
            return Ok(self.flash_attention);
        }
        let possible = self.flash_attention != FlashAttention::Off && model.traits.arch.supports_flash_attn;
        ensure!(possible, "a cache of {} values needs flash attention", self.type_v);
        Ok(FlashAttention::On)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sizes_are_padded_for_each_stream_and_bound_one_another() {
        let asked = Sizes { n_ctx: 1000, n_batch: 2048, n_ubatch: 512, n_seq_max: 3, ..Sizes::default() };
        let split = asked.resolve(4096, true, false).unwrap();
        assert_eq!([split.n_ctx, split.n_ctx_seq, split.n_batch, split.n_outputs_max], [1536, 512, 1000, 1000]);
        let kv_unified = asked.resolve(4096, false, true).unwrap();
        assert_eq!([kv_unified.n_ctx, kv_unified.n_ctx_seq, kv_unified.n_batch], [1024, 1024, 2048]);
        assert_eq!(Sizes { n_ctx: 0, ..asked }.resolve(4096, true, true).unwrap().n_ctx, 4096);
        assert!(Sizes { n_ctx: u32::MAX as usize, ..asked }.resolve(4096, true, true).is_err());
    }
}
