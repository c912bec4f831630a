//! DeepSeek V4: compressed KV and hyper-connections.

use crate::architectures::prelude::*;

/// Declares the kinds of compressed KV, from each one's `[ratio, n_sources]`. The last kind is the indexer's.
pub fn declare_compressions(model: &Scope<'_>, kinds: [[usize; 2]; 3]) -> Result<([Compression; 3], Swa)> {
    let sizes = [model.hparams.head_dim_k, model.hparams.head_dim_k, model.size("attention.indexer.key_length")?];
    let kinds = [0, 1, 2].map(|at| {
        let [ratio, n_sources] = kinds[at];
        Compression { ratio, n_sources, state_width: sizes[at] * n_sources / ratio }
    });
    if !model.is_mtp() {
        model.set_compressions(kinds.to_vec());
    }
    model.set_swa_anchor(SwaAnchor::QueryAndBlock);
    model.ignore_scales("output");
    Ok((kinds, Swa::Sliding(model.size("attention.sliding_window")?)))
}

pub fn compress_ratio(layer: &Scope<'_>) -> Result<usize> {
    layer.setting("attention.compress_ratios")?.context("the key 'attention.compress_ratios' lacks a layer")
}

/// Compressed KV, and the step that appends to it.
fn compressor(
    scope: &Scope<'_>,
    norm: NormKind,
    kind: (usize, Compression),
    rotation: Rotation,
) -> Result<(CompressedKv, impl Block + use<>)> {
    let Compression { ratio, n_sources, state_width } = kind.1;
    let n_embd = scope.hparams.n_embd;
    let head_dim = state_width * ratio / n_sources;
    let rope = dsv4_rope(scope, true)?;
    let matrices =
        [Linear::plain(scope, "kv", [n_embd, state_width])?, Linear::plain(scope, "gate", [n_embd, state_width])?];
    let ape = scope.weight("ape.weight", [state_width, ratio])?;
    let norm = norm.load(scope, "norm", head_dim)?;
    let compressed_kv = CompressedKv::load(scope, kind, head_dim, rotation);
    let compress = step(move |builder, x| {
        let [values, logits] = Linear::apply_all(matrices.each_ref(), builder, x, None);
        let pos_in_block =
            builder.per_token(&format!("inp_place_in_{ratio}"), move |token| token.positions[0] % ratio as i32);
        compressed_kv.extend(builder, [values, logits + builder.weight(ape).get_rows(pos_in_block)], |sums, starts| {
            rope_last_dims(builder, rope, norm.forward(builder, sums).unflatten(1, 1), starts).flatten_rows()
        });
        x
    });
    Ok((compressed_kv, compress))
}

pub fn build(model: &Scope<'_>) -> Assembled {
    let norm = NormKind::rms(model)?;
    let (n_streams, expand) = expand_streams(model)?;
    let (kinds, swa) = declare_compressions(model, [[4, 8], [128, 128], [4, 8]])?;
    model.set_n_embd_out(n_streams * model.hparams.n_embd);
    let decoder = Transformer::decoder(model, norm, |scope| {
        let load = |prefix, kind, rotation| compressor(&scope.within(prefix), norm, (kind, kinds[kind]), rotation);
        let compressed = match compress_ratio(scope)? {
            0 => None,
            ratio @ (4 | 128) if !model.is_mtp() => {
                let (compressed_kv, compress) =
                    load("attn_compressor_", usize::from(ratio == 128), Rotation::IfQuantized)?;
                let (keys, compress_keys) =
                    (ratio == 4).then(|| load("indexer_compressor_", 2, Rotation::Always)).transpose()?.unzip();
                let indexer =
                    keys.map(|keys| CompressedIndexer::load(scope, dsv4_rope(scope, true)?, keys, None)).transpose()?;
                Some(CompressedBranch {
                    compressed_kv,
                    compressors: Steps::of((compress, compress_keys)),
                    indexer,
                    is_sparse: ratio == 4,
                })
            }
            other => bail!("block {} cannot have a compression ratio of {other}", scope.index()),
        };
        dsv4_layer(scope, norm, CompressedAttention::load(scope, norm, swa, true, compressed)?, false)
    })?;
    Transformer { open: Steps::of(expand), close: dsv4_output(model, norm, false)?, hands_over_early: true, ..decoder }
        .boxed()
}

/// Early files count an MTP block that they do not have.
pub fn adjust_hparams(source: &Source<'_>, hparams: &mut Hparams) -> Result<()> {
    if !source.synthetic && !source.tensors.contains_key(&format!("blk.{}.nextn.eh_proj.weight", hparams.n_layer)) {
        hparams.n_layer = hparams.n_layer_all();
        hparams.n_layer_nextn = 0;
    }
    Ok(())
}
