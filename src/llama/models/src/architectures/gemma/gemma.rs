//! Google's Gemma 1.

use crate::architectures::prelude::*;

/// The 27B models, known by their number of layers, scale their scores by another size than their heads'.
pub fn score_scale(hparams: &Hparams, layers_of_27b: usize) -> Option<f32> {
    (hparams.n_layer == layers_of_27b).then(|| ((hparams.n_embd / hparams.n_head[0].max(1)) as f32).sqrt().recip())
}

pub fn embedding_scale(model: &Scope<'_>) -> f32 {
    (model.hparams.n_embd as f32).sqrt()
}

pub fn build(model: &Scope<'_>) -> Assembled {
    let norm = NormKind::rms(model)?;
    model.ignore(&["output.weight"]);
    let mut decoder = Transformer::decoder(model, norm, |layer| {
        Layer::pre_norm(layer, norm, AttentionSpec::rotary(layer, Neox)?.load(layer)?, FeedForward::geglu(layer)?)
    })?;
    decoder.embedding.scale = embedding_scale(model);
    decoder.boxed()
}
