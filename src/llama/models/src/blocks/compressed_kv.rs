//! DeepSeek V4's compressed KV: one row for each block of `ratio` tokens, made as soon as the block is complete.

use ggml_client::{Tensor, f16};

use super::in_group;
use super::sdpa::{hadamard_rotate, plain_keys};
use crate::{
    BatchToken, Columns, CompressedKvLayer, CompressedKvLayerId, CompressedKvView, Compression, GraphBuilder, Rotation,
    Scope, SeqGroup, Span,
};

/// Columns come in multiples of this, so that one graph serves many tokens in a row.
const PADDING: usize = 256;

/// From values and logits, both `[size, members, n_blocks]`, to `[size, n_blocks]`: each element is the sum of the
/// members' values, weighted by a softmax of their logits.
pub(super) fn softmax_sum<'g>(values: Tensor<'g>, logits: Tensor<'g>) -> Tensor<'g> {
    (values.transpose().cont() * logits.transpose().cont().soft_max())
        .sum_rows()
        .reshape([values.dim(0), values.dim(2)])
}

#[derive(Clone, Copy)]
pub struct CompressedKv {
    kind: Compression,
    slot: CompressedKvLayerId,
}

/// What a node's queries may see of a layer's compressed KV.
pub struct CompressedRows<'g> {
    /// `[width, n_kv, 1, n_seqs]`, as they are stored.
    pub rows: Tensor<'g>,
    /// f16.
    pub mask: Tensor<'g>,
}

impl CompressedKv {
    /// `kind` must be the `index`th that the model declares.
    pub fn load(layer: &Scope<'_>, (index, kind): (usize, Compression), width: usize, rotation: Rotation) -> Self {
        Self {
            kind,
            slot: layer.compressed_kv(CompressedKvLayer { layer: layer.index(), kind: index, width, rotation }),
        }
    }

    /// Compresses the tokens' values, weighted by their logits. `finish` makes rows from the sums and from the
    /// positions where their blocks start.
    ///
    /// If a row is made from two blocks, the first half of a token's input counts for the next row, and the second for
    /// its own.
    pub fn extend<'g>(
        self,
        builder: &GraphBuilder<'g>,
        inputs: [Tensor<'g>; 2],
        finish: impl Fn(Tensor<'g>, Tensor<'g>) -> Tensor<'g>,
    ) {
        let Some(view) = builder.host.compressed_kv(self.slot) else {
            // A graph without a KV cache only shows where the weights are used.
            let size = self.kind.state_width * self.kind.ratio / self.kind.n_sources;
            finish((inputs[0] + inputs[1]).narrow(0, 0, size), builder.positions()).emit();
            return;
        };
        for &group in &builder.key.groups {
            self.extend_group(builder, &view, group, inputs, &finish);
        }
    }

