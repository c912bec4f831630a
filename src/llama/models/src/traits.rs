//! What code outside an architecture must know of it.
//!
//! The fixed facts, [`ArchTraits`], come from its row in the registry. All else is declared while the model is
//! assembled, through the methods of [`Scope`] in this file.

use std::collections::{HashMap, HashSet};

use crate::{Compression, Draft, DraftVariant, Fold, RopeRequest, Scope, Swa, Weight};

/// What holds for every model of an architecture.
#[derive(Clone, Copy, Debug)]
pub struct ArchTraits {
    pub has_encoder: bool,
    pub has_decoder: bool,
    pub is_diffusion: bool,
    /// Attention is non-causal by default, whatever the file says.
    pub is_bidirectional: bool,
    /// Without it, V is cached transposed, as `mul_mat` wants it.
    pub supports_flash_attn: bool,
    /// One batch may hold both tokens and embeddings.
    pub supports_mixed_batch: bool,
    /// The blocks after the last layer are MTP (NextN) layers.
    pub supports_mtp: bool,
    /// A context may ask to roll the recurrent state back by a few tokens.
    pub supports_rollback: bool,
    /// Its weights may have a Hadamard transform folded in: the matrices that can are used only as a `Linear`.
    pub supports_folding: bool,
    /// Sums in `mul_mat` overflow f16, so backends must accumulate in a wider range.
    pub overflows_f16: bool,
}

impl ArchTraits {
    pub(crate) const DECODER: Self = Self {
        has_encoder: false,
        has_decoder: true,
        is_diffusion: false,
        is_bidirectional: false,
        supports_flash_attn: true,
        supports_mixed_batch: true,
        supports_mtp: false,
        supports_rollback: false,
        supports_folding: false,
        overflows_f16: false,
    };
}

impl Default for ArchTraits {
    fn default() -> Self {
        Self::DECODER
    }
}

/// What the layers together need of the KV cache and the recurrent state.
#[derive(Clone, Debug, Default)]
pub struct MemoryNeeds {
    /// There is a recurrent state and no KV cache.
    pub is_recurrent: bool,
    /// There is a KV cache, and a recurrent state or compressed KV too.
    pub is_hybrid: bool,
    /// Nothing is kept between batches, whatever the blocks ask for.
    pub(crate) is_disabled: bool,
    /// The recurrent state can be rolled back by a few tokens.
    pub supports_rollback: bool,
    pub swa: Option<Swa>,
    /// Every layer has the sliding window, and there is only one KV cache.
    pub all_layers_swa: bool,
    /// The model reads the ids of earlier tokens from the cells.
    pub reads_past_tokens: bool,
    /// No attention node may serve several sequences from one KV-cache stream.
    pub separate_seqs: bool,
    /// Attention gathers the keys in its sliding window, in the order of their positions.
    pub gathers_swa_keys: bool,
    /// Some attention uses its keys or scores outside `flash_attn_ext`, so it cannot take a list of cells.
    pub unfused_scores: bool,
    /// The kinds of compressed KV.
    pub compressions: Vec<Compression>,
}

/// The layers that see later tokens when causal attention is off. The others stay causal.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum NonCausalLayers {
    #[default]
    All,
    Swa,
    Full,
    None,
}

/// Where a query's sliding window is measured from. A block is a sequence's tokens in one ubatch.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum SwaAnchor {
    #[default]
    Query,
    /// The same, but without causal attention the whole block is seen too.
    QueryAndBlock,
    /// The block's first token.
    Block,
}

/// YaRN's magnitude is `get_mscale(factor, mscale) / get_mscale(factor, mscale_all_dim)`, as in DeepSeek V2.
#[derive(Clone, Copy, Debug)]
pub(crate) struct YarnMscale {
    pub mscale: f32,
    pub mscale_all_dim: f32,
}

#[derive(Clone, Debug, Default)]
pub struct RopeTraits {
    /// One of the `GGML_ROPE_TYPE_*` values.
    pub mode: Option<i32>,
    /// The architecture's own choices, which a context may still overrule.
    pub(crate) defaults: RopeRequest,
    pub(crate) yarn_mscale: Option<YarnMscale>,
    /// Under M-RoPE, the first and the fourth position of an embedding have changed places.
    pub(crate) zyxt_order: bool,
}

#[derive(Clone, Debug, Default)]
pub struct Traits {
    pub arch: ArchTraits,
    pub memory: MemoryNeeds,
    pub rope: RopeTraits,
    pub draft: Draft,
    /// This network is the model's MTP layers.
    pub is_mtp: bool,
    /// The decoder attends to the encoder's output.
    pub cross_attention: bool,
    pub decoder_start: Option<i32>,
    /// The sizes of the embeddings that a batch may hold in place of tokens, and of those that come out.
    pub n_embd_inp: usize,
    pub n_embd_out: usize,
    /// The first position that the model has no embedding for.
    pub position_limit: Option<usize>,
    pub token_embd: Option<Weight>,
    /// The matrix that gives logits, and its scale.
    pub output: Option<Weight>,
    pub output_scale: Option<Weight>,
    pub folds: HashMap<Weight, Fold>,
    pub(crate) non_causal_layers: NonCausalLayers,
    pub(crate) swa_anchor: SwaAnchor,
    /// With hyper-connections: the residual streams in each row between layers.
    pub(crate) n_residual_streams: Option<usize>,
    /// The matrices whose activations must not be quantized to fewer than 8 bits.
    pub(crate) needs_q8_activations: HashSet<Weight>,
}

