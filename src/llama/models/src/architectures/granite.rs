//! IBM's Granite and OpenBMB's MiniCPM: Llama with a factor on the embeddings, the scores, each branch and the logits.

use super::llama::dense_or_experts;
use super::prelude::*;

pub const ALL: Family =
    &[("granite", granite), ("granitemoe", granite_experts), ("granite_swa", granite_windowed), ("minicpm", minicpm)];

#[derive(Clone, Copy)]
pub struct Factors {
    pub embedding: f32,
    pub scores: Option<f32>,
    pub branch: f32,
    /// The logits are divided by it.
    pub logits: f32,
}

impl Factors {
    pub const NONE: Self = Self { embedding: 1.0, scores: None, branch: 1.0, logits: 1.0 };

    /// MiniCPM's, which older files do not state.
    pub fn of_minicpm(dims: &Dimensions) -> Self {
        Self {
            embedding: 12.0,
            scores: None,
            branch: 1.4 / (dims.layers as f32).sqrt(),
            logits: 256.0 / dims.width as f32,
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
        (decoder.embedding.scale, decoder.logit_scale) = (self.embedding, self.logits.recip());
        decoder
    }

    pub fn attention(self, layer: &Scope<'_>) -> Result<AttentionSpec> {
        Ok(AttentionSpec { scale: self.scores, output_bias: Bias::Optional, ..AttentionSpec::rotary(layer, Adjacent)? })
    }
}

/// The vision models add more features of an image before some of the layers.
fn scaled(model: &Scope<'_>, factors: Factors, attention: impl Fn(&Scope<'_>) -> Result<AttentionSpec>) -> Assembled {
    let (norm, features) = (NormKind::rms(model)?, model.keys.list::<i32>("deepstack_mapping")?.unwrap_or_default());
    let depth = features.iter().filter(|&&index| index >= 0).collect::<std::collections::HashSet<_>>().len();
    model.declare(|traits| traits.input_width *= 1 + depth);
    let mut decoder = factors.apply(Transformer::decoder(model, norm, |layer| {
        let index =
            features.get(layer.index()).and_then(|&index| usize::try_from(index).ok()).filter(|_| layer.index() > 0);
        ensure!(index.is_none_or(|index| index <= depth), "a layer is given an image's features that there are not");
        let own = Layer::pre_norm(layer, norm, attention(layer)?.load(layer)?, dense_or_experts(layer)?)?;
        Ok((index.map(Embedding::deep_features), own.with_branch_scale(factors.branch)))
    })?);
    if depth > 0 {
        (decoder.embedding.token_scale, decoder.embedding.scale) = (factors.embedding, 1.0);
    }
    decoder.boxed()
}

fn granite(model: &Scope<'_>) -> Assembled {
    let (factors, turns) = (Factors::NONE.read(model.keys)?, model.keys.or("rope.scaling.finetuned", true)?);
    scaled(model, factors, |layer| Ok(factors.attention(layer)?.turning_if(turns)))
}

fn granite_experts(model: &Scope<'_>) -> Assembled {
    let factors = Factors::NONE.read(model.keys)?;
    scaled(model, factors, |layer| factors.attention(layer))
}

fn granite_windowed(model: &Scope<'_>) -> Assembled {
    let (factors, windows) = (Factors::NONE.read(model.keys)?, Windows::sliding(model, 2)?);
    scaled(model, factors, |layer| {
        let spec = AttentionSpec { sinks: true, ..factors.attention(layer)? }.within(
            layer,
            windows.at(layer),
            WindowRope::Same,
        )?;
        Ok(spec.turning_if(layer.setting("attention.rope_pattern")?.unwrap_or(true)))
    })
}

fn minicpm(model: &Scope<'_>) -> Assembled {
    let factors = Factors { scores: None, ..Factors::of_minicpm(model.dims).read(model.keys)? };
    scaled(model, factors, |layer| factors.attention(layer))
}
