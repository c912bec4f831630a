//! DeepSeek's sparse attention: a small attention of its own picks the keys that each query may see.

use anyhow::Result;
use ggml_client::Tensor;

use super::masks::Sight;
use super::scores::rotate;
use super::selection::{self, Runs, Selector, closed, open};
use super::{Block, Linear, Norm, NormKind, Rope, Steps, in_group};
use crate::{Columns, GraphBuilder, KvLayerId, Rotation, Scope};

#[derive(Clone, Copy)]
pub struct IndexerSpec {
    /// The size of the vector that queries come from.
    pub query_rank: usize,
    pub rope: Option<Rope>,
    /// Of the norm of the keys.
    pub epsilon: f32,
    pub rotation: Rotation,
}

impl IndexerSpec {
    pub fn load(self, layer: &Scope<'_>) -> Result<Indexer> {
        let (own, width, [heads, size, limit]) =
            (layer.within("indexer."), layer.hparams.n_embd, selection::sizes(layer)?);
        let mut queries = Steps::of(Linear::plain(&own, "attn_q_b", [self.query_rank, heads * size])?);
        queries.push(super::step(move |_, x| x.unflatten(0, size)));
        Ok(Indexer {
            size,
            limit,
            queries,
            keys: (
                Linear::plain(&own, "attn_k", [width, size])?,
                NormKind::Layer(self.epsilon).load(&own, "k_norm", size)?,
            ),
            head_weights: Linear::plain(&own, "proj", [width, heads])?,
            rope: self.rope,
            cache: selection::index_cache(layer, (size, None), self.rope, self.rotation),
        })
    }
}

pub struct Indexer {
    size: usize,
    limit: usize,
    /// To `[size, heads, entries]`, before they turn.
    pub queries: Steps,
    keys: (Linear, Norm),
    head_weights: Linear,
    rope: Option<Rope>,
    cache: KvLayerId,
}

impl Selector for Indexer {
    fn select<'g>(&self, pass: &GraphBuilder<'g>, x: Tensor<'g>, latent: Tensor<'g>) {
        let Some(cache) = pass.host.kv_layer(self.cache) else { return };
        let [q, k] = [self.queries.forward(pass, latent), self.keys.forward(pass, x).unflatten(0, self.size)]
            .map(|it| rotate(pass, self.rope.forward(pass, it), cache.key_rotation));
        cache.store(pass, k, k);
        let weights = self.head_weights.forward(pass, x) * ((self.size * q.dim(1)) as f32).sqrt().recip();
        for &span in &pass.key.spans[cache.cache] {
            // While there are no more keys than may be picked, every one is.
            let picked = (span.n_kv > self.limit).then(|| {
                let (mask, group) =
                    (Sight::new(pass, span, Some(cache.cache), None).mask(pass, true, false), span.queries);
                let keys = match span.columns {
                    Columns::Listed => Runs { cache: cache.cache, span, run: 1 }.keys(pass, &cache, span.n_kv),
                    _ => cache.read(pass, cache.keys, self.size, span).permute([0, 2, 1, 3]),
                };
                let weights = in_group(weights, group, 1).reshape([q.dim(1), group.n_seq_tokens, 1, group.n_seqs]);
                let picks = in_group(q, group, 2).lightning_indexer(keys, weights, mask).top_k(self.limit);
                open(closed(pass.graph, mask.shape()), picks)
            });
            selection::keep(pass, cache.cache, span, picked);
        }
    }
}
