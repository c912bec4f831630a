//! DeepSeek's sparse attention: a small attention of its own picks the keys that each query may see.

use anyhow::{Result, ensure};
use ggml_client::{Tensor, Type};

use super::masks::Sight;
use super::{Block, Linear, Norm, NormKind, Rope, in_group};
use crate::{CacheLayer, CacheSlot, Pass, Scope, Span};

pub struct Indexer {
    size: usize,
    limit: usize,
    queries: Linear,
    keys: (Linear, Norm),
    head_weights: Linear,
    rope: Rope,
    cache: CacheSlot,
}

/// The name of the mask that was last made for a node's queries.
pub(super) fn selection(span: Span) -> String {
    format!("the selection for {}", span.queries.first)
}

impl Indexer {
    /// Its queries come from a vector of `query_rank` elements.
    pub fn load(layer: &Scope<'_>, query_rank: usize, rope: Rope) -> Result<Self> {
        let (own, width) = (layer.within("indexer."), layer.dims.width);
        let setting = |name: &str| layer.keys.get::<usize>(&format!("attention.indexer.{name}"));
        let (heads, size, limit) = (setting("head_count")?, setting("key_length")?, setting("top_k")?);
        ensure!(limit > 0, "the indexer must pick at least one key");
        layer.declare(|traits| traits.explicit_scores = true);
        let (index, rope) = (layer.index(), Rope { factors: [None; 2], ..rope });
        let cache =
            CacheLayer { layer: index, windowed: false, heads: 1, key_size: size, value_size: None, rope: Some(rope) };
        Ok(Self {
            size,
            limit,
            queries: Linear::plain(&own, "attn_q_b", [query_rank, heads.saturating_mul(size)])?,
            keys: (Linear::plain(&own, "attn_k", [width, size])?, NormKind::Layer(1e-6).load(&own, "k_norm", size)?),
            head_weights: Linear::plain(&own, "proj", [width, heads])?,
            rope,
            cache: layer.cache(cache),
        })
    }

    /// Makes the masks for this layer, and for later ones that have no indexer.
    pub fn select<'g>(&self, pass: &Pass<'g>, x: Tensor<'g>, query_latent: Tensor<'g>) {
        let Some(cache) = pass.host.cache(self.cache) else { return };
        let turned = |it: Tensor<'g>| self.rope.forward(pass, it.unflatten(0, self.size));
        let (q, k) = (turned(self.queries.forward(pass, query_latent)), turned(self.keys.forward(pass, x)));
        cache.store(pass, k, k);
        let weights = self.head_weights.forward(pass, x) * ((self.size * q.dim(1)) as f32).sqrt().recip();
        for &span in &pass.outline.spans[cache.cache] {
            let sight = Sight { span, cache: Some(cache.cache), window: None, always_causal: false };
            let (mut mask, group) = (sight.mask(pass, true, false), span.queries);
            // While there are no more keys than may be picked, every one is.
            if span.n_columns > self.limit {
                let keys = cache.read(pass, cache.keys, self.size, span).permute([0, 2, 1, 3]);
                let weights = in_group(weights, group, 1).reshape([q.dim(1), group.slice_len, 1, group.slices]);
                let picks = in_group(q, group, 2).index_scores(keys, weights, mask).top_k(self.limit);
                let closed = pass.graph.filled([1, span.n_columns, group.n_entries()], f32::NEG_INFINITY);
                let open = pass.graph.filled([1, self.limit, group.n_entries()], 0.0);
                let picked = closed.set_rows(open, picks.reshape([self.limit, group.n_entries()]));
                mask = mask + picked.reshape(mask.shape());
            }
            pass.remember(selection(span), mask.cast(if pass.options.flash_attention { Type::F16 } else { Type::F32 }));
        }
    }
}
