//! Qwen 4's preview: Qwen 3.5's mixers, with several streams, sparse attention, and embeddings of token runs.

use super::linear::{gated_attention, is_linear, qwen_delta, qwen_feed_forward};
use super::prelude::*;

pub const ALL: Family = &[("qwen4exp", qwen4)];

/// A norm of each stream, with weights of its own. The result is `[width, streams, entries]`.
fn stream_norm(scope: &Scope<'_>, name: &str, norm: NormKind, streams: usize) -> Result<impl Block + use<>> {
    let shape = [scope.hparams.n_embd, streams];
    let gain = scope.reshaped(&format!("{name}.weight"), shape)?;
    Ok(step(move |pass, x| norm.forward(pass, x.unflatten(0, shape[0])) * pass.weight(gain).reshape(shape)))
}

/// Reads the streams through a gate on each element. With a branch, it adds that one's result to each of them.
fn gated(
    scope: &Scope<'_>,
    norm: NormKind,
    streams: usize,
    branch: Option<Box<dyn Block>>,
) -> Result<impl Block + use<>> {
    let (all, rank) = (streams * scope.hparams.n_embd, scope.size("hyper_connection.low_rank")?);
    let joined = scope.has("down_inject.weight");
    let down = if joined {
        Linear::plain(scope, "down_inject", [all, rank + streams])
    } else {
        Linear::plain(scope, "down", [all, rank])
    }?;
    let shares = (branch.is_some() && !joined).then(|| Linear::plain(scope, "inject", [all, streams])).transpose()?;
    let (norm, up) = (stream_norm(scope, "norm", norm, streams)?, Linear::plain(scope, "up", [rank, all])?);
    Ok(step(move |pass, x| {
        let normed = norm.forward(pass, x);
        let project = |matrix: Linear| matrix.forward(pass, normed.flatten_rows()) * (streams as f32).recip();
        let low = project(down);
        let input = normed
            .dsv4_hc_pre_gated(up.forward(pass, low.narrow(0, 0, rank).unary(Unary::SILU)).reshape(normed.shape()));
        let Some(branch) = &branch else { return input };
        let shares = shares.map_or_else(|| low.narrow(0, rank, streams), project).unary(Unary::SIGMOID) * 2.0;
        x.reshape(normed.shape()).dsv4_hc_post(branch.forward(pass, input), shares, None).flatten_rows()
    }))
}

/// Adds what a table has for the last few tokens, and a convolution of that whose taps lie a run apart.
fn run_embedding(layer: &Scope<'_>, norm: NormKind, streams: usize) -> Result<Option<impl Block + use<>>> {
    let Some(ngrams) = NGrams::load(layer)? else { return Ok(None) };
    let (own, width, end) = (layer.within("ple_"), layer.hparams.n_embd, layer.keys.get::<i32>("ple.eos_token_id")?);
    let image = layer.keys.optional("ple.image_token_id")?.filter(|&it| it != 0).unwrap_or(end);
    let (taps, gap) = (layer.size("ple.conv_kernel")?, layer.size("ple.ngram_size")?);
    ensure!(taps > 1, "a convolution cannot have {taps} taps");
    let scale = times_weight(layer.shared().if_present("per_layer_token_embd.scale", [1])?);
    let keys =
        (Linear::plain(&own, "key", [ngrams.width, streams * width])?, stream_norm(&own, "norm_key", norm, streams)?);
    let (value, queries) =
        (Linear::plain(&own, "value", [ngrams.width, width])?, stream_norm(&own, "norm_query", norm, streams)?);
    let (before, kernel) =
        (stream_norm(&own, "norm_conv", norm, streams)?, own.weight("conv1d.weight", [taps, streams * width])?);
    let tail = Tail::in_part(layer, StatePart::Extra, (taps - 1) * gap, streams * width);
    Ok(Some(step(move |pass, x| {
        let rows = ngrams.look_up(pass, move |step, entry, tokens| {
            let earlier =
                (1..).map_while(|distance| step.memory.token_before(entry, distance).map(|it| it.unwrap_or(image)));
            let run = [entry.token.unwrap_or(image)].into_iter().chain(earlier.take_while(|&it| it != end));
            tokens.fill(end as u64);
            tokens.iter_mut().zip(run).for_each(|(out, token)| *out = token as u64);
        });
        let rows = scale.forward(pass, rows);
        let products = keys.forward(pass, rows) * queries.forward(pass, x);
        let gated = (value.forward(pass, rows).unflatten(1, 1).repeat(products.shape()) * signed_root_gate(products))
            .flatten_rows();
        let (normed, kernel) =
            (before.forward(pass, gated).flatten_rows(), pass.weight(kernel).cast(Type::F32).transpose().cont());
        let convolved = by_group(pass, |group| {
            let steps = tail.extend(pass, group, normed);
            let term = |tap: usize| {
                steps.narrow(0, tap * gap, group.n_seq_tokens).transpose().cont() * kernel.narrow(1, tap, 1)
            };
            (1..taps).fold(term(0), |sum, tap| sum + term(tap))
        });
        x + gated + convolved.unary(Unary::SILU)
    })))
}

fn qwen4(model: &Scope<'_>) -> Assembled {
    let (norm, mode, (streams, spread)) = (NormKind::rms(model)?, RopeMode::IMRope, spread_streams(model)?);
    model.set_n_embd_out(streams * model.hparams.n_embd);
    let mut decoder = Transformer::layered(model, norm, |layer| {
        let mixer = if is_linear(layer, 4)? {
            qwen_delta(layer, norm, false, norm.epsilon(), Unary::SIGMOID)?.boxed()
        } else {
            // A layer that sees every key still has an indexer's weights, and its part of a saved state.
            let run: usize = layer.setting("attention.compress_ratios")?.unwrap_or(0);
            layer.ignore(&["attn_q.bias", "attn_k.bias", "attn_v.bias"]);
            let indexer = PooledIndexer::averaging(layer, norm, Rope::load(layer, mode)?, run.max(1))?;
            gated_attention(layer, norm, mode, (run > 0).then_some(indexer))?.boxed()
        };
        let half = |prefix, branch| gated(&layer.within(prefix), norm, streams, Some(branch));
        Ok((
            run_embedding(layer, norm, streams)?,
            (half("hc_attn_", mixer)?, half("hc_ffn_", qwen_feed_forward(layer)?)?),
        ))
    })?;
    for (predictor, index) in decoder.predictors.iter_mut().zip(model.hparams.n_layer..) {
        predictor.finish = Some(Steps::of(gated(&model.layer(index).within("nextn.hc_head_"), norm, streams, None)?));
    }
    if !model.predicts() {
        decoder.close.push(gated(&model.within("output_hc_"), norm, streams, None)?);
    }
    Transformer { open: Steps::of(spread), hands_over_early: true, ..decoder.with_head(model)? }.boxed()
}
