//! Models whose layers read from several residual streams, or from the inputs of earlier layers.

use super::deepseek::yarn_multiplier;
use super::linear::{KimiGates, kimi_delta, sigmoid_gate};
use super::mamba::attends;
use super::prelude::*;
use super::sparse::select;

pub const ALL: Family = &[
    ("kimi-k3", |model| kimi(model, false)),
    ("kimi-k31", |model| kimi(model, true)),
    ("limite", limite),
    ("xing4_0", xing),
];

/// From `[width, streams, entries]` and `[streams, sums, entries]` to the weighted sums, each after the other in a row.
fn blend<'g>(streams: Tensor<'g>, weights: Tensor<'g>) -> Tensor<'g> {
    streams.transpose().cont().mul_mat(weights.contiguous()).flatten_rows()
}

fn kimi_feed_forward(layer: &Scope<'_>, norm: NormKind) -> Result<Box<dyn Block>> {
    let (keys, width) = (layer.keys, layer.hparams.n_embd);
    let activation =
        Activation::Situ { beta: keys.get("activation.situ_beta")?, limit: keys.get("activation.situ_linear_beta")? };
    if !ExpertsSpec::present(layer)? {
        return Ok(FeedForwardSpec { activation, ..FeedForwardSpec::of(layer) }.load(layer)?.boxed());
    }
    let (spec, inner) =
        (ExpertsSpec::from_file(layer, Gating::Sigmoid)?.activated(activation), keys.or("expert_latent_length", 0)?);
    if inner == 0 {
        return Ok(spec.load(layer)?.boxed());
    }
    let mut experts =
        ExpertsSpec { expert: FeedForwardSpec { width: inner, ..spec.expert }, ..spec }.load_bare(layer)?;
    experts.before.push(Linear::plain(layer, "ffn_routed_down", [width, inner])?);
    experts
        .after
        .push(layer.offers("ffn_routed_norm.weight").then(|| norm.load(layer, "ffn_routed_norm", inner)).transpose()?);
    experts.after.push(Linear::plain(layer, "ffn_routed_up", [inner, width])?);
    Ok(experts.boxed())
}

/// The stream is banked and begun anew every few layers. Each branch attends over the bank and the stream.
fn kimi(model: &Scope<'_>, indexed: bool) -> Assembled {
    let (norm, period): (_, usize) = (NormKind::rms(model)?, model.keys.get("attn_res.block_size")?);
    let reader =
        |scope: &Scope<'_>, name: &str, wanted: bool| {
            let query = (period > 0)
                .then(|| scope.weight(&format!("{name}_res_score.weight"), [model.hparams.n_embd]))
                .transpose()?;
            anyhow::Ok(query.filter(|_| wanted).map(|query| {
                step(move |pass, x| Bank::attend(Bank::with(pass, x), pass.weight(query), norm.epsilon()))
            }))
        };
    model.ignore_factors("output");
    Transformer::decoder(model, norm, |layer| {
        let index = layer.index();
        layer.ignore_factors("attn_q attn_k attn_v attn_gate attn_output ssm_beta");
        layer.ignore_factors("ffn_gate ffn_up ffn_down ffn_gate_shexp ffn_up_shexp ffn_down_shexp");
        let mixer = if attends(layer) {
            let spec = LatentSpec::of(layer, norm, None)?;
            let mut attention = spec.load(layer)?;
            if indexed {
                let epsilon = model.keys.or("attention.layer_norm_epsilon", 1e-5)?;
                let indexer =
                    IndexerSpec { query_rank: spec.query_rank, rope: None, epsilon, rotation: Rotation::Never };
                select(layer, &mut attention, || indexer.load(layer))?;
            }
            let len = attention.mixed_width();
            attention.gate = layer.offers("attn_gate.weight").then(|| sigmoid_gate(layer, len)).transpose()?;
            attention.boxed()
        } else {
            kimi_delta(layer, norm, KimiGates::LowRankDecay)?.boxed()
        };
        let mixing = (reader(layer, "attn", index > 0)?, (norm.named(layer, "attn_norm")?, mixer));
        let pointwise =
            (reader(layer, "ffn", true)?, (norm.named(layer, "ffn_norm")?, kimi_feed_forward(layer, norm)?));
        let own = step(move |pass, x| {
            let (mixed, banks) = (mixing.forward(pass, x), period > 0 && index.is_multiple_of(period));
            if banks {
                Bank::push(pass, x, index == 0);
            }
            let x = if banks { mixed } else { x + mixed };
            x + pointwise.forward(pass, x)
        });
        Ok((own, (index + 1 == model.hparams.n_layer).then(|| reader(model, "output", true)).transpose()?.flatten()))
    })?
    .boxed()
}

/// Attention that adds a learned value for each token, and takes each token's own value out of its result.
fn limite_attention(
    layer: &Scope<'_>,
    norm: NormKind,
    spec: AttentionSpec,
    table: Weight,
) -> Result<impl Block + use<>> {
    let AttentionSpec { width, heads, kv_heads, value_size: size, .. } = spec;
    let mut attention = if layer.offers("attn_gate.weight") { spec.gated(GateSpan::Head) } else { spec }.load(layer)?;
    attention.heads[..2].iter_mut().for_each(|steps| steps.prepend(norm));
    let gate = Linear::optional(layer, "attn_ve_gate", [width, kv_heads], Bias::Never)?;
    let (share, least) =
        (layer.optional("attn_xsa_alpha.weight", [heads])?, layer.keys.or("attention.xsa_epsilon", 0.0)?);
    Ok(step(move |pass, x| {
        let (projected, n) = (attention.projections.apply(pass, x), x.dim(1));
        let [q, k, mut v] = [0, 1, 2].map(|part| attention.prepare(pass, part, projected[part]));
        if let Some(gate) = gate {
            let learned = pass.weight(table).get_rows(Embedding::ids(pass)).unflatten(0, size);
            v = v + learned * gate.forward(pass, x).unary(Unary::SIGMOID).unflatten(0, 1);
        }
        let mut mixed = attention.scores.attend(pass, [q, k, v]);
        if let Some(share) = share {
            let y = mixed.reshape([size, heads / kv_heads, kv_heads, n]);
            let own = v.l2_norm(least).unflatten(1, 1).repeat(y.shape());
            let along = (y * own).sum_rows() * pass.weight(share).reshape([1, heads / kv_heads, kv_heads]);
            mixed = (y - own * along).reshape(mixed.shape());
        }
        attention.finish(pass, x, mixed)
    }))
}

