//! MiniMax's sparse attention: each key head picks the runs of keys that hold its best scores.

use anyhow::{Result, ensure};
use ggml_client::Tensor;

use super::selection::{self, Runs, Selector, closed, open};
use super::{Block, Linear, Norm, NormKind, Rope, in_group};
use crate::{GraphBuilder, KvLayerId, Rotation, Scope};

pub struct BlockIndexer {
    size: usize,
    run: usize,
    /// The runs that are picked, and how many of those are simply the nearest.
    limit: usize,
    local: usize,
    /// For the queries and the keys.
    projections: [(Linear, Norm); 2],
    rope: Rope,
    cache: KvLayerId,
}

impl BlockIndexer {
    pub fn load(layer: &Scope<'_>, norm: NormKind, rope: Rope) -> Result<Self> {
        let (own, dims, [heads, size, limit]) = (layer.within("indexer."), layer.hparams, selection::sizes(layer)?);
        ensure!(heads == layer.of(&dims.n_head_kv), "the indexer must have a head for each key head");
        layer.require_separate_seqs();
        let load = |matrix, name, heads| {
            anyhow::Ok((Linear::plain(&own, matrix, [dims.n_embd, heads * size])?, norm.load(&own, name, size)?))
        };
        Ok(Self {
            size,
            run: layer.size("attention.indexer.block_size")?,
            limit,
            local: layer.keys.get("attention.indexer.local_blocks")?,
            projections: [load("q_proj", "q_norm", heads)?, load("k_proj", "k_norm", 1)?],
            rope,
            // The values are never written. Saved states have them.
            cache: selection::index_cache(layer, (size, Some(dims.head_dim_v)), Some(rope), Rotation::Never),
        })
    }
}

impl Selector for BlockIndexer {
    /// Without flash attention every key is picked, as in llama.cpp.
    fn select<'g>(&self, pass: &GraphBuilder<'g>, x: Tensor<'g>, _: Tensor<'g>) {
        let Some(view) = pass.host.kv_layer(self.cache) else { return };
        let Self { size, run, limit, local, .. } = *self;
        let [q, k] = (self.projections)
            .map(|(matrix, norm)| (norm, self.rope).forward(pass, matrix.forward(pass, x).unflatten(0, size)));
        view.store_rows(pass, view.keys, k);
        for &span in &pass.key.spans[view.cache] {
            let (runs, n_runs, group) = (Runs { cache: view.cache, span, run }, span.n_kv.div_ceil(run), span.queries);
            let picked = (n_runs > limit && pass.options.flash_attention).then(|| {
                let keys = runs.keys(pass, &view, n_runs * run).reshape([size, n_runs * run, 1, group.n_seqs]);
                let past = runs.by_rank(pass, "inp_past_keys", n_runs * run, |rank, row| {
                    row.fill(f32::NEG_INFINITY);
                    row[..=rank].fill(0.0);
                });
                let nearest = runs.by_rank(pass, "inp_nearest_runs", n_runs, move |rank, row| {
                    row.fill(0.0);
                    row[(rank / run + 1).saturating_sub(local)..=rank / run].fill(1e30f32);
                });
                let best = (keys.mul_mat(in_group(q, group, 2).permute([0, 2, 1, 3])) + past).max_pool(run) + nearest;
                runs.widen(pass, open(closed(pass.graph, best.shape()), best.top_k(limit)))
            });
            selection::keep(pass, view.cache, span, picked);
        }
    }
}
