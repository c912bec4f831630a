//! The decoder of WavTokenizer.

use crate::architectures::prelude::*;

/// Adds a bias that files hold as a column.
fn column_bias(scope: &Scope<'_>, name: &str, len: usize) -> Result<impl Block + use<>> {
    let bias = scope.weight(&format!("{name}.bias"), [1, len])?;
    Ok(step(move |builder, x| x + builder.weight(bias).reshape([len])))
}

/// A centred convolution across all channels. `shape` is `[d_conv, inputs, outputs]`.
fn convolution(
    scope: &Scope<'_>,
    name: &str,
    shape @ [d_conv, inputs, outputs]: [usize; 3],
) -> Result<impl Block + use<>> {
    let kernel = scope.weight(&format!("{name}.weight"), shape)?;
    let padding = d_conv as isize / 2;
    let mul_mat = step(move |builder, x| {
        let columns =
            if d_conv == 1 { x } else { neighbours(builder, x, -padding..=padding, false).transpose().flatten_rows() };
        builder.weight(kernel).reshape([d_conv * inputs, outputs]).mul_mat(columns)
    });
    Ok((mul_mat, column_bias(scope, name, outputs)?))
}

/// Normalises each group of channels over a whole sequence.
fn group_norm(scope: &Scope<'_>, name: &str, n_embd: usize) -> Result<impl Block + use<>> {
    let groups = scope.size("attention.group_norm_groups")?;
    let epsilon = scope.keys.get("attention.group_norm_epsilon")?;
    let gain = scope.weight(&format!("{name}.weight"), [1, n_embd])?;
    let norm = step(move |builder, x| {
        let normed = by_group(builder, |group| {
            let by_channel = in_group(x, group, 1).transpose();
            let together = by_channel.reshape([group.n_seq_tokens * (n_embd / groups), groups * group.n_seqs]);
            together.norm(epsilon).reshape(by_channel.shape()).transpose()
        });
        normed * builder.weight(gain).reshape([n_embd])
    });
    Ok((norm, column_bias(scope, name, n_embd)?))
}

/// Of PosNet's blocks, the third is attention and the sixth a norm.
fn posnet_block(block: &Scope<'_>, index: usize, n_embd: usize) -> Result<Box<dyn Block>> {
    let half = |norm, name| {
        anyhow::Ok((
            (group_norm(block, norm, n_embd)?, activation(Unary::SILU)),
            convolution(block, name, [3, n_embd, n_embd])?,
        ))
    };
    let matrix = |name| convolution(block, name, [1, n_embd, n_embd]);
    Ok(match index {
        0 | 1 | 3 | 4 => Residual::plain((half("norm1", "conv1")?, half("norm2", "conv2")?)).boxed(),
        2 => {
            let spec = AttentionSpec {
                n_head: 1,
                n_head_kv: 1,
                head_dim_k: n_embd,
                head_dim_v: n_embd,
                cached: false,
                ..AttentionSpec::of(block)
            };
            let sdpa = spec.load_sdpa(block)?;
            let matrices = [matrix("attn_q")?, matrix("attn_k")?, matrix("attn_v")?];
            let attention = step(move |builder, x| {
                sdpa.attend(builder, matrices.each_ref().map(|it| it.forward(builder, x).unflatten(1, 1)))
            });
            Residual::plain(((group_norm(block, "attn_norm", n_embd)?, attention), matrix("attn_output")?)).boxed()
        }
        5 => group_norm(block, "attn_norm", n_embd)?.boxed(),
        _ => bail!("there can be at most 6 position blocks"),
    })
}

/// From audio codes to a spectrogram, which is the embeddings.
pub fn build(model: &Scope<'_>) -> Assembled {
    let norm = NormKind::layer(model)?;
    let n_embd = model.size("convnext.embedding_length")?;
    let outputs = model.size("embedding_length")?;
    model.set_n_embd_out(outputs);
    let first = model.at(Site::Layer(0));
    let mut open = Steps::of(convolution(&first, "conv1d", [7, model.hparams.n_embd, n_embd])?);
    for index in 0..model.keys.get("posnet.block_count")? {
        open.push(posnet_block(&first.within(&format!("posnet.{index}.")), index, n_embd)?);
    }
    open.push(norm.load(&first, "token_embd_norm", n_embd)?);
    let layers = Stack::load(model, model.size("convnext.block_count")?, |layer| {
        let own = layer.shared().within(&format!("convnext.{}.", layer.index()));
        let n_ff = layer.of(&model.hparams.n_ff);
        let kernel = own.weight("dw.weight", [7, 1, n_embd])?;
        let mut branch = Steps::of(step(move |builder, x| depthwise(builder, x, builder.weight(kernel), false)));
        branch.push((column_bias(&own, "dw", n_embd)?, norm.load(&own, "norm", n_embd)?));
        branch.push((Linear::biased(&own, "pw1", [n_embd, n_ff])?, activation(Unary::GELU)));
        branch.push((
            Linear::biased(&own, "pw2", [n_ff, n_embd])?,
            times_weight(Some(own.weight("gamma.weight", [n_embd])?)),
        ));
        Ok(Residual::plain(branch))
    })?;
    let close = Steps::of((
        norm.load(model, "output_norm", n_embd)?,
        Linear::biased(model, "output", [n_embd, outputs])?.shard_as_output(model),
    ));
    Transformer { open, close, ..Transformer::new(Embedding::load(model)?, layers) }.boxed()
}

/// Here `embedding_length` is the size of the output.
pub fn adjust_hparams(source: &Source<'_>, hparams: &mut Hparams) -> Result<()> {
    hparams.n_embd = source.keys.get("features_length")?;
    Ok(())
}
