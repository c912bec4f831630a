//! What the kinds of sparse attention share: making a mask from the keys that an indexer picked.

use anyhow::Result;
use ggml_client::{Element, Graph, Tensor, Type};

use super::Rope;
use super::masks::MaskSpec;
use crate::{Columns, GraphBuilder, History, KvLayer, KvLayerId, KvView, Rotation, Scope, SeqGroup, Span, TensorKey};

/// Picks the keys that each query may see, in this layer and in later ones that have no indexer.
pub trait Indexer: Send + Sync {
    /// `q_latent` is what the layer's queries are projected from.
    fn select<'g>(&self, builder: &GraphBuilder<'g>, x: Tensor<'g>, q_latent: Tensor<'g>);
}

/// The mask that an indexer last made for a group's queries.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct SparseMask(pub SeqGroup);

impl TensorKey for SparseMask {}

/// An indexer's head count, head size, and the keys that it picks.
pub(super) fn sizes(layer: &Scope<'_>) -> Result<[usize; 3]> {
    let [n_head, head_dim, top_k] =
        ["head_count", "key_length", "top_k"].map(|key| layer.size(&format!("attention.indexer.{key}")));
    Ok([n_head?, head_dim?, top_k?])
}

/// Declares the KV cache of an indexer's keys.
pub(super) fn index_cache(
    layer: &Scope<'_>,
    head_dim_k: usize,
    head_dim_v: Option<usize>,
    rope: Option<Rope>,
    rotation: Rotation,
) -> KvLayerId {
    layer.kv_layer(KvLayer {
        layer: layer.index(),
        is_swa: false,
        is_indexer: true,
        rotation,
        n_head_kv: 1,
        head_dim_k,
        head_dim_v,
        rope,
    })
}

/// A mask that hides every key.
pub fn masked_all(graph: &Graph, shape: [usize; 4]) -> Tensor<'_> {
    graph.filled(shape, f32::NEG_INFINITY)
}

/// Overwrites an f32 mask with zeros in the columns that each of its rows has picked.
pub fn unmask<'g>(mask: Tensor<'g>, picks: Tensor<'g>) -> Tensor<'g> {
    let count = picks.dim(0);
    let rows = mask.n_elements() / mask.dim(0);
    let zeros = mask.graph().filled([1, count, rows], 0.0);
    mask.reshape([1, mask.dim(0), rows]).set_rows(zeros, picks.reshape([count, rows])).reshape(mask.shape())
}

/// Saves a node's mask for sparse attention: its usual mask, less what `picked` hides.
pub(super) fn keep<'g>(builder: &GraphBuilder<'g>, cache: usize, span: Span, picked: Option<Tensor<'g>>) {
    let mask_spec = MaskSpec::new(builder, span, Some(cache), None);
    let is_f16 = builder.options.flash_attention;
    let mask = picked.map_or_else(
        || mask_spec.mask(builder, is_f16, false),
        |picked| picked + mask_spec.mask(builder, false, false),
    );
    builder.save(SparseMask(span.queries), mask.cast(if is_f16 { Type::F16 } else { Type::F32 }));
}

/// Each sequence's keys in order, in blocks of `block_size`. The node must keep its sequences apart.
#[derive(Clone, Copy)]
pub(super) struct KeyBlocks {
    pub cache: usize,
    pub span: Span,
    pub block_size: usize,
}

impl KeyBlocks {
    /// `[len * n_seqs]`: for each sequence, the cells of so many keys, counting through all streams.
    pub fn cells<'g>(
        self,
        builder: &GraphBuilder<'g>,
        len: usize,
        rank: impl Fn(usize) -> usize + Send + 'static,
    ) -> Tensor<'g> {
        builder.per_seq("inp_ranked_cells", self.span.queries, len, move |source, tokens, out| {
            let History { cells, stream_start, .. } = source.memory.history(self.cache, tokens[0].seq_id());
            for (at, out) in (0..).zip(out) {
                *out = stream_start as i32 + cells[rank(at).min(cells.len() - 1)] as i32;
            }
        })
    }

    /// `[head_dim, 1, len, n_seqs]`: the first keys of each sequence.
    pub fn keys<'g>(self, builder: &GraphBuilder<'g>, view: &KvView<'_>, len: usize) -> Tensor<'g> {
        let all = builder.graph.import(view.keys);
        let head_dim = all.dim(0);
        let cells = self.cells(builder, len, |rank| rank);
        all.reshape([head_dim, all.n_elements() / head_dim]).get_rows(cells).reshape([
            head_dim,
            1,
            len,
            self.span.queries.n_seqs,
        ])
    }

    /// `[len, n_seq_tokens, 1, n_seqs]`, where each row is a function of its query's rank.
    pub fn by_rank<'g, T: Element>(
        self,
        builder: &GraphBuilder<'g>,
        name: &str,
        len: usize,
        fill: impl Fn(usize, &mut [T]) + Send + 'static,
    ) -> Tensor<'g> {
        let group = self.span.queries;
        let rows = builder.per_seq(name, group, len * group.n_seq_tokens, move |source, tokens, out| {
            let history = source.memory.history(self.cache, tokens[0].seq_id());
            for (query, row) in tokens.iter().zip(out.chunks_exact_mut(len)) {
                fill(history.rank(query.position()), row);
            }
        });
        rows.reshape([len, group.n_seq_tokens, 1, group.n_seqs])
    }

    /// From a mask `[n_blocks, n_seq_tokens, n_head, n_seqs]` to the one with a column for each key.
    pub fn widen<'g>(self, builder: &GraphBuilder<'g>, mask: Tensor<'g>) -> Tensor<'g> {
        let [n_blocks, n_seq_tokens, n_head, n_seqs] = mask.shape();
        let n_kv = self.span.n_kv;
        let blocks = builder.per_seq("inp_run_of_cell", self.span.queries, n_kv, move |source, tokens, out| {
            out.fill(0);
            for (rank, &cell) in source.memory.history(self.cache, tokens[0].seq_id()).cells.iter().enumerate() {
                let column = if self.span.columns == Columns::Listed { rank } else { cell as usize };
                out[column] = (rank / self.block_size) as i32;
            }
        });
        let by_block = mask.reshape([n_blocks, n_seq_tokens * n_head, n_seqs]).transpose().cont();
        by_block.get_rows(blocks.reshape([n_kv, n_seqs])).transpose().reshape([n_kv, n_seq_tokens, n_head, n_seqs])
    }
}
