//! DeepSeek 1 to 3, and other models with its latent attention. Kimi K2 and GLM 4.7 Flash are `deepseek2` too.

use super::granite::Factors;
use super::prelude::*;

pub const ALL: Family = &[
    ("deepseek", deepseek),
    ("deepseek2", |model| deepseek2(model, true)),
    ("deepseek2-ocr", deepseek_ocr),
    ("deepseek32", |model| sparse(model, Neox, yarn_multiplier(model, false)?, |_| Ok(true))),
    ("glm-dsa", |model| sparse(model, Normal, 0.0, has_glm_indexer)),
    ("dots3note", dots),
    ("mistral4", |model| deepseek2(model, false)),
    ("minicpm3", minicpm3),
    ("plm", plm),
];

fn deepseek(model: &Scope<'_>) -> Assembled {
    let (norm, scale) = (NormKind::rms(model)?, model.keys.factor("expert_weights_scale")?);
    Transformer::decoder(model, norm, |layer| {
        let router = RouterSpec { normalize: false, scale, ..RouterSpec::of(layer) };
        let experts = ExpertsSpec { router, ..ExpertsSpec::from_file(layer, Gating::Softmax)? };
        Layer::pre_norm(layer, norm, AttentionSpec::rotary(layer, Normal)?.load(layer)?, experts.load_or_dense(layer)?)
    })?
    .boxed()
}

/// Declares how YaRN's magnitude grows, and returns the multiplier for the scores. Files hold a tenth of it.
/// In DeepSeek's own models, all of the growth is in the scores.
pub fn yarn_multiplier(model: &Scope<'_>, all_in_scores: bool) -> Result<f32> {
    let multiplier = model.keys.or("rope.scaling.yarn_log_multiplier", 0.0)? / 0.1;
    let above = if all_in_scores && multiplier != 0.0 { multiplier } else { 1.0 };
    model.set_yarn_mscale(above, multiplier);
    Ok(multiplier)
}

fn deepseek2(model: &Scope<'_>, own: bool) -> Assembled {
    let (dims, norm, temperature) = (model.hparams, NormKind::rms(model)?, Temperature::load(model)?);
    let yarn_multiplier = Some(yarn_multiplier(model, own)?);

    // The first files of GLM 4.7 Flash name no gating.
    let gating =
        if matches!(dims.n_layer, 47 | 48) && dims.n_vocab == 154880 { Gating::Sigmoid } else { Gating::Softmax };
    Transformer::decoder(model, norm, |layer| {
        let spec = LatentSpec { yarn_multiplier, ..LatentSpec::of(layer, norm, Some(Rope::load(layer, Normal)?))? };
        let mut attention = spec.load(layer)?;
        attention.query_steps.push(temperature);
        Layer::pre_norm(layer, norm, attention, ExpertsSpec::from_file(layer, gating)?.load_or_dense(layer)?)
    })?
    .boxed()
}

/// From GLM 5.2 on, three of four layers use the picks of the one before.
fn has_glm_indexer(layer: &Scope<'_>) -> Result<bool> {
    let usual = layer.hparams.n_ctx_train < 1 << 20 || layer.index() < 2 || layer.index() % 4 == 2;
    Ok(layer.setting("attention.indexer.types")?.unwrap_or(usual))
}

fn indexer(layer: &Scope<'_>, LatentSpec { query_rank, .. }: LatentSpec, rope: Rope) -> Result<Box<dyn Selector>> {
    let rope = Some(Rope { factors: [None; 2], ..rope });
    Ok(Box::new(IndexerSpec { query_rank, rope, epsilon: 1e-6, rotation: Rotation::Always }.load(layer)?))
}

