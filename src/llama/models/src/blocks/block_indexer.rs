//! MiniMax's block-sparse attention: each KV head picks the blocks of keys that hold its best scores.

use anyhow::{Result, ensure};
use ggml_client::Tensor;

use super::sparse_mask::{self, Indexer, KeyBlocks};
use super::{Block, Linear, Norm, NormKind, Rope, in_group, masked_all, unmask};
use crate::{GraphBuilder, KvLayerId, Rotation, Scope};

pub struct BlockIndexer {
    head_dim: usize,
    block_size: usize,
    /// The blocks that are picked, and how many of those are simply the nearest.
    top_k: usize,
    n_local: usize,
    /// For the queries and the keys.
    projections: [(Linear, Norm); 2],
    rope: Rope,
    cache: KvLayerId,
}

impl BlockIndexer {
    pub fn load(layer: &Scope<'_>, norm: NormKind, rope: Rope) -> Result<Self> {
        let own = layer.within("indexer.");
        let hparams = layer.hparams;
        let [n_head, head_dim, top_k] = sparse_mask::sizes(layer)?;
        ensure!(n_head == layer.of(&hparams.n_head_kv), "the indexer must have a head for each KV head");
        layer.require_separate_seqs();
        let load = |matrix, name, n_head| {
            anyhow::Ok((
                Linear::plain(&own, matrix, [hparams.n_embd, n_head * head_dim])?,
                norm.load(&own, name, head_dim)?,
            ))
        };
        Ok(Self {
            head_dim,
            block_size: layer.size("attention.indexer.block_size")?,
            top_k,
            n_local: layer.keys.get("attention.indexer.local_blocks")?,
            projections: [load("q_proj", "q_norm", n_head)?, load("k_proj", "k_norm", 1)?],
            rope,
            // The values are never written. Saved states have them.
            cache: sparse_mask::index_cache(layer, head_dim, Some(hparams.head_dim_v), Some(rope), Rotation::Never),
        })
    }
}

impl Indexer for BlockIndexer {
    /// Without flash attention every key is picked, as in llama.cpp.
    fn select<'g>(&self, builder: &GraphBuilder<'g>, x: Tensor<'g>, _: Tensor<'g>) {
        let Some(view) = builder.host.kv_layer(self.cache) else { return };
        let Self { head_dim, block_size, top_k, n_local, .. } = *self;
        let [q, k] = (self.projections).map(|(matrix, norm)| {
            (norm, self.rope).forward(builder, matrix.forward(builder, x).unflatten(0, head_dim))
        });
        view.store_rows(builder, view.keys, k);
        for &span in &builder.key.spans[view.cache] {
            let blocks = KeyBlocks { cache: view.cache, span, block_size };
            let n_blocks = span.n_kv.div_ceil(block_size);
            let group = span.queries;
            let picked = (n_blocks > top_k && builder.options.flash_attention).then(|| {
                let keys = blocks.keys(builder, &view, n_blocks * block_size).reshape([
                    head_dim,
                    n_blocks * block_size,
                    1,
                    group.n_seqs,
                ]);
                let past = blocks.by_rank(builder, "inp_past_keys", n_blocks * block_size, |rank, row| {
                    row.fill(f32::NEG_INFINITY);
                    row[..=rank].fill(0.0);
                });
                let nearest = blocks.by_rank(builder, "inp_nearest_runs", n_blocks, move |rank, row| {
                    row.fill(0.0);
                    row[(rank / block_size + 1).saturating_sub(n_local)..=rank / block_size].fill(1e30f32);
                });
                let best =
                    (keys.mul_mat(in_group(q, group, 2).permute([0, 2, 1, 3])) + past).max_pool(block_size) + nearest;
                blocks.widen(builder, unmask(masked_all(builder.graph, best.shape()), best.top_k(top_k)))
            });
            sparse_mask::keep(builder, view.cache, span, picked);
        }
    }
}
