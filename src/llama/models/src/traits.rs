//! What sets an architecture apart, as far as code outside it must know.

use std::collections::{HashMap, HashSet};

use crate::{Compression, Draft, Fold, RopeRequest, Swa, Weight};

/// The layers that see later entries when causal attention is off.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Lookahead {
    #[default]
    All,
    WithWindows,
    WithoutWindows,
    None,
}

/// Where a query's window is measured from. A block is a sequence's entries in one micro-batch.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum WindowAnchor {
    #[default]
    Query,
    /// The same, but without causal attention the whole block is seen too.
    QueryAndBlock,
    /// The block's first entry.
    Block,
}

/// What the runtime and its callers must know of an architecture. Blocks fill in most of it.
#[derive(Clone, Debug, Default)]
pub struct Traits {
    pub has_encoder: bool,
    pub lacks_decoder: bool,
    /// The model keeps states and no keys.
    pub recurrent: bool,
    /// It keeps both.
    pub hybrid: bool,
    pub diffusion: bool,
    pub decoder_start: Option<i32>,
    /// The widths of the vectors that a batch may hold in place of tokens, and of the embeddings that come out.
    pub n_embd_inp: usize,
    pub n_embd_out: usize,
    /// The first position that the model has no embedding for.
    pub position_limit: Option<usize>,
    /// One of the `GGML_ROPE_TYPE_*` values.
    pub rope_mode: Option<i32>,
    /// The architecture's own choices for RoPE, which a context may still overrule.
    pub rope: RopeRequest,
    /// How fast the magnitude of YaRN grows with the stretch, and the part of that which is divided out again.
    pub yarn_multipliers: Option<[f32; 2]>,
    /// In the positions of a vector, time and the fourth have changed places.
    pub swapped_sections: bool,
    pub swa: Option<Swa>,
    /// Every layer has the window, and there is only one cache.
    pub single_cache: bool,
    /// Attention is never causal, whatever the file says.
    pub bidirectional: bool,
    pub lookahead: Lookahead,
    pub window_anchor: WindowAnchor,
    /// Nothing is kept between batches, whatever the blocks ask for.
    pub forgetful: bool,
    /// Recurrent states can be taken back by a few tokens.
    pub supports_rollback: bool,
    /// The model reads earlier tokens from the cache.
    pub recalls_tokens: bool,
    /// No attention node may serve several sequences from one stream of cells.
    pub sequences_apart: bool,
    /// Attention copies the keys in its window together, in the order of their positions.
    pub gathers_window: bool,
    pub compressions: Vec<Compression>,
    /// The residual streams that each row of the layers holds, if there are several.
    pub streams: Option<usize>,
    /// The network is the blocks that predict further tokens.
    pub is_mtp: bool,
    pub draft: Draft,
    /// Products must be summed in more range than F16 has.
    pub wide_sums: bool,
    /// Some attention computes with its keys or scores outside a fused node, so it cannot take a list of cells.
    pub explicit_scores: bool,
    /// No attention may be one fused node, so values are cached as separate products want them.
    pub lacks_flash_attention: bool,
    /// The decoder attends to what the encoder gave.
    pub cross_attention: bool,
    pub token_embd: Option<Weight>,
    /// The matrix that gives logits, and its factor.
    pub head: [Option<Weight>; 2],
    pub folds: HashMap<Weight, Fold>,
    /// The matrices whose inputs must not be rounded to fewer than 8 bits.
    pub wide_inputs: HashSet<Weight>,
}

impl Traits {
    /// The positions that each token has: four under M-RoPE.
    pub fn n_positions(&self) -> usize {
        if self.rope_mode.is_some_and(|mode| mode & ggml_abi::GGML_ROPE_TYPE_MROPE != 0) { 4 } else { 1 }
    }
}