/// Attention sees only the keys that an indexer picks. Its heads turn in the given mode.
fn sparse(
    model: &Scope<'_>,
    mode: RopeMode,
    multiplier: f32,
    has_indexer: fn(&Scope<'_>) -> Result<bool>,
) -> Assembled {
    let (norm, yarn_multiplier) = (NormKind::rms(model)?, Some(multiplier));
    model.ignore_factors("output");
    Transformer::decoder(model, norm, |layer| {
        let rope = Rope::load(layer, Normal)?;
        let spec = LatentSpec { yarn_multiplier, ..LatentSpec::of(layer, norm, Some(rope))? };
        let mut attention = spec.load(layer)?;
        attention.indexer = (!model.predicts() && has_indexer(layer)?)
            .then(|| indexer(layer, spec, Rope { mode, ..rope }))
            .transpose()?;
        attention.scores.selective = !model.predicts();
        layer.ignore(&["indexer."]);
        Layer::pre_norm(layer, norm, attention, ExpertsSpec::from_file(layer, Gating::Sigmoid)?.load_or_dense(layer)?)
    })?
    .boxed()
}

/// Layers have a window, and sizes of their own, or an indexer.
fn dots(model: &Scope<'_>) -> Assembled {
    let (keys, norm, windows) = (model.keys, NormKind::rms(model)?, Windows::sliding(model, 0)?);
    model.ignore_factors("output");
    Transformer::decoder(model, norm, |layer| {
        let (rope, window) = (Rope::load(layer, Normal)?, windows.at(layer));
        let mut spec = LatentSpec { window, ..LatentSpec::of(layer, norm, Some(rope))? };
        if window.is_some() {
            spec.rope = Some(Rope { base: Some(keys.get("rope.freq_base_swa")?), ..rope });
            spec.rank = keys.get("attention.kv_lora_rank_swa")?;
            spec.key_size = keys.get("attention.key_length_mla_swa")?;
            spec.value_size = keys.get("attention.value_length_mla_swa")?;
        }
        let mut attention = spec.load(layer)?;
        attention.shared_norm = Some(norm.load(layer, "attn_k_norm", spec.shared_size)?);
        attention.gate = Some(super::linear::sigmoid_gate(layer, spec.heads)?);
        attention.indexer = window.is_none().then(|| indexer(layer, spec, Rope { mode: Neox, ..rope })).transpose()?;
        attention.scores.selective = window.is_none();
        layer.ignore(&["indexer."]);
        Layer::pre_norm(layer, norm, attention, ExpertsSpec::from_file(layer, Gating::Sigmoid)?.load_or_dense(layer)?)
    })?
    .boxed()
}

fn deepseek_ocr(model: &Scope<'_>) -> Assembled {
    let norm = NormKind::rms(model)?;
    Transformer::decoder(model, norm, |layer| {
        let rope = Rope { mode: Neox, dims: model.hparams.head_dim_k, ..Rope::load(layer, Normal)?.plain() };
        let attention = AttentionSpec { rope: Some(rope), ..AttentionSpec::of(layer) }.load(layer)?;
        Layer::pre_norm(layer, norm, attention, ExpertsSpec::from_file(layer, Gating::Softmax)?.load_or_dense(layer)?)
    })?
    .boxed()
}

fn minicpm3(model: &Scope<'_>) -> Assembled {
    let (norm, usual) = (NormKind::rms(model)?, Factors::of_minicpm(model.hparams));
    let factors = Factors { logits: usual.logits.recip(), ..usual };
    let decoder = Transformer::decoder(model, norm, |layer| {
        let attention = LatentSpec::of(layer, norm, Some(Rope::load(layer, Neox)?))?.load(layer)?;
        Ok(Layer::pre_norm(layer, norm, attention, FeedForward::swiglu(layer)?)?.with_branch_scale(factors.branch))
    })?;
    factors.apply(decoder).boxed()
}

fn plm(model: &Scope<'_>) -> Assembled {
    let norm = NormKind::rms(model)?;
    Transformer::decoder(model, norm, |layer| {
        let attention = LatentSpec { query_rank: 0, ..LatentSpec::of(layer, norm, Some(Rope::load(layer, Normal)?))? };
        let feed_forward =
            FeedForwardSpec { bias: Bias::Unusual, ..FeedForwardSpec::ungated(layer, Activation::ReluSquared) };
        Layer::pre_norm(layer, norm, attention.load(layer)?, feed_forward.load(layer)?)
    })?
    .boxed()
}
