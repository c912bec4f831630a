//! The scales of muP: on the embeddings, the attention scores, each branch and the logits.

use anyhow::{Result, ensure};

use super::{AttentionSpec, Bias, Embedding, Layer, NormKind, RopeMode, Transformer, dense_or_moe};
use crate::{Assembled, Hparams, Keys, Scope};

#[derive(Clone, Copy)]
pub struct MupScales {
    pub embedding: f32,
    pub scores: Option<f32>,
    pub branch: f32,
    /// The logits are divided by it.
    pub logits: f32,
}

impl MupScales {
    pub const NONE: Self = Self { embedding: 1.0, scores: None, branch: 1.0, logits: 1.0 };

    /// MiniCPM's, which older files do not state.
    pub fn of_minicpm(hparams: &Hparams) -> Self {
        Self {
            embedding: 12.0,
            scores: None,
            branch: 1.4 / (hparams.n_layer as f32).sqrt(),
            logits: 256.0 / hparams.n_embd as f32,
        }
    }

    /// With those that the file gives in place of these.
    pub fn read(self, keys: Keys<'_>) -> Result<Self> {
        let read = |key, default: f32| {
            keys.optional::<f32>(key).map(|it| it.map_or(default, |it| if it == 0.0 { 1.0 } else { it }))
        };
        Ok(Self {
            embedding: read("embedding_scale", self.embedding)?,
            scores: keys.optional("attention.scale")?.filter(|&scale| scale != 0.0),
            branch: read("residual_scale", self.branch)?,
            logits: read("logit_scale", self.logits)?,
        })
    }

    pub fn apply(self, mut decoder: Transformer) -> Transformer {
        decoder.embedding.scale = self.embedding;
        decoder.logit_scale = self.logits.recip();
        decoder
    }

    pub fn attention(self, layer: &Scope<'_>) -> Result<AttentionSpec> {
        Ok(AttentionSpec {
            scale: self.scores,
            output_bias: Bias::Optional,
            ..AttentionSpec::rotary(layer, RopeMode::Normal)?
        })
    }
}

/// Llama with these scales. The vision models add DeepStack features before some of the layers.
pub fn mup_decoder(
    model: &Scope<'_>,
    scales: MupScales,
    attention: impl Fn(&Scope<'_>) -> Result<AttentionSpec>,
) -> Assembled {
    let norm = NormKind::rms(model)?;
    let features = model.keys.list::<i32>("deepstack_mapping")?.unwrap_or_default();
    let depth = features.iter().filter(|&&index| index >= 0).collect::<std::collections::HashSet<_>>().len();
    model.set_n_embd_inp(model.hparams.n_embd * (1 + depth));
    let mut decoder = scales.apply(Transformer::decoder(model, norm, |layer| {
        let listed = features.get(layer.index()).and_then(|&index| usize::try_from(index).ok());
        let index = if layer.index() > 0 { listed } else { None };
        ensure!(index.is_none_or(|index| index <= depth), "a layer is given a DeepStack index that is out of range");
        let block = Layer::pre_norm(layer, norm, attention(layer)?.load(layer)?, dense_or_moe(layer)?)?;
        Ok((index.map(Embedding::deepstack), block.with_branch_scale(scales.branch)))
    })?);
    if depth > 0 {
        decoder.embedding.token_scale = scales.embedding;
        decoder.embedding.scale = 1.0;
    }
    decoder.boxed()
}
