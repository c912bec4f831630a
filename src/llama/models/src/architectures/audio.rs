//! Networks that read all of an utterance at once, on the way from text or codes to sound.

use super::prelude::*;

pub const ALL: Family = &[("wavtokenizer-dec", wavtokenizer), ("kokoro", kokoro), ("tiny-voca", tiny_voca)];

/// Adds a bias that files hold as a column.
fn column_bias(scope: &Scope<'_>, name: &str, len: usize) -> Result<impl Block + use<>> {
    let bias = scope.weight(&format!("{name}.bias"), [1, len])?;
    Ok(step(move |pass, x| x + pass.weight(bias).reshape([len])))
}

/// A centred convolution across all channels. `shape` is `[taps, inputs, outputs]`.
fn convolution(
    scope: &Scope<'_>,
    name: &str,
    shape @ [taps, inputs, outputs]: [usize; 3],
) -> Result<impl Block + use<>> {
    let (kernel, reach) = (scope.weight(&format!("{name}.weight"), shape)?, taps as isize / 2);
    let product = step(move |pass, x| {
        let columns = if taps == 1 { x } else { neighbours(pass, x, -reach..=reach, false).transpose().flatten_rows() };
        pass.weight(kernel).reshape([taps * inputs, outputs]).mul_mat(columns)
    });
    Ok((product, column_bias(scope, name, outputs)?))
}

/// Normalises each group of channels over a whole sequence.
fn group_norm(scope: &Scope<'_>, name: &str, width: usize) -> Result<impl Block + use<>> {
    let (groups, epsilon) =
        (scope.size("attention.group_norm_groups")?, scope.keys.get("attention.group_norm_epsilon")?);
    let gain = scope.weight(&format!("{name}.weight"), [1, width])?;
    let norm = step(move |pass, x| {
        let normed = by_group(pass, |group| {
            let by_channel = in_group(x, group, 1).transpose();
            let together = by_channel.reshape([group.n_seq_tokens * (width / groups), groups * group.n_seqs]);
            together.norm(epsilon).reshape(by_channel.shape()).transpose()
        });
        normed * pass.weight(gain).reshape([width])
    });
    Ok((norm, column_bias(scope, name, width)?))
}

/// Of the blocks that give a sense of position, the third is attention and the sixth a norm.
fn position_block(block: &Scope<'_>, index: usize, width: usize) -> Result<Box<dyn Block>> {
    let half = |norm, name| {
        anyhow::Ok((
            (group_norm(block, norm, width)?, activation(Unary::SILU)),
            convolution(block, name, [3, width, width])?,
        ))
    };
    let matrix = |name| convolution(block, name, [1, width, width]);
    Ok(match index {
        0 | 1 | 3 | 4 => Residual::plain((half("norm1", "conv1")?, half("norm2", "conv2")?)).boxed(),
        2 => {
            let spec = AttentionSpec {
                heads: 1,
                kv_heads: 1,
                key_size: width,
                value_size: width,
                cached: false,
                ..AttentionSpec::of(block)
            };
            let (scores, matrices) =
                (spec.load_scores(block)?, [matrix("attn_q")?, matrix("attn_k")?, matrix("attn_v")?]);
            let attention = step(move |pass, x| {
                scores.attend(pass, matrices.each_ref().map(|it| it.forward(pass, x).unflatten(1, 1)))
            });
            Residual::plain(((group_norm(block, "attn_norm", width)?, attention), matrix("attn_output")?)).boxed()
        }
        5 => group_norm(block, "attn_norm", width)?.boxed(),
        _ => anyhow::bail!("there can be at most 6 position blocks"),
    })
}

