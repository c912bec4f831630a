//! DeepSeek V4.1: layers share compressed KV and top-k picks, and Engram adds n-gram embeddings.

use std::sync::Arc;

use super::deepseek4::{compress_ratio, declare_compressions};
use crate::architectures::prelude::*;

/// Compressed KV in which each row ends with the indexer's key, and the step that appends to it.
fn shared_compressor(
    layer: &Scope<'_>,
    norm: NormKind,
    kind: (usize, Compression),
) -> Result<(CompressedKv, impl Block + use<>)> {
    let n_embd = layer.hparams.n_embd;
    let head_dim = layer.hparams.head_dim_k;
    let rope = dsv4_rope(layer, true)?;
    let own = layer.within("attn_compressor_");
    let indexer = layer.within("indexer.");
    let indexer_head_dim = layer.size("attention.indexer.key_length")?;
    let values = Linear::plain(&own, "kv", [n_embd, head_dim])?;
    let own_norm = norm.load(&own, "norm", head_dim)?;
    let logits = (kind.1.ratio > 1).then(|| Linear::plain(&own, "gate", [n_embd, head_dim])).transpose()?;
    let keys = (
        Linear::plain(&indexer, "attn_k", [head_dim, indexer_head_dim])?,
        norm.load(&indexer, "k_norm", indexer_head_dim)?,
    );
    let compressed_kv = CompressedKv::load(layer, kind, head_dim + indexer_head_dim, Rotation::Never);
    let compress = step(move |builder, x| {
        let logits =
            logits.map_or_else(|| builder.graph.filled([head_dim, x.dim(1)], 0.0), |logits| logits.forward(builder, x));
        compressed_kv.extend(builder, [values.forward(builder, x), logits], |sums, starts| {
            let sums = own_norm.forward(builder, sums);
            let [sums, keys] =
                [sums, keys.forward(builder, sums)].map(|it| rope_last_dims(builder, rope, it.unflatten(1, 1), starts));
            sums.concat(keys, 0).flatten_rows()
        });
        x
    });
    Ok((compressed_kv, compress))
}

/// Engram: adds an n-gram embedding to each residual stream, gated by how well the stream agrees with it.
fn engram(layer: &Scope<'_>, norm: NormKind, n_streams: usize) -> Result<Option<impl Block + use<>>> {
    let Some(ngrams) = NGrams::load(layer)? else { return Ok(None) };
    let n_embd = layer.hparams.n_embd;
    let token_map: Arc<[i32]> = layer.keys.required_list("engram.token_map")?.into();
    let padding =
        *token_map.get(layer.keys.get::<usize>("engram.pad_token_id")?).context("the engram's padding is no token")?;
    let matrix = Linear::plain(layer, "engram_kv", [ngrams.n_embd, n_embd * (n_streams + 1)])?;
    let gain = layer.weight("engram_gate.weight", [n_embd, n_streams])?;
    Ok(Some(step(move |builder, x| {
        if builder.key.input_kind != InputKind::Tokens {
            return x;
        }
        let token_map = token_map.clone();
        let rows = ngrams.look_up(builder, move |source, token, tokens| {
            let earlier = (1..).map(|distance| source.memory.token_before(token, distance).flatten());
            let map_token = |token: Option<i32>| token_map.get(token? as usize).copied().filter(|&it| it != -1);
            tokens.fill(padding as u64);
            for (out, it) in tokens.iter_mut().zip([token.token].into_iter().chain(earlier).map_while(map_token)) {
                *out = it as u64;
            }
        });
        let [keys, value] = matrix.forward(builder, rows).split([n_embd * n_streams, n_embd]);
        let [own, keys] = [x, keys].map(|it| it.unflatten(0, n_embd));
        let shares = signed_root_gate(
            norm.forward(builder, own) * norm.forward(builder, keys) * builder.weight(gain).cast(Type::F32),
        );
        own.dsv4_hc_post(value, shares.flatten_rows(), None).flatten_rows()
    })))
}

/// The compressed KV that a layer reads, which may be an earlier layer's.
#[derive(Clone, Copy)]
struct KvSource {
    compressed_kv: CompressedKv,
    ratio: usize,
    /// Whether an indexer has picked from it.
    has_top_k: bool,
}

/// Only some layers have a compressor, and only some an indexer. The others use the results of the last that has one.
pub fn build(model: &Scope<'_>) -> Assembled {
    let keys = model.keys;
    let norm = NormKind::rms(model)?;
    let (n_streams, expand) = expand_streams(model)?;
    let (kinds, swa) = declare_compressions(model, [[2, 2], [1, 1], [4, 8]])?;
    let kv_layers: Vec<usize> = keys.required_list("attention.kv_source_layers")?;
    let indexer_layers: Vec<usize> = keys.required_list("attention.indexer.source_layers")?;
    let candidate_layer = usize::try_from(keys.or("attention.indexer.candidate_source_layer", -1)?).ok();
    let mut last: Option<KvSource> = None;
    let decoder = Transformer::decoder(model, norm, |scope| {
        let index = scope.index();
        let ratio = compress_ratio(scope)?;
        ensure!(ratio <= 2, "layer {index} cannot have a compression ratio of {ratio}");
        let mut load_compressed = || {
            let made =
                kv_layers.contains(&index).then(|| shared_compressor(scope, norm, (2 - ratio, kinds[2 - ratio])));
            let (own, compress) = made.transpose()?.unzip();
            let source = own.map(|compressed_kv| KvSource { compressed_kv, ratio, has_top_k: false }).or(last);
            let KvSource { compressed_kv, .. } = source
                .filter(|source| source.ratio == ratio && (source.has_top_k || indexer_layers.contains(&index)))
                .with_context(|| format!("layer {index} has no source of compressed KV and top-k picks"))?;
            last = Some(KvSource { compressed_kv, ratio, has_top_k: true });
            let candidates = candidate_layer.filter(|&first| first <= index).map(|first| {
                let count = (first == index).then_some(scope.size("attention.indexer.candidate_top_k_blocks")?);
                anyhow::Ok(Candidates {
                    block_size: scope.size("attention.indexer.candidate_block_size")?,
                    count,
                    ratio,
                })
            });
            let load_indexer =
                || CompressedIndexer::load(scope, dsv4_rope(scope, true)?, compressed_kv, candidates.transpose()?);
            let indexer = indexer_layers.contains(&index).then(load_indexer).transpose()?;
            anyhow::Ok(CompressedBranch { compressed_kv, compressors: Steps::of(compress), indexer, is_sparse: true })
        };
        let attention =
            CompressedAttention::load(scope, norm, swa, false, (ratio > 0).then(&mut load_compressed).transpose()?)?;
        // What a draft reads as a layer's input has that layer's engram in it.
        Ok((dsv4_layer(scope, norm, attention, true)?, engram(&model.layer(index + 1), norm, n_streams)?))
    })?;
    let open = Steps::of((expand, engram(&model.layer(0), norm, n_streams)?));
    Transformer { open, close: dsv4_output(model, norm, true)?, ..decoder }.boxed()
}
