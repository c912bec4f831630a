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

/// The lists have a value for each block, the MTP layers included.
#[derive(Clone, Debug, Default)]
pub struct Hparams {
    pub n_vocab: usize,
    /// The positions that the model was trained on.
    pub n_ctx_train: usize,
    /// The width of the residual stream.
    pub n_embd: usize,
    pub n_layer: usize,
    /// The MTP (NextN) layers, which follow the last layer.
    pub n_layer_nextn: usize,
    pub n_ff: Vec<usize>,
    pub n_head: Vec<usize>,
    /// Fewer than `n_head` under GQA, and 0 in the recurrent layers of most hybrid models.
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
    /// The scale of positions: below 1 when the context is extended.
    pub rope_freq_scale: f32,
    pub rope_scaling: RopeScaling,
    pub rope_attn_factor: f32,
    /// The context before it was extended.
    pub n_ctx_orig: usize,
}

impl Hparams {
    pub fn read(keys: Keys<'_>, n_vocab: usize) -> Result<Self> {
        let n_ctx_train = keys.get("context_length")?;
        let n_embd = keys.get::<usize>("embedding_length")?;
        let n_layer_all = keys.get("block_count")?;
        let n_layer_nextn = keys.or("nextn_predict_layers", 0)?;
        ensure!(
            (1..=MAX_LAYERS).contains(&n_layer_all),
            "the model has {n_layer_all} blocks, and 1 to {MAX_LAYERS} are possible"
        );
        ensure!(n_layer_nextn <= n_layer_all, "the model has more MTP layers than blocks");
        ensure!(n_embd > 0, "the embedding length is 0");

        let per_layer = |key, default| anyhow::Ok(keys.per_layer(key, n_layer_all)?.unwrap_or(default));
        let n_head = per_layer("attention.head_count", vec![0; n_layer_all])?;
        let even_share = n_embd.checked_div(n_head[0]).unwrap_or(0);
        let head_dim_k = keys.or("attention.key_length", even_share)?;
        let n_expert = keys.or("expert_count", 0)?;
        ensure!(n_expert <= MAX_EXPERTS, "the model has {n_expert} experts, and at most {MAX_EXPERTS} are possible");
        let scale_key = match keys.optional::<f32>("rope.scaling.factor")? {
            Some(_) => "rope.scaling.factor",
            None => "rope.scale_linear",
        };

        Ok(Self {
            n_vocab,
            n_ctx_train,
            n_embd,
            n_layer: n_layer_all - n_layer_nextn,
            n_layer_nextn,
            n_ff: per_layer("feed_forward_length", vec![0; n_layer_all])?,
            n_head_kv: per_layer("attention.head_count_kv", n_head.clone())?,
            n_head,
            head_dim_k,
            head_dim_v: keys.or("attention.value_length", even_share)?,
            n_expert,
            n_expert_used: per_layer("expert_used_count", vec![0; n_layer_all])?,
            causal: keys.or("attention.causal", true)?,
            pooling: Pooling::read(keys, "pooling_type")?,
            class_labels: keys.list("classifier.output_labels")?.unwrap_or_default(),
            n_rot: keys.or("rope.dimension_count", head_dim_k)?,
            rope_freq_base: keys.or("rope.freq_base", 10000.0)?,
            rope_freq_scale: keys.factor(scale_key)?.recip(),
            rope_scaling: match keys.optional::<String>("rope.scaling.type")?.as_deref() {
                Some("none") => RopeScaling::None,
                Some("linear") | None => RopeScaling::Linear,
                Some("yarn") => RopeScaling::Yarn,
                Some("longrope") => RopeScaling::LongRope,
                Some(other) => bail!("the RoPE scaling '{other}' is unknown"),
            },
            rope_attn_factor: keys.or("rope.scaling.attn_factor", 1.0)?,
            n_ctx_orig: keys.or("rope.scaling.original_context_length", n_ctx_train)?,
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
