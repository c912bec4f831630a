//! DeepSeek's lightning indexer: a small attention of its own picks the top-k keys that each query may see.

use anyhow::Result;
use ggml_client::Tensor;

use super::masks::MaskSpec;
use super::sdpa::hadamard_rotate;
use super::sparse_mask::{self, Indexer, KeyBlocks};
use super::{Block, Linear, Norm, NormKind, Rope, Steps, in_group, masked_all, unmask};
use crate::{Columns, GraphBuilder, KvLayerId, Rotation, Scope};

#[derive(Clone, Copy)]
pub struct LightningIndexerSpec {
    /// The size of the latent that queries come from.
    pub q_lora_rank: usize,
    pub rope: Option<Rope>,
    /// Of the norm of the keys.
    pub epsilon: f32,
    pub rotation: Rotation,
}

impl LightningIndexerSpec {
    pub fn load(self, layer: &Scope<'_>) -> Result<LightningIndexer> {
        let own = layer.within("indexer.");
        let n_embd = layer.hparams.n_embd;
        let [n_head, head_dim, top_k] = sparse_mask::sizes(layer)?;
        let mut queries = Steps::of(Linear::plain(&own, "attn_q_b", [self.q_lora_rank, n_head * head_dim])?);
        queries.push(super::step(move |_, x| x.unflatten(0, head_dim)));
        Ok(LightningIndexer {
            head_dim,
            top_k,
            queries,
            keys: (
                Linear::plain(&own, "attn_k", [n_embd, head_dim])?,
                NormKind::Layer(self.epsilon).load(&own, "k_norm", head_dim)?,
            ),
            head_weights: Linear::plain(&own, "proj", [n_embd, n_head])?,
            rope: self.rope,
            cache: sparse_mask::index_cache(layer, head_dim, None, self.rope, self.rotation),
        })
    }
}

pub struct LightningIndexer {
    head_dim: usize,
    top_k: usize,
    /// To `[head_dim, n_head, n_tokens]`, before RoPE.
    pub queries: Steps,
    keys: (Linear, Norm),
    head_weights: Linear,
    rope: Option<Rope>,
    cache: KvLayerId,
}

impl Indexer for LightningIndexer {
    fn select<'g>(&self, builder: &GraphBuilder<'g>, x: Tensor<'g>, q_latent: Tensor<'g>) {
        let Some(cache) = builder.host.kv_layer(self.cache) else { return };
        let [q, k] =
            [self.queries.forward(builder, q_latent), self.keys.forward(builder, x).unflatten(0, self.head_dim)]
                .map(|it| hadamard_rotate(builder, self.rope.forward(builder, it), cache.key_rotation));
        cache.store(builder, k, k);
        let weights = self.head_weights.forward(builder, x) * ((self.head_dim * q.dim(1)) as f32).sqrt().recip();
        for &span in &builder.key.spans[cache.cache] {
            // While there are no more keys than may be picked, every one is.
            let picked = (span.n_kv > self.top_k).then(|| {
                let mask = MaskSpec::new(builder, span, Some(cache.cache), None).mask(builder, true, false);
                let group = span.queries;
                let keys = match span.columns {
                    Columns::Listed => {
                        KeyBlocks { cache: cache.cache, span, block_size: 1 }.keys(builder, &cache, span.n_kv)
                    }
                    _ => cache.read(builder, cache.keys, self.head_dim, span).permute([0, 2, 1, 3]),
                };
                let weights = in_group(weights, group, 1).reshape([q.dim(1), group.n_seq_tokens, 1, group.n_seqs]);
                let picks = in_group(q, group, 2).lightning_indexer(keys, weights, mask).top_k(self.top_k);
                unmask(masked_all(builder.graph, mask.shape()), picks)
            });
            sparse_mask::keep(builder, cache.cache, span, picked);
        }
    }
}
