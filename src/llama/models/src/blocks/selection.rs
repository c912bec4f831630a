//! What the kinds of sparse attention share: making a mask from the keys that were picked.

use anyhow::Result;
use ggml_client::{Element, Graph, Tensor, Type};

use super::Rope;
use super::masks::Sight;
use crate::{Columns, GraphBuilder, History, KvLayer, KvLayerId, KvView, Rotation, Scope, Span};

/// Picks the keys that each query may see, in this layer and in later ones that have no selector.
pub trait Selector: Send + Sync {
    /// `latent` is the vector that the layer's queries come from.
    fn select<'g>(&self, pass: &GraphBuilder<'g>, x: Tensor<'g>, latent: Tensor<'g>);
}

/// The name of the mask that was last made for a node's queries.
pub(super) fn name(span: Span) -> String {
    format!("the selection for {}", span.queries.first)
}

/// An indexer's head count, head size, and the keys that it picks.
pub(super) fn sizes(layer: &Scope<'_>) -> Result<[usize; 3]> {
    let [heads, size, limit] =
        ["head_count", "key_length", "top_k"].map(|key| layer.size(&format!("attention.indexer.{key}")));
    Ok([heads?, size?, limit?])
}

/// Declares the cache of an indexer's keys.
pub(super) fn index_cache(
    layer: &Scope<'_>,
    sizes: (usize, Option<usize>),
    rope: Option<Rope>,
    rotation: Rotation,
) -> KvLayerId {
    let (key_size, value_size) = sizes;
    layer.cache(KvLayer {
        layer: layer.index(),
        is_swa: false,
        is_indexer: true,
        rotation,
        n_head_kv: 1,
        head_dim_k: key_size,
        head_dim_v: value_size,
        rope,
    })
}

/// A mask that shows nothing.
pub fn closed(graph: &Graph, shape: [usize; 4]) -> Tensor<'_> {
    graph.filled(shape, f32::NEG_INFINITY)
}

/// Overwrites an F32 mask with zeros in the columns that each of its rows has picked.
pub fn open<'g>(mask: Tensor<'g>, picks: Tensor<'g>) -> Tensor<'g> {
    let (count, rows) = (picks.dim(0), mask.n_elements() / mask.dim(0));
    let zeros = mask.graph().filled([1, count, rows], 0.0);
    mask.reshape([1, mask.dim(0), rows]).set_rows(zeros, picks.reshape([count, rows])).reshape(mask.shape())
}

/// Makes what a node's queries would see, less what `picked` closes, the mask for selective attention.
pub(super) fn keep<'g>(pass: &GraphBuilder<'g>, cache: usize, span: Span, picked: Option<Tensor<'g>>) {
    let (sight, half) = (Sight::new(pass, span, Some(cache), None), pass.options.flash_attention);
    let mask = picked.map_or_else(|| sight.mask(pass, half, false), |picked| picked + sight.mask(pass, false, false));
    pass.remember(name(span), mask.cast(if half { Type::F16 } else { Type::F32 }));
}

/// A node whose slices each have one sequence, with that sequence's keys in order and in runs of `run`.
#[derive(Clone, Copy)]
pub(super) struct Runs {
    pub cache: usize,
    pub span: Span,
    pub run: usize,
}

impl Runs {
    /// `[len * slices]`: for each slice, the cells of so many keys, counting through all streams.
    pub fn cells<'g>(
        self,
        pass: &GraphBuilder<'g>,
        len: usize,
        rank: impl Fn(usize) -> usize + Send + 'static,
    ) -> Tensor<'g> {
        pass.per_seq("inp_ranked_cells", self.span.queries, len, move |step, entries, out| {
            let History { cells, stream_start, .. } = step.memory.history(self.cache, entries[0].seq_id());
            (0..)
                .zip(out)
                .for_each(|(at, out)| *out = stream_start as i32 + cells[rank(at).min(cells.len() - 1)] as i32);
        })
    }

    /// `[size, 1, len, slices]`: the first keys of each slice.
    pub fn keys<'g>(self, pass: &GraphBuilder<'g>, view: &KvView<'_>, len: usize) -> Tensor<'g> {
        let all = pass.graph.import(view.keys);
        let (size, cells) = (all.dim(0), self.cells(pass, len, |rank| rank));
        all.reshape([size, all.n_elements() / size]).get_rows(cells).reshape([size, 1, len, self.span.queries.n_seqs])
    }

    /// `[len, queries, 1, slices]`, where each row is a function of its query's rank.
    pub fn by_rank<'g, T: Element>(
        self,
        pass: &GraphBuilder<'g>,
        name: &str,
        len: usize,
        fill: impl Fn(usize, &mut [T]) + Send + 'static,
    ) -> Tensor<'g> {
        let group = self.span.queries;
        let rows = pass.per_seq(name, group, len * group.n_seq_tokens, move |step, entries, out| {
            let history = step.memory.history(self.cache, entries[0].seq_id());
            entries
                .iter()
                .zip(out.chunks_exact_mut(len))
                .for_each(|(query, row)| fill(history.rank(query.position()), row));
        });
        rows.reshape([len, group.n_seq_tokens, 1, group.n_seqs])
    }

    /// From a mask `[runs, queries, heads, slices]` to the one with a column for each key.
    pub fn widen<'g>(self, pass: &GraphBuilder<'g>, mask: Tensor<'g>) -> Tensor<'g> {
        let ([n_runs, queries, heads, slices], n_columns) = (mask.shape(), self.span.n_kv);
        let runs = pass.per_seq("inp_run_of_cell", self.span.queries, n_columns, move |step, entries, out| {
            out.fill(0);
            for (rank, &cell) in step.memory.history(self.cache, entries[0].seq_id()).cells.iter().enumerate() {
                let column = if self.span.columns == Columns::Listed { rank } else { cell as usize };
                out[column] = (rank / self.run) as i32;
            }
        });
        let by_run = mask.reshape([n_runs, queries * heads, slices]).transpose().cont();
        by_run.get_rows(runs.reshape([n_columns, slices])).transpose().reshape([n_columns, queries, heads, slices])
    }
}
