//! Qwen 4's preview: Qwen 3.5's layers with hyper-connections, sparse attention and n-gram embeddings.

use super::qwen3next::{gated_attention, qwen_feed_forward};
use crate::architectures::prelude::*;

/// A norm of each residual stream, with weights of its own. The result is `[n_embd, n_streams, n_tokens]`.
fn stream_norm(scope: &Scope<'_>, name: &str, norm: NormKind, n_streams: usize) -> Result<impl Block + use<>> {
    let shape = [scope.hparams.n_embd, n_streams];
    let gain = scope.reshaped(&format!("{name}.weight"), shape)?;
    Ok(step(move |builder, x| norm.forward(builder, x.unflatten(0, shape[0])) * builder.weight(gain).reshape(shape)))
}

/// Reads the streams through a gate on each element. With a branch, it adds that one's result to each of them.
fn gated(
    scope: &Scope<'_>,
    norm: NormKind,
    n_streams: usize,
    branch: Option<Box<dyn Block>>,
) -> Result<impl Block + use<>> {
    let all = n_streams * scope.hparams.n_embd;
    let rank = scope.size("hyper_connection.low_rank")?;
    let joined = scope.has("down_inject.weight");
    let down = if joined {
        Linear::plain(scope, "down_inject", [all, rank + n_streams])
    } else {
        Linear::plain(scope, "down", [all, rank])
    }?;
    let shares = (branch.is_some() && !joined).then(|| Linear::plain(scope, "inject", [all, n_streams])).transpose()?;
    let norm = stream_norm(scope, "norm", norm, n_streams)?;
    let up = Linear::plain(scope, "up", [rank, all])?;
    Ok(step(move |builder, x| {
        let normed = norm.forward(builder, x);
        let project = |matrix: Linear| matrix.forward(builder, normed.flatten_rows()) * (n_streams as f32).recip();
        let low = project(down);
        let input = normed
            .dsv4_hc_pre_gated(up.forward(builder, low.narrow(0, 0, rank).unary(Unary::SILU)).reshape(normed.shape()));
        let Some(branch) = &branch else { return input };
        let shares = shares.map_or_else(|| low.narrow(0, rank, n_streams), project).unary(Unary::SIGMOID) * 2.0;
        x.reshape(normed.shape()).dsv4_hc_post(branch.forward(builder, input), shares, None).flatten_rows()
    }))
}

/// Adds an n-gram embedding, and a dilated convolution of it.
fn ngram_embedding(layer: &Scope<'_>, norm: NormKind, n_streams: usize) -> Result<Option<impl Block + use<>>> {
    let Some(ngrams) = NGrams::load(layer)? else { return Ok(None) };
    let own = layer.within("ple_");
    let n_embd = layer.hparams.n_embd;
    let eos = layer.keys.get::<i32>("ple.eos_token_id")?;
    let image = layer.keys.optional("ple.image_token_id")?.filter(|&it| it != 0).unwrap_or(eos);
    let d_conv = layer.size("ple.conv_kernel")?;
    let dilation = layer.size("ple.ngram_size")?;
    ensure!(d_conv > 1, "a convolution cannot have {d_conv} taps");
    let scale = times_weight(layer.shared().if_present("per_layer_token_embd.scale", [1])?);
    let keys = (
        Linear::plain(&own, "key", [ngrams.n_embd, n_streams * n_embd])?,
        stream_norm(&own, "norm_key", norm, n_streams)?,
    );
    let value = Linear::plain(&own, "value", [ngrams.n_embd, n_embd])?;
    let queries = stream_norm(&own, "norm_query", norm, n_streams)?;
    let before = stream_norm(&own, "norm_conv", norm, n_streams)?;
    let kernel = own.weight("conv1d.weight", [d_conv, n_streams * n_embd])?;
    let conv_state = ConvState::in_part(layer, StatePart::Extra, (d_conv - 1) * dilation, n_streams * n_embd);
    Ok(Some(step(move |builder, x| {
        let rows = ngrams.look_up(builder, move |source, token, tokens| {
            let earlier =
                (1..).map_while(|distance| source.memory.token_before(token, distance).map(|it| it.unwrap_or(image)));
            let ngram = [token.token.unwrap_or(image)].into_iter().chain(earlier.take_while(|&it| it != eos));
            tokens.fill(eos as u64);
            for (out, token) in tokens.iter_mut().zip(ngram) {
                *out = token as u64;
            }
        });
        let rows = scale.forward(builder, rows);
        let products = keys.forward(builder, rows) * queries.forward(builder, x);
        let gated = (value.forward(builder, rows).unflatten(1, 1).repeat(products.shape())
            * signed_root_gate(products))
        .flatten_rows();
        let normed = before.forward(builder, gated).flatten_rows();
        let kernel = builder.weight(kernel).cast(Type::F32).transpose().cont();
        let convolved = by_group(builder, |group| {
            let steps = conv_state.extend(builder, group, normed);
            let term = |tap: usize| {
                steps.narrow(0, tap * dilation, group.n_seq_tokens).transpose().cont() * kernel.narrow(1, tap, 1)
            };
            (1..d_conv).fold(term(0), |sum, tap| sum + term(tap))
        });
        x + gated + convolved.unary(Unary::SILU)
    })))
}

pub fn build(model: &Scope<'_>) -> Assembled {
    let norm = NormKind::rms(model)?;
    let mode = RopeMode::IMRope;
    let (n_streams, expand) = expand_streams(model)?;
    model.set_n_embd_out(n_streams * model.hparams.n_embd);
    let mut decoder = Transformer::layered(model, norm, |layer| {
        let mixer = if is_recurrent_layer(layer, 4)? {
            gated_delta_net(layer, norm, false, norm.epsilon(), Unary::SIGMOID)?.boxed()
        } else {
            // A layer that sees every key still has an indexer's weights, and its part of a saved state.
            let ratio: usize = layer.setting("attention.compress_ratios")?.unwrap_or(0);
            layer.ignore(&["attn_q.bias", "attn_k.bias", "attn_v.bias"]);
            let indexer = PooledIndexer::averaging(layer, norm, Rope::load(layer, mode)?, ratio.max(1))?;
            gated_attention(layer, norm, mode, (ratio > 0).then_some(indexer))?.boxed()
        };
        let half = |prefix, branch| gated(&layer.within(prefix), norm, n_streams, Some(branch));
        Ok((
            ngram_embedding(layer, norm, n_streams)?,
            (half("hc_attn_", mixer)?, half("hc_ffn_", qwen_feed_forward(layer)?)?),
        ))
    })?;
    for (mtp_layer, index) in decoder.mtp_layers.iter_mut().zip(model.hparams.n_layer..) {
        mtp_layer.finish = Some(Steps::of(gated(&model.layer(index).within("nextn.hc_head_"), norm, n_streams, None)?));
    }
    if !model.is_mtp() {
        decoder.close.push(gated(&model.within("output_hc_"), norm, n_streams, None)?);
    }
    Transformer { open: Steps::of(expand), hands_over_early: true, ..decoder.with_head(model)? }.boxed()
}
