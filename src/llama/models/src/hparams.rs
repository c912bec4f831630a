//! The settings that nearly every architecture has. All others are read by the blocks that use them.

use anyhow::{Result, bail, ensure};

use crate::Keys;
use crate::blocks::Pooling;

pub(crate) const MAX_LAYERS: usize = 512;
const MAX_EXPERTS: usize = 1024;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum RopeScaling {
    None,
    #[default]
    Linear,
    Yarn,
    LongRope,
}

/// The lists have an entry for each block, the next-token blocks included.
#[derive(Clone, Debug, Default)]
pub struct Hparams {
    pub n_vocab: usize,
    /// The positions that the model was trained on.
    pub n_ctx_train: usize,
    /// The width of the residual stream.
    pub n_embd: usize,
    pub n_layer: usize,
    /// Blocks after the last layer, which predict further tokens.
    pub n_layer_nextn: usize,
    pub n_ff: Vec<usize>,
    pub n_head: Vec<usize>,
    pub n_head_kv: Vec<usize>,
    /// The sizes of one head.
    pub head_dim_k: usize,
    pub head_dim_v: usize,
    pub n_expert: usize,
    pub n_expert_used: Vec<usize>,
    pub causal: bool,
    pub pooling: Option<Pooling>,
    pub class_labels: Vec<String>,
    pub n_rot: usize,
    pub rope_freq_base: f32,
    /// The factor for positions: below 1 when the context is stretched.
    pub rope_freq_scale: f32,
    pub rope_scaling: RopeScaling,
    pub rope_attn_factor: f32,
    /// The context before it was stretched.
    pub n_ctx_orig: usize,
}

impl Hparams {
    pub fn read(keys: Keys<'_>, vocab: usize) -> Result<Self> {
        let (context, width, blocks) =
            (keys.get("context_length")?, keys.get::<usize>("embedding_length")?, keys.get("block_count")?);
        let next_token_layers = keys.or("nextn_predict_layers", 0)?;
        ensure!(
            (1..=MAX_LAYERS).contains(&blocks),
            "the model has {blocks} blocks, and 1 to {MAX_LAYERS} are possible"
        );
        ensure!(next_token_layers <= blocks, "the model has more next-token layers than blocks");
        ensure!(width > 0, "the embedding length is 0");

        let per_layer = |key, default| anyhow::Ok(keys.per_layer(key, blocks)?.unwrap_or(default));
        let heads = per_layer("attention.head_count", vec![0; blocks])?;
        let even_share = width.checked_div(heads[0]).unwrap_or(0);
        let key_size = keys.or("attention.key_length", even_share)?;
        let experts = keys.or("expert_count", 0)?;
        ensure!(experts <= MAX_EXPERTS, "the model has {experts} experts, and at most {MAX_EXPERTS} are possible");
        let stretch_key = match keys.optional::<f32>("rope.scaling.factor")? {
            Some(_) => "rope.scaling.factor",
            None => "rope.scale_linear",
        };

        Ok(Self {
            n_vocab: vocab,
            n_ctx_train: context,
            n_embd: width,
            n_layer: blocks - next_token_layers,
            n_layer_nextn: next_token_layers,
            n_ff: per_layer("feed_forward_length", vec![0; blocks])?,
            n_head_kv: per_layer("attention.head_count_kv", heads.clone())?,
            n_head: heads,
            head_dim_k: key_size,
            head_dim_v: keys.or("attention.value_length", even_share)?,
            n_expert: experts,
            n_expert_used: per_layer("expert_used_count", vec![0; blocks])?,
            causal: keys.or("attention.causal", true)?,
            pooling: Pooling::read(keys, "pooling_type")?,
            class_labels: keys.list("classifier.output_labels")?.unwrap_or_default(),
            n_rot: keys.or("rope.dimension_count", key_size)?,
            rope_freq_base: keys.or("rope.freq_base", 10000.0)?,
            rope_freq_scale: keys.factor(stretch_key)?.recip(),
            rope_scaling: match keys.optional::<String>("rope.scaling.type")?.as_deref() {
                Some("none") => RopeScaling::None,
                Some("linear") | None => RopeScaling::Linear,
                Some("yarn") => RopeScaling::Yarn,
                Some("longrope") => RopeScaling::LongRope,
                Some(other) => bail!("the RoPE scaling '{other}' is unknown"),
            },
            rope_attn_factor: keys.or("rope.scaling.attn_factor", 1.0)?,
            n_ctx_orig: keys.or("rope.scaling.original_context_length", context)?,
        })
    }

    pub fn n_layer_all(&self) -> usize {
        self.n_layer + self.n_layer_nextn
    }

    /// The scores that a classifier gives.
    pub fn n_cls_out(&self) -> usize {
        self.class_labels.len().max(1)
    }
}
