//! Google's Gemma 1 to 3. From 2 on, most layers have a window, and there are norms on both sides of every branch.

use super::prelude::*;

pub const ALL: Family =
    &[("gemma", gemma), ("gemma2", gemma2), ("gemma3", gemma3), ("gemma-embedding", gemma_embedding)];

/// The 27B models, known by their number of layers, scale their scores by another size than their heads'.
fn score_scale(dims: &Hparams, layers_of_27b: usize) -> Option<f32> {
    (dims.n_layer == layers_of_27b).then(|| ((dims.n_embd / dims.n_head[0].max(1)) as f32).sqrt().recip())
}

pub fn embedding_scale(model: &Scope<'_>) -> f32 {
    (model.hparams.n_embd as f32).sqrt()
}

fn gemma(model: &Scope<'_>) -> Assembled {
    let norm = NormKind::rms(model)?;
    model.ignore(&["output.weight"]);
    let mut decoder = Transformer::decoder(model, norm, |layer| {
        Layer::pre_norm(layer, norm, AttentionSpec::rotary(layer, Neox)?.load(layer)?, FeedForward::geglu(layer)?)
    })?;
    decoder.embedding.scale = embedding_scale(model);
    decoder.boxed()
}

fn gemma2(model: &Scope<'_>) -> Assembled {
    let (norm, scale) = (NormKind::rms(model)?, score_scale(model.hparams, 46));
    let windows = Windows::new(model, Windows::size(model, 4096)?.map(Swa::Sliding), 2, false)?;
    let soft_cap = model.keys.or("attn_logit_softcapping", 50.0)?;
    model.ignore(&["output.weight"]);
    let mut decoder = Transformer::decoder(model, norm, |layer| {
        let attention = AttentionSpec { scale, soft_cap, ..AttentionSpec::rotary(layer, Neox)? };
        let attention = attention.within(layer, windows.at(layer), WindowRope::Trained)?;
        Layer::sandwich(layer, norm, attention.load(layer)?, FeedForward::geglu(layer)?)
    })?;
    decoder.embedding.scale = embedding_scale(model);
    decoder.capped(model, 30.0)?.boxed()
}

fn gemma3_body(model: &Scope<'_>, windows: &Windows, cached: bool) -> Result<Transformer> {
    let (norm, scale) = (NormKind::rms(model)?, score_scale(model.hparams, 62));
    let mut body = Transformer::encoder(model, norm, |layer| {
        let attention = AttentionSpec { scale, cached, ..AttentionSpec::rotary(layer, Neox)?.normed(norm) };
        let attention = attention.within(layer, windows.at(layer), WindowRope::Local)?;
        Layer::sandwich(layer, norm, attention.load(layer)?, FeedForward::geglu(layer)?)
    })?;
    (body.embedding.token_scale, body.pooler) = (embedding_scale(model), Pooler::load(model, None)?);
    Ok(body)
}

fn gemma3(model: &Scope<'_>) -> Assembled {
    gemma3_body(model, &Windows::sliding(model, 6)?, true)?.with_head(model)?.capped(model, 0.0)?.boxed()
}

fn gemma_embedding(model: &Scope<'_>) -> Assembled {
    model.ignore(&["output."]);
    let windows = Windows::new(model, Windows::size(model, 0)?.map(Swa::Symmetric), 6, false)?;
    gemma3_body(model, &windows, false)?.boxed()
}
