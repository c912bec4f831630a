//! Sparse attention that picks runs of keys, each by one key that is pooled from its members.
//!
//! A cell holds its token's ingredients, and then the pooled key of the run that ends there. Every cell has one, so
//! the runs may start anywhere, as they do once early tokens have been removed.

use anyhow::{Result, ensure};
use ggml_client::{Tensor, f16};

use super::selection::{self, Runs, Selector, open};
use super::{Block, Linear, Norm, NormKind, Rope, in_group};
use crate::{GraphBuilder, InputSource, KvLayerId, KvView, Rotation, Scope, Weight};

enum Pooling {
    /// Each element is a soft-max of the members', by their gates and their places in the run.
    Gated { gates: Linear, places: Weight, head_weights: Linear },
    /// The mean, turned to the first member's position.
    Mean { query_norm: Norm, rope: Rope },
}

pub struct PooledIndexer {
    size: usize,
    run: usize,
    /// The runs that are picked.
    limit: usize,
    /// Whether a query sees its own run while that is incomplete.
    sees_tail: bool,
    queries: Linear,
    keys: Linear,
    key_norm: Norm,
    pooling: Pooling,
    cache: KvLayerId,
}

impl PooledIndexer {
    fn declare(layer: &Scope<'_>, run: usize, limit: usize, width: usize) -> Result<KvLayerId> {
        ensure!((1..=limit.min(256)).contains(&run), "the indexer cannot pick {limit} keys in runs of {run}");
        layer.require_separate_seqs();
        Ok(selection::index_cache(layer, (width, None), None, Rotation::Never))
    }

    /// GLM's, whose queries come from a vector of `query_rank` elements.
    pub fn gated(layer: &Scope<'_>, query_rank: usize) -> Result<Self> {
        let (own, width, [heads, size, limit]) =
            (layer.within("indexer."), layer.hparams.n_embd, selection::sizes(layer)?);
        let (run, epsilon) =
            (layer.size("attention.indexer.kpool")?, layer.keys.or("attention.layer_norm_epsilon", 0.0)?);
        Ok(Self {
            cache: Self::declare(layer, run, limit, 3 * size)?,
            size,
            run,
            limit: limit / run,
            sees_tail: layer.keys.or("attention.indexer.kpool_select_tail", true)?,
            queries: Linear::plain(&own, "attn_q_b", [query_rank, heads * size])?,
            keys: Linear::plain(&own, "attn_k", [width, size])?,
            key_norm: NormKind::Layer(epsilon).load(&own, "k_norm", size)?,
            pooling: Pooling::Gated {
                gates: Linear::plain(layer, "indexer_compressor_gate", [width, size])?,
                places: layer.weight("indexer_compressor_ape.weight", [size, run])?,
                head_weights: Linear::plain(&own, "proj", [width, heads])?,
            },
        })
    }

    /// Qwen's.
    pub fn averaging(layer: &Scope<'_>, norm: NormKind, rope: Rope, run: usize) -> Result<Self> {
        let (own, width, [heads, size, limit]) =
            (layer.within("indexer."), layer.hparams.n_embd, selection::sizes(layer)?);
        Ok(Self {
            cache: Self::declare(layer, run, limit, 2 * size)?,
            size,
            run,
            limit: limit / run,
            sees_tail: true,
            queries: Linear::plain(&own, "q_proj", [width, heads * size])?,
            keys: Linear::plain(&own, "k_proj", [width, size])?,
            key_norm: norm.load(&own, "k_norm", size)?,
            pooling: Pooling::Mean { query_norm: norm.load(&own, "q_norm", size)?, rope },
        })
    }