/// From audio codes to a spectrogram, which is the embeddings.
fn wavtokenizer(model: &Scope<'_>) -> Assembled {
    let (norm, width, outputs) =
        (NormKind::layer(model)?, model.size("convnext.embedding_length")?, model.size("embedding_length")?);
    model.set_n_embd_out(outputs);
    let first = model.at(Site::Layer(0));
    let mut open = Steps::of(convolution(&first, "conv1d", [7, model.hparams.n_embd, width])?);
    for index in 0..model.keys.get("posnet.block_count")? {
        open.push(position_block(&first.within(&format!("posnet.{index}.")), index, width)?);
    }
    open.push(norm.load(&first, "token_embd_norm", width)?);
    let layers = Stack::load(model, model.size("convnext.block_count")?, |layer| {
        let (own, hidden) =
            (layer.shared().within(&format!("convnext.{}.", layer.index())), layer.of(&model.hparams.n_ff));
        let kernel = own.weight("dw.weight", [7, 1, width])?;
        let mut branch = Steps::of(step(move |pass, x| depthwise(pass, x, pass.weight(kernel), false)));
        branch.push((column_bias(&own, "dw", width)?, norm.load(&own, "norm", width)?));
        branch.push((Linear::biased(&own, "pw1", [width, hidden])?, activation(Unary::GELU)));
        branch.push((
            Linear::biased(&own, "pw2", [hidden, width])?,
            times_weight(Some(own.weight("gamma.weight", [width])?)),
        ));
        Ok(Residual::plain(branch))
    })?;
    let close =
        Steps::of((norm.load(model, "output_norm", width)?, Linear::biased(model, "output", [width, outputs])?));
    Transformer { open, close, ..Transformer::new(Embedding::load(model)?, layers) }.boxed()
}

fn uncached(spec: AttentionSpec) -> AttentionSpec {
    AttentionSpec { cached: false, output_bias: Bias::Required, ..spec }
}

/// Kokoro's ALBERT: one layer, run many times, on embeddings that start narrower.
fn kokoro(model: &Scope<'_>) -> Assembled {
    let (dims, norm, first) = (model.hparams, NormKind::layer(model)?, model.at(Site::Layer(0)));
    let narrow = model.shape("position_embd.weight").map_or(dims.n_embd, |shape| shape[0]);
    let positions = model.at(Site::Input).weight("position_embd.weight", [narrow, dims.n_ctx_train])?;
    model.set_position_limit(dims.n_ctx_train);
    model.ignore(&["output.weight"]);
    let mut open =
        Steps::of(step(move |pass, x| x.narrow(0, 0, narrow) + pass.weight(positions).get_rows(pass.positions())));
    open.push((
        norm.load(&first, "token_embd_norm", narrow)?,
        Linear::biased(&first, "token_embd_proj", [narrow, dims.n_embd])?,
    ));
    let body = Transformer::bare(model, |_| {
        let layer = &model.layer(0);
        let (attention, feed_forward) =
            (uncached(AttentionSpec::of(layer)), FeedForwardSpec::ungated(layer, Activation::Gelu));
        Ok(Layer::new(
            Residual::post_norm(attention.load(layer)?, norm.named(layer, "attn_output_norm")?),
            Residual::post_norm(feed_forward.load(layer)?, norm.named(layer, "layer_output_norm")?),
        ))
    })?;
    Transformer { open, ..body.with_head(model)? }.boxed()
}

/// Each feed-forward block starts with a centred convolution.
fn tiny_voca(model: &Scope<'_>) -> Assembled {
    let (norm, width) = (NormKind::layer(model)?, model.hparams.n_embd);
    model.ignore(&["output.weight"]);
    Transformer::decoder(model, norm, |layer| {
        let (kernel, bias) =
            (layer.weight("ssm_conv1d.weight", [7, width])?, layer.weight("ssm_conv1d.bias", [width])?);
        let convolution = step(move |pass, x| depthwise(pass, x, pass.weight(kernel), false) + pass.weight(bias));
        let feed_forward = (convolution, FeedForwardSpec::ungated(layer, Activation::GeluErf).load(layer)?);
        let mut own =
            Layer::pre_norm(layer, norm, uncached(AttentionSpec::rotary(layer, Normal)?).load(layer)?, feed_forward)?;
        own.mixing.append(&mut own.pointwise);
        Ok(own)
    })?
    .boxed()
}
