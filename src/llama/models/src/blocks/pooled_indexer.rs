//! Sparse attention that picks blocks of keys, each by one key that is pooled from its members.
//!
//! A cell holds its token's inputs to the pooling, and then the pooled key of the block that ends there. Every cell has
//! one, so blocks may start anywhere, as they do once early tokens have been removed.

use anyhow::{Result, ensure};
use ggml_client::{Tensor, f16};

use super::sparse_mask::{self, Indexer, KeyBlocks};
use super::{Block, Linear, Norm, NormKind, Rope, in_group, stream_mean, unmask};
use crate::{GraphBuilder, InputSource, KvLayerId, KvView, Rotation, Scope, Weight};

enum Pooling {
    /// Each element is the members' sum, weighted by a softmax of their gates and their positions in the block.
    Gated { gates: Linear, ape: Weight, head_weights: Linear },
    /// The mean, with RoPE at the first member's position.
    Mean { query_norm: Norm, rope: Rope },
}

pub struct PooledIndexer {
    head_dim: usize,
    block_size: usize,
    /// The blocks that are picked.
    top_k: usize,
    /// Whether a query sees its own block while that is incomplete.
    sees_tail: bool,
    queries: Linear,
    keys: Linear,
    key_norm: Norm,
    pooling: Pooling,
    cache: KvLayerId,
}

impl PooledIndexer {
    fn declare(layer: &Scope<'_>, block_size: usize, top_k: usize, width: usize) -> Result<KvLayerId> {
        ensure!(
            (1..=top_k.min(256)).contains(&block_size),
            "the indexer cannot pick {top_k} keys in blocks of {block_size}"
        );
        layer.require_separate_seqs();
        Ok(sparse_mask::index_cache(layer, width, None, None, Rotation::Never))
    }

    /// GLM's, whose queries come from a latent of `q_lora_rank` elements.
    pub fn gated(layer: &Scope<'_>, q_lora_rank: usize) -> Result<Self> {
        let own = layer.within("indexer.");
        let n_embd = layer.hparams.n_embd;
        let [n_head, head_dim, top_k] = sparse_mask::sizes(layer)?;
        let block_size = layer.size("attention.indexer.kpool")?;
        let epsilon = layer.keys.or("attention.layer_norm_epsilon", 0.0)?;
        Ok(Self {
            cache: Self::declare(layer, block_size, top_k, 3 * head_dim)?,
            head_dim,
            block_size,
            top_k: top_k / block_size,
            sees_tail: layer.keys.or("attention.indexer.kpool_select_tail", true)?,
            queries: Linear::plain(&own, "attn_q_b", [q_lora_rank, n_head * head_dim])?,
            keys: Linear::plain(&own, "attn_k", [n_embd, head_dim])?,
            key_norm: NormKind::Layer(epsilon).load(&own, "k_norm", head_dim)?,
            pooling: Pooling::Gated {
                gates: Linear::plain(layer, "indexer_compressor_gate", [n_embd, head_dim])?,
                ape: layer.weight("indexer_compressor_ape.weight", [head_dim, block_size])?,
                head_weights: Linear::plain(&own, "proj", [n_embd, n_head])?,
            },
        })
    }

    /// Qwen's.
    pub fn averaging(layer: &Scope<'_>, norm: NormKind, rope: Rope, block_size: usize) -> Result<Self> {
        let own = layer.within("indexer.");
        let n_embd = layer.hparams.n_embd;
        let [n_head, head_dim, top_k] = sparse_mask::sizes(layer)?;
        Ok(Self {
            cache: Self::declare(layer, block_size, top_k, 2 * head_dim)?,
            head_dim,
            block_size,
            top_k: top_k / block_size,
            sees_tail: true,
            queries: Linear::plain(&own, "q_proj", [n_embd, n_head * head_dim])?,
            keys: Linear::plain(&own, "k_proj", [n_embd, head_dim])?,
            key_norm: norm.load(&own, "k_norm", head_dim)?,
            pooling: Pooling::Mean { query_norm: norm.load(&own, "q_norm", head_dim)?, rope },
        })
    }