    /// A graph makes as many rows as its sequences could complete. One for an incomplete block is made from what there
    /// is, and nothing sees it before it has been made again.
    fn extend_group<'g>(
        self,
        builder: &GraphBuilder<'g>,
        view: &CompressedKvView<'_>,
        group: SeqGroup,
        inputs: [Tensor<'g>; 2],
        finish: &dyn Fn(Tensor<'g>, Tensor<'g>) -> Tensor<'g>,
    ) {
        let Compression { ratio, n_sources, state_width: width } = self.kind;
        let SeqGroup { n_seqs, n_seq_tokens, .. } = group;
        let n_rows = n_seq_tokens.div_ceil(ratio);
        let ring = view.compressor_states[0].shape()[1];
        let n_rows_seq = view.rows.shape()[1];
        let input = |name: &str, count, value: Box<dyn Fn(usize, usize, usize) -> usize + Send>| {
            builder.per_seq(
                format_args!("inp_{name}_{ratio}_{n_sources}"),
                group,
                count,
                move |_, tokens: &[BatchToken], out| {
                    let seq_id = tokens[0].seq_id();
                    let start = tokens[0].positions[0] as usize;
                    for (at, out) in (0..).zip(out) {
                        *out = value(seq_id, start, at) as i32;
                    }
                },
            )
        };
        // Positions here count from `n_sources` before the sequence's start.
        let member = move |start: usize, at: usize| (start / ratio + at / n_sources + 1) * ratio + at % n_sources;
        let earlier = input(
            "earlier",
            n_sources,
            Box::new(move |seq_id, start, at| seq_id * ring + (start + at + ring - n_sources) % ring),
        );
        let members = input(
            "members",
            n_rows * n_sources,
            Box::new(move |_, start, at| match member(start, at) {
                before_start if before_start < n_sources => n_sources,
                position => (position - start).min(n_sources + n_seq_tokens - 1),
            }),
        );
        let n_kept = n_seq_tokens.min(ring);
        let kept = input(
            "kept",
            n_kept,
            Box::new(move |seq_id, start, at| seq_id * ring + (start + n_seq_tokens - n_kept + at) % ring),
        );
        let [values, logits] = [0, 1].map(|part| {
            let table = builder.graph.import(view.compressor_states[part]);
            let table = table.reshape([width, table.n_elements() / width]);
            let own = in_group(inputs[part], group, 1);
            let all = table.get_rows(earlier).unflatten(1, n_sources).concat(own, 1).emit();
            table.set_rows(own.narrow(1, n_seq_tokens - n_kept, n_kept).reshape([width, n_kept * n_seqs]), kept).emit();
            let gathered = all.get_rows(members.reshape([n_rows * n_sources, n_seqs])).reshape([
                width,
                n_sources,
                n_rows * n_seqs,
            ]);
            let half = |which: usize| gathered.narrow(0, which * width / 2, width / 2).narrow(1, which * ratio, ratio);
            if n_sources > ratio { half(0).concat(half(1), 1) } else { gathered }
        });
        let exists = || {
            builder.per_seq(
                format_args!("inp_exists_{ratio}_{n_sources}"),
                group,
                n_rows * n_sources,
                move |_, tokens, out| {
                    let start = tokens[0].positions[0] as usize;
                    for (at, out) in (0..).zip(out) {
                        *out = if member(start, at) < n_sources { f32::NEG_INFINITY } else { 0.0 };
                    }
                },
            )
        };
        let logits =
            if n_sources > ratio { logits + exists().reshape([1, n_sources, n_rows * n_seqs]) } else { logits };
        let starts = input("starts", n_rows, Box::new(move |_, start, at| (start / ratio + at) * ratio));
        let targets =
            input("targets", n_rows, Box::new(move |seq_id, start, at| seq_id * n_rows_seq + start / ratio + at));
        let rows = hadamard_rotate(builder, finish(softmax_sum(values, logits), starts), view.rotation);
        let table = builder.graph.import(view.rows);
        table.reshape([table.dim(0), n_rows_seq * table.dim(2)]).set_rows(rows, targets).emit();
    }

    /// `span` is one of the SWA cache.
    pub fn read<'g>(self, builder: &GraphBuilder<'g>, span: Span) -> CompressedRows<'g> {
        let group = span.queries;
        // The full KV cache has the same nodes, and every token.
        let whole = builder.key.spans[0].iter().find(|it| it.queries == group);
        let (Some(view), Some(&Span { columns: Columns::Cells { stream }, n_kv: n_tokens, .. })) =
            (builder.host.compressed_kv(self.slot), whole)
        else {
            builder.graph.fail("compressed KV is read by sequence")
        };
        let ratio = self.kind.ratio;
        let table = builder.graph.import(view.rows);
        let n_kv = n_tokens.div_ceil(ratio).next_multiple_of(PADDING).min(table.dim(1));
        let mask = builder.per_seq(
            format_args!("inp_summary_mask_{ratio}"),
            group,
            n_kv * group.n_seq_tokens,
            move |_, tokens, out| {
                out.fill(f16::NEG_INFINITY);
                for (query, row) in tokens.iter().zip(out.chunks_exact_mut(n_kv)) {
                    row[..n_kv.min((query.positions[0] as usize + 1) / ratio)].fill(f16::ZERO);
                }
            },
        );
        let rows = table.narrow(1, 0, n_kv).narrow(2, stream, group.n_seqs).permute([0, 1, 3, 2]);
        CompressedRows { rows, mask: mask.reshape([n_kv, group.n_seq_tokens, 1, group.n_seqs]) }
    }

    pub fn is_cached(self, builder: &GraphBuilder<'_>) -> bool {
        builder.host.compressed_kv(self.slot).is_some()
    }

    /// Applies the Hadamard rotation that the rows were stored with.
    pub fn rotate<'g>(self, builder: &GraphBuilder<'g>, x: Tensor<'g>) -> Tensor<'g> {
        hadamard_rotate(builder, x, builder.host.compressed_kv(self.slot).and_then(|view| view.rotation))
    }

    /// Rows, or parts of them, neither quantized nor rotated.
    pub fn plain<'g>(self, builder: &GraphBuilder<'g>, rows: Tensor<'g>) -> Tensor<'g> {
        plain_keys(builder, rows, builder.host.compressed_kv(self.slot).and_then(|view| view.rotation))
    }
}
