//! Newer models whose attention sees only the keys that an indexer picks. DeepSeek's own are in their files.

use anyhow::Context;

use super::compressed::shared_limit_key;
use super::linear::{KimiGates, clamped_feed_forward, kimi_delta, sigmoid_gate};
use super::mamba::attends;
use super::prelude::*;
use super::streams::{averaged, connected_layer};

pub const ALL: Family = &[("glm5-next", glm), ("hy_v4", hunyuan), ("minimax-m3", minimax), ("mistral-large4", mistral)];

/// Makes attention sparse. A layer that the file gives no indexer uses the picks of the last that has one.
pub fn select<S: Selector + 'static>(
    layer: &Scope<'_>,
    attention: &mut LatentAttention,
    load: impl FnOnce() -> Result<S>,
) -> Result<()> {
    attention.scores.selective = true;
    if layer.predicts() || layer.setting("attention.indexer.types")?.unwrap_or(true) {
        attention.indexer = Some(Box::new(load()?));
    }
    layer.ignore(&["indexer.", "indexer_"]);
    Ok(())
}

fn glm(model: &Scope<'_>) -> Assembled {
    let norm = NormKind::rms(model)?;
    model.ignore_factors("output");
    let decoder = Transformer::decoder(model, norm, |layer| {
        layer.ignore_factors("attn_output");
        let mixer = if attends(layer) {
            let spec = LatentSpec::of(layer, norm, None)?;
            let mut attention = spec.load(layer)?;
            select(layer, &mut attention, || PooledIndexer::gated(layer, spec.query_rank))?;
            attention.boxed()
        } else {
            kimi_delta(layer, norm, KimiGates::BoundedLowRank)?.boxed()
        };
        let feed_forward = clamped_feed_forward(layer, Activation::ClampedSilu, shared_limit_key(layer)?)?;
        connected_layer(layer, norm, Mixing::Stochastic, mixer, feed_forward)
    })?;
    averaged(model, decoder)
}

fn hunyuan(model: &Scope<'_>) -> Assembled {
    let (keys, norm, (_, spread)) = (model.keys, NormKind::rms(model)?, spread_streams(model)?);
    let mixing = Mixing::Apart(keys.get("hyper_connection.magnitude")?);
    model.ignore_factors("output");
    let decoder = Transformer::decoder(model, norm, |layer| {
        layer.ignore_factors("attn_gate");
        let rope = Rope::load(layer, Normal)?;
        let spec = LatentSpec { sinks: true, ..LatentSpec::of(layer, norm, Some(rope))? };
        let mut attention = spec.load(layer)?;
        attention.gate = Some(sigmoid_gate(layer, attention.mixed_width())?);
        if keys.or::<usize>("attention.indexer.top_k", 0)? > 0 {
            let rope =
                Some(Rope { offset: layer.size("attention.indexer.key_length")?.saturating_sub(rope.dims), ..rope });
            let indexer =
                IndexerSpec { query_rank: spec.query_rank, rope, epsilon: norm.epsilon(), rotation: Rotation::Never };
            select(layer, &mut attention, || indexer.load(layer))?;
        }
        let mut experts = ExpertsSpec::from_file(layer, Gating::Sigmoid)?;
        experts.expert.activation = Activation::silu_within(layer, "swiglu_clamp_exp", Activation::ClampedSilu)?;
        Connection::layer(layer, norm, mixing, attention, experts.load_or_dense(layer)?)
    })?;
    Transformer { open: Steps::of(spread), close: Steps::of(Connection::closing(model, norm)?), ..decoder }.boxed()
}