impl Traits {
    /// The positions that each token has: four under M-RoPE.
    pub fn n_positions(&self) -> usize {
        if self.rope.mode.is_some_and(|mode| mode & ggml_abi::GGML_ROPE_TYPE_MROPE != 0) { 4 } else { 1 }
    }
}

/// The KV cache and its masks.
impl Scope<'_> {
    /// The sliding window of the SWA layers.
    pub(crate) fn set_swa(&self, swa: Option<Swa>) {
        self.traits().memory.swa = swa;
    }

    pub(crate) fn set_swa_for_all_layers(&self, swa: Option<Swa>) {
        self.set_swa(swa);
        self.traits().memory.all_layers_swa = true;
    }

    pub(crate) fn set_swa_anchor(&self, anchor: SwaAnchor) {
        self.traits().swa_anchor = anchor;
    }

    pub(crate) fn set_non_causal_layers(&self, layers: NonCausalLayers) {
        self.traits().non_causal_layers = layers;
    }

    pub(crate) fn set_compressions(&self, kinds: Vec<Compression>) {
        self.traits().memory.compressions = kinds;
    }

    /// Reads each batch afresh, with no KV cache and no recurrent state.
    pub(crate) fn disable_memory(&self) {
        self.traits().memory.is_disabled = true;
    }

    pub(crate) fn require_past_tokens(&self) {
        self.traits().memory.reads_past_tokens = true;
    }

    pub(crate) fn require_separate_seqs(&self) {
        self.traits().memory.separate_seqs = true;
    }

    pub(crate) fn require_unfused_scores(&self) {
        self.traits().memory.unfused_scores = true;
    }

    pub(crate) fn require_gathered_swa_keys(&self) {
        self.require_unfused_scores();
        self.traits().memory.gathers_swa_keys = true;
    }
}

/// RoPE.
impl Scope<'_> {
    pub(crate) fn set_rope_mode(&self, mode: i32, zyxt_order: bool) {
        let rope = &mut self.traits().rope;
        rope.mode = Some(mode);
        rope.zyxt_order = zyxt_order;
    }

    pub(crate) fn set_rope_defaults(&self, defaults: RopeRequest) {
        self.traits().rope.defaults = defaults;
    }

    pub(crate) fn set_yarn_mscale(&self, mscale: f32, mscale_all_dim: f32) {
        self.traits().rope.yarn_mscale = Some(YarnMscale { mscale, mscale_all_dim });
    }
}

/// The graph's inputs and outputs.
impl Scope<'_> {
    pub(crate) fn set_n_embd_inp(&self, n_embd_inp: usize) {
        self.traits().n_embd_inp = n_embd_inp;
    }

    pub(crate) fn set_n_embd_out(&self, n_embd_out: usize) {
        self.traits().n_embd_out = n_embd_out;
    }

    pub(crate) fn set_position_limit(&self, limit: usize) {
        self.traits().position_limit = Some(limit);
    }

    pub(crate) fn set_decoder_start(&self, token: Option<i32>) {
        self.traits().decoder_start = token;
    }

    pub(crate) fn set_n_residual_streams(&self, n_streams: usize) {
        self.traits().n_residual_streams = Some(n_streams);
    }

    pub(crate) fn set_token_embd(&self, table: Option<Weight>) {
        self.traits().token_embd = table;
    }

    pub(crate) fn set_output(&self, matrix: Weight, scale: Option<Weight>) {
        let mut traits = self.traits();
        traits.output = Some(matrix);
        traits.output_scale = scale;
    }

    pub(crate) fn require_encoder_output(&self) {
        self.traits().cross_attention = true;
    }
}

/// What a draft model needs of its target.
impl Scope<'_> {
    pub(crate) fn set_draft_variant(&self, variant: DraftVariant, selector_top_k: usize) {
        let draft = &mut self.traits().draft;
        draft.variant = Some(variant);
        draft.selector_top_k = selector_top_k;
    }

    /// The inputs of these layers of the target, which are `width` wide together.
    pub(crate) fn require_target_features(&self, layers: Vec<i32>, width: usize) {
        let draft = &mut self.traits().draft;
        draft.target_layers = layers;
        draft.feature_width = Some(width);
    }

    /// A hidden state beside each token.
    pub(crate) fn require_hidden_states(&self, width: usize) {
        self.traits().draft.state_width = Some(width);
    }

    pub(crate) fn borrow_target_weights(&self) {
        self.traits().draft.borrows_weights = true;
    }

    pub(crate) fn borrow_target_kv_cache(&self) {
        self.traits().draft.borrows_kv_cache = true;
    }
}
