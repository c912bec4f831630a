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
pub struct Dimensions {
    pub vocab: usize,
    /// The positions that the model was trained on.
    pub context: usize,
    /// The width of the residual stream.
    pub width: usize,
    pub layers: usize,
    /// Blocks after the last layer, which predict further tokens.
    pub next_token_layers: usize,
    pub hidden: Vec<usize>,
    pub heads: Vec<usize>,
    pub kv_heads: Vec<usize>,
    /// The sizes of one head.
    pub key_size: usize,
    pub value_size: usize,
    pub experts: usize,
    pub experts_used: Vec<usize>,
    pub causal: bool,
    pub pooling: Option<Pooling>,
    pub class_labels: Vec<String>,
    pub rope_dims: usize,
    pub rope_base: f32,
    /// The factor for positions: below 1 when the context is stretched.
    pub rope_scale: f32,
    pub rope_scaling: RopeScaling,
    pub rope_magnitude: f32,
    /// The context before it was stretched.
    pub rope_context: usize,
}

impl Dimensions {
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
            vocab,
            context,
            width,
            layers: blocks - next_token_layers,
            next_token_layers,
            hidden: per_layer("feed_forward_length", vec![0; blocks])?,
            kv_heads: per_layer("attention.head_count_kv", heads.clone())?,
            heads,
            key_size,
            value_size: keys.or("attention.value_length", even_share)?,
            experts,
            experts_used: per_layer("expert_used_count", vec![0; blocks])?,
            causal: keys.or("attention.causal", true)?,
            pooling: Pooling::read(keys, "pooling_type")?,
            class_labels: keys.list("classifier.output_labels")?.unwrap_or_default(),
            rope_dims: keys.or("rope.dimension_count", key_size)?,
            rope_base: keys.or("rope.freq_base", 10000.0)?,
            rope_scale: keys.factor(stretch_key)?.recip(),
            rope_scaling: match keys.optional::<String>("rope.scaling.type")?.as_deref() {
                Some("none") => RopeScaling::None,
                Some("linear") | None => RopeScaling::Linear,
                Some("yarn") => RopeScaling::Yarn,
                Some("longrope") => RopeScaling::LongRope,
                Some(other) => bail!("the RoPE scaling '{other}' is unknown"),
            },
            rope_magnitude: keys.or("rope.scaling.attn_factor", 1.0)?,
            rope_context: keys.or("rope.scaling.original_context_length", context)?,
        })
    }

    pub fn blocks(&self) -> usize {
        self.layers + self.next_token_layers
    }

    /// The scores that a classifier gives.
    pub fn classes(&self) -> usize {
        self.class_labels.len().max(1)
    }
}