fn minimax(model: &Scope<'_>) -> Assembled {
    let (norm, n_dense) = (NormKind::rms(model)?, model.keys.or("leading_dense_block_count", 0)?);
    Transformer::decoder(model, norm, |layer| {
        let (rope, activation) = (Rope::load(layer, Neox)?, Activation::SteepSilu);
        let mut attention = AttentionSpec::rotary(layer, Neox)?.normed(norm).load(layer)?;
        attention.scores.selective = layer.setting("attention.indexer.types")?.unwrap_or(layer.index() >= n_dense);
        let indexer = attention.scores.selective.then(|| BlockIndexer::load(layer, norm, rope)).transpose()?;
        let mixer = step(move |pass, x| {
            indexer.iter().for_each(|indexer| indexer.select(pass, x, x));
            attention.forward(pass, x)
        });
        let feed_forward = match ExpertsSpec::present(layer)? {
            true => ExpertsSpec::from_file(layer, Gating::Sigmoid)?.activated(activation).load(layer)?.boxed(),
            false => FeedForwardSpec { activation, ..FeedForwardSpec::of(layer) }.load(layer)?.boxed(),
        };
        Layer::pre_norm(layer, norm, mixer, feed_forward)
    })?
    .boxed()
}

/// Multiplies each head of the queries by its own linear function of the position's logarithm.
fn sharpening(scope: &Scope<'_>, name: &str, heads: usize) -> Result<impl Block + use<>> {
    let (slope, offset) =
        (scope.weight(&format!("{name}.weight"), [heads])?, scope.weight(&format!("{name}.bias"), [heads])?);
    Ok(step(move |pass, q| {
        let logarithms = pass.per_token("inp_log_position", |entry| (entry.positions[0] as f32).ln_1p());
        let factors = logarithms.unflatten(0, 1).repeat([heads, q.dim(2)]) * pass.weight(slope) + pass.weight(offset);
        q * factors.unflatten(0, 1)
    }))
}

/// Some layers have no positions, and some read the cache of an earlier one.
fn mistral(model: &Scope<'_>) -> Assembled {
    let (dims, norm, layer_norm) = (model.hparams, NormKind::rms(model)?, NormKind::layer(model)?);
    let multiplier = model.keys.or("rope.scaling.yarn_log_multiplier", 0.0)?;
    model.set_yarn_mscale(1.0, multiplier);
    model.ignore_factors("output");
    let mut earlier: Vec<Scores> = Vec::new();
    let decoder = Transformer::decoder(model, norm, |layer| {
        layer.ignore_factors("attn_q");
        let turns = layer.setting("attention.rope_pattern")?.unwrap_or(true);
        let rope = Some(Rope::load(layer, Normal)?).filter(|_| turns);
        let source = layer.setting::<usize>("attention.kv_source_map")?.filter(|&source| source != layer.index());
        let source =
            source.map(|it| earlier.get(it).copied().context("a layer reads the cache of a later one")).transpose()?;
        let [shared_size, padding] = if turns { [dims.n_rot, 0] } else { [0, dims.n_rot] };
        let spec = LatentSpec { query_rank: 0, shared_size, padding, source, ..LatentSpec::of(layer, norm, rope)? };
        let mut attention = spec.load(layer)?;
        attention.query_steps.push(sharpening(layer, "attn_ssmax", spec.heads)?);
        select(layer, &mut attention, || {
            let (own, epsilon) = (layer.within("indexer."), layer_norm.epsilon());
            let mut indexer =
                IndexerSpec { query_rank: dims.n_embd, rope, epsilon, rotation: Rotation::Always }.load(layer)?;
            indexer.queries.prepend(layer_norm.named(&own, "q_norm")?);
            indexer.queries.push(sharpening(&own, "ssmax", layer.size("attention.indexer.head_count")?)?);
            Ok(indexer)
        })?;
        earlier.push(attention.scores);
        let mut experts = ExpertsSpec::from_file(layer, Gating::Softmax)?;
        experts.router.preference = Bias::Unusual;
        Layer::pre_norm(layer, norm, attention, experts.load_or_dense(layer)?)
    })?;
    decoder.capped(model, 0.0)?.boxed()
}