    /// Fills the entries' cells, and returns the pooled keys of all cells.
    fn pool<'g>(&self, pass: &GraphBuilder<'g>, view: &KvView<'_>, x: Tensor<'g>) -> Tensor<'g> {
        let (&Self { size, run, .. }, cache, n) = (self, view.cache, x.dim(1));
        let keys = self.keys.forward(pass, x);
        let ingredients = match &self.pooling {
            Pooling::Gated { gates, .. } => self.key_norm.forward(pass, keys).concat(gates.forward(pass, x), 0),
            Pooling::Mean { .. } => keys,
        };
        let [width, n_cells, n_streams, _] = view.keys.shape();
        let all = pass.graph.import(view.keys).reshape([width, n_cells * n_streams]);
        let ([kept, pooled], cells) = (all.split([width - size, size]), view.cells(pass, n_cells));
        kept.set_rows(ingredients, cells).emit();

        let member = move |step: &InputSource<'_>, entry: usize, at: usize| {
            let entry = &step.ubatch.tokens[entry];
            let history = step.memory.history(cache, entry.seq_id());
            let rank = (history.rank(entry.position()) + 1 + at).saturating_sub(run);
            (history.stream_start as i32 + history.cells[rank] as i32, history.positions[rank])
        };
        let members = pass.input("inp_pool_members", [run * n], move |step, out| {
            (0..).zip(out).for_each(|(at, out)| *out = member(step, at / run, at % run).0);
        });
        let members = kept.get_rows(members).unflatten(1, run);
        let new = match &self.pooling {
            Pooling::Gated { places, .. } => {
                let [keys, gates] = members.split([size; 2]);
                super::summaries::soft_sum(keys, gates + pass.weight(*places))
            }
            Pooling::Mean { rope, .. } => {
                let starts = pass.input("inp_pool_starts", [4 * n], move |step, out| {
                    for (at, out) in out.iter_mut().enumerate() {
                        let (_, first) = member(step, at % n, 0);
                        *out = [first.pos, first.y, first.x, first.pos][at / n];
                    }
                });
                let mean = self.key_norm.forward(pass, super::stream_mean(members.flatten_rows(), run));
                rope.rotate(pass, mean.unflatten(0, size), starts).flatten_rows()
            }
        };
        pooled.set_rows(new, cells).emit();
        pooled
    }
}

impl Selector for PooledIndexer {
    fn select<'g>(&self, pass: &GraphBuilder<'g>, x: Tensor<'g>, latent: Tensor<'g>) {
        let Some(view) = pass.host.kv_layer(self.cache) else { return };
        let (&Self { size, run, limit, sees_tail, .. }, pooled) = (self, self.pool(pass, &view, x));
        let q = self.queries.forward(pass, latent).unflatten(0, size);
        let (q, weights) = match &self.pooling {
            Pooling::Gated { head_weights, .. } => {
                (q, head_weights.forward(pass, x) * ((size * q.dim(1)) as f32).sqrt().recip())
            }
            Pooling::Mean { query_norm, rope } => (
                (*query_norm, *rope).forward(pass, q),
                pass.graph.filled([q.dim(1), q.dim(2)], (size as f32).sqrt().recip()),
            ),
        };
        for &span in &pass.key.spans[view.cache] {
            let (runs, n_runs, group) = (Runs { cache: view.cache, span, run }, span.n_kv / run + 1, span.queries);
            let picked = (n_runs > limit + 1 || !sees_tail).then(|| {
                let keys = pooled.get_rows(runs.cells(pass, n_runs, move |at| (at + 1) * run - 1));
                let complete = runs.by_rank(pass, "inp_complete_runs", n_runs, move |rank, row| {
                    row.fill(f16::NEG_INFINITY);
                    row[..(rank + 1) / run].fill(f16::ZERO);
                });
                let tail = runs.by_rank(pass, "inp_tail_run", n_runs, move |rank, row| {
                    row.fill(f32::NEG_INFINITY);
                    row[(rank + 1) / run] = 0.0;
                });
                let weights = in_group(weights, group, 1).reshape([q.dim(1), group.n_seq_tokens, 1, group.n_seqs]);
                let scores = in_group(q, group, 2).lightning_indexer(
                    keys.reshape([size, 1, n_runs, group.n_seqs]),
                    weights,
                    complete,
                );
                let picked = open(tail.cont(), scores.top_k(limit.min(n_runs)));
                runs.widen(pass, if sees_tail { picked } else { picked + complete.cast(picked.ty()) })
            });
            selection::keep(pass, view.cache, span, picked);
        }
    }
}