/// Some layers start from blends of the inputs of earlier ones: one for attention, and one for the stream.
fn limite(model: &Scope<'_>) -> Assembled {
    let (keys, dims, norm, windows) = (model.keys, model.hparams, NormKind::rms(model)?, Windows::sliding(model, 4)?);
    let (n_taps, all_taps) =
        (keys.or::<usize>("mudd.tap_count", 0)?, keys.list::<i32>("mudd.tap_indices")?.unwrap_or_default());
    let table =
        model.at(Site::Input).weight("value_embd.weight", [dims.n_head_kv[0] * dims.head_dim_v, dims.n_vocab])?;
    let mut decoder = Transformer::bare(model, |layer| {
        let spec = AttentionSpec { scale: Some(keys.get("attention.scale")?), ..AttentionSpec::rotary(layer, Normal)? };
        let spec = AttentionSpec { window: windows.at(layer), ..spec }.turning_in_windows();
        let (attention, feed_forward) = (limite_attention(layer, norm, spec, table)?, FeedForward::swiglu(layer)?);
        let kept = [layer.weight("attn_resid_scale.weight", [1])?, layer.weight("ffn_resid_scale.weight", [1])?];
        let index = layer.index();
        let taps: Vec<i32> = all_taps.iter().copied().skip(index.saturating_mul(n_taps)).take(n_taps).collect();
        let load_shares = || {
            let hidden = keys.get("mudd.feed_forward_length")?;
            let down =
                (Linear::plain(layer, "mudd_down", [dims.n_embd, hidden])?, step(|_, x| x.unary(Unary::GELU_ERF)));
            anyhow::Ok(((norm, down), Linear::load(layer, "mudd_up", [hidden, 2 * n_taps], Bias::Required)?))
        };
        let shares = taps.first().is_some_and(|&tap| tap >= 0).then(load_shares).transpose()?;
        Ok(step(move |pass, x| {
            pass.remember(format_args!("input {index}"), x.unflatten(1, 1));
            let [input, stream] = shares.as_ref().map_or([x; 2], |shares| {
                let earlier = taps.iter().map(|tap| pass.recall(format_args!("input {tap}")));
                let all = earlier.reduce(|all, next| all.concat(next, 1)).expect("there is a first");
                blend(all, shares.forward(pass, x).unflatten(0, n_taps)).split([x.dim(0); 2])
            });
            let [x] = pass.crop([stream * pass.weight(kept[0]) + attention.forward(pass, norm.forward(pass, input))]);
            x * pass.weight(kept[1]) + feed_forward.forward(pass, norm.forward(pass, x))
        }))
    })?;
    let cap = keys.list::<f32>("final_logit_sigmoid_capping")?.and_then(|it| <[f32; 3]>::try_from(it).ok());
    let cap = cap.filter(|it| it[0] != 0.0 && it[2] != 0.0).map(|[height, shift, spread]| {
        step(move |_, x| x.scale_bias(spread.recip(), shift / spread).unary(Unary::SIGMOID) * height)
    });
    (decoder.embedding.norm, decoder.norm) = (Some(norm.bare()), Some(norm.bare()));
    Transformer { head: Some((Linear::head(model)?, cap).boxed()), ..decoder }.boxed()
}

/// A block that predicts further tokens has one stream.
pub fn connected_layer(
    layer: &Scope<'_>,
    norm: NormKind,
    mixing: Mixing,
    mixer: impl Block + 'static,
    feed_forward: impl Block + 'static,
) -> Result<Box<dyn Block>> {
    Ok(match layer.predicts() {
        true => Layer::pre_norm(layer, norm, mixer, feed_forward)?.boxed(),
        false => Connection::layer(layer, norm, mixing, mixer, feed_forward)?.boxed(),
    })
}

/// With streams that start alike, and end in their mean.
pub fn averaged(model: &Scope<'_>, decoder: Transformer) -> Assembled {
    if model.predicts() {
        return decoder.boxed();
    }
    let (streams, spread) = spread_streams(model)?;
    Transformer { open: Steps::of(spread), close: Steps::of(step(move |_, x| stream_mean(x, streams))), ..decoder }
        .boxed()
}

fn xing(model: &Scope<'_>) -> Assembled {
    let (norm, yarn_multiplier) = (NormKind::rms(model)?, Some(yarn_multiplier(model, false)?));
    model.ignore_factors("output");
    let decoder = Transformer::decoder(model, norm, |layer| {
        let spec = LatentSpec { yarn_multiplier, ..LatentSpec::of(layer, norm, Some(Rope::load(layer, Normal)?))? };
        let experts = ExpertsSpec::from_file(layer, Gating::Softmax)?.load_or_dense(layer)?;
        connected_layer(layer, norm, Mixing::Transposed, spec.load(layer)?, experts)
    })?;
    averaged(model, decoder)
}