    /// Fills the tokens' cells, and returns the pooled keys of all cells.
    fn pool<'g>(&self, builder: &GraphBuilder<'g>, view: &KvView<'_>, x: Tensor<'g>) -> Tensor<'g> {
        let &Self { head_dim, block_size, .. } = self;
        let cache = view.cache;
        let n_tokens = x.dim(1);
        let keys = self.keys.forward(builder, x);
        let inputs = match &self.pooling {
            Pooling::Gated { gates, .. } => self.key_norm.forward(builder, keys).concat(gates.forward(builder, x), 0),
            Pooling::Mean { .. } => keys,
        };
        let [width, n_cells, n_streams, _] = view.keys.shape();
        let all = builder.graph.import(view.keys).reshape([width, n_cells * n_streams]);
        let [kept, pooled] = all.split([width - head_dim, head_dim]);
        let cells = view.cells(builder, n_cells);
        kept.set_rows(inputs, cells).emit();

        let member = move |source: &InputSource<'_>, index: usize, at: usize| {
            let token = &source.ubatch.tokens[index];
            let history = source.memory.history(cache, token.seq_id());
            let rank = (history.rank(token.position()) + 1 + at).saturating_sub(block_size);
            (history.stream_start as i32 + history.cells[rank] as i32, history.positions[rank])
        };
        let members = builder.input("inp_pool_members", [block_size * n_tokens], move |source, out| {
            for (at, out) in (0..).zip(out) {
                *out = member(source, at / block_size, at % block_size).0;
            }
        });
        let members = kept.get_rows(members).unflatten(1, block_size);
        let new = match &self.pooling {
            Pooling::Gated { ape, .. } => {
                let [keys, gates] = members.split([head_dim; 2]);
                super::compressed_kv::softmax_sum(keys, gates + builder.weight(*ape))
            }
            Pooling::Mean { rope, .. } => {
                let starts = builder.input("inp_pool_starts", [4 * n_tokens], move |source, out| {
                    for (at, out) in out.iter_mut().enumerate() {
                        let (_, first) = member(source, at % n_tokens, 0);
                        *out = [first.pos, first.y, first.x, first.pos][at / n_tokens];
                    }
                });
                let mean = self.key_norm.forward(builder, stream_mean(members.flatten_rows(), block_size));
                rope.rotate(builder, mean.unflatten(0, head_dim), starts).flatten_rows()
            }
        };
        pooled.set_rows(new, cells).emit();
        pooled
    }
}

impl Indexer for PooledIndexer {
    fn select<'g>(&self, builder: &GraphBuilder<'g>, x: Tensor<'g>, q_latent: Tensor<'g>) {
        let Some(view) = builder.host.kv_layer(self.cache) else { return };
        let &Self { head_dim, block_size, top_k, sees_tail, .. } = self;
        let pooled = self.pool(builder, &view, x);
        let q = self.queries.forward(builder, q_latent).unflatten(0, head_dim);
        let (q, weights) = match &self.pooling {
            Pooling::Gated { head_weights, .. } => {
                (q, head_weights.forward(builder, x) * ((head_dim * q.dim(1)) as f32).sqrt().recip())
            }
            Pooling::Mean { query_norm, rope } => (
                (*query_norm, *rope).forward(builder, q),
                builder.graph.filled([q.dim(1), q.dim(2)], (head_dim as f32).sqrt().recip()),
            ),
        };
        for &span in &builder.key.spans[view.cache] {
            let blocks = KeyBlocks { cache: view.cache, span, block_size };
            let n_blocks = span.n_kv / block_size + 1;
            let group = span.queries;
            let picked = (n_blocks > top_k + 1 || !sees_tail).then(|| {
                let keys = pooled.get_rows(blocks.cells(builder, n_blocks, move |at| (at + 1) * block_size - 1));
                let complete = blocks.by_rank(builder, "inp_complete_runs", n_blocks, move |rank, row| {
                    row.fill(f16::NEG_INFINITY);
                    row[..(rank + 1) / block_size].fill(f16::ZERO);
                });
                let tail = blocks.by_rank(builder, "inp_tail_run", n_blocks, move |rank, row| {
                    row.fill(f32::NEG_INFINITY);
                    row[(rank + 1) / block_size] = 0.0;
                });
                let weights = in_group(weights, group, 1).reshape([q.dim(1), group.n_seq_tokens, 1, group.n_seqs]);
                let scores = in_group(q, group, 2).lightning_indexer(
                    keys.reshape([head_dim, 1, n_blocks, group.n_seqs]),
                    weights,
                    complete,
                );
                let picked = unmask(tail.cont(), scores.top_k(top_k.min(n_blocks)));
                blocks.widen(builder, if sees_tail { picked } else { picked + complete.cast(picked.ty()) })
            });
            sparse_mask::keep(builder, view.cache, span, picked);
        }
    }
}
