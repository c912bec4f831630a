//! DeepSeek 4's far memory: one row for each run of tokens, made as soon as the run is complete.

use ggml_client::{Tensor, f16};

use super::scores::{plain_keys, rotate};
use crate::{
    BatchToken, Columns, CompressedKvLayer, CompressedKvLayerId, CompressedKvView, Compression, GraphBuilder, Rotation,
    Scope, SeqGroup, Span,
};

/// Columns come in multiples of this, so that one graph serves many tokens in a row.
const PADDING: usize = 256;

/// From two of `[size, members, runs]` to `[size, runs]`: each element is the members', weighed by a soft-max.
pub(super) fn soft_sum<'g>(values: Tensor<'g>, logits: Tensor<'g>) -> Tensor<'g> {
    (values.transpose().cont() * logits.transpose().cont().soft_max())
        .sum_rows()
        .reshape([values.dim(0), values.dim(2)])
}

#[derive(Clone, Copy)]
pub struct Summaries {
    kind: Compression,
    slot: CompressedKvLayerId,
}

/// What a node's queries may see of a layer's summaries.
pub struct Summarized<'g> {
    /// `[width, columns, 1, slices]`, as they are kept.
    pub rows: Tensor<'g>,
    /// F16.
    pub mask: Tensor<'g>,
}

impl Summaries {
    /// `kind` must be the `index`th that the model declares.
    pub fn load(layer: &Scope<'_>, (index, kind): (usize, Compression), width: usize, rotation: Rotation) -> Self {
        Self { kind, slot: layer.summary(CompressedKvLayer { layer: layer.index(), kind: index, width, rotation }) }
    }

    /// Takes in the entries' values and the logits that weigh them. `finish` makes rows from the sums and from the
    /// positions where their runs start.
    ///
    /// If a row is made from two runs, an ingredient's first half counts for the next row, and its second for its own.
    pub fn extend<'g>(
        self,
        pass: &GraphBuilder<'g>,
        ingredients: [Tensor<'g>; 2],
        finish: impl Fn(Tensor<'g>, Tensor<'g>) -> Tensor<'g>,
    ) {
        let Some(view) = pass.host.compressed_kv(self.slot) else {
            // A graph without a memory shows where the weights are used.
            let size = self.kind.state_width * self.kind.ratio / self.kind.n_sources;
            finish((ingredients[0] + ingredients[1]).narrow(0, 0, size), pass.positions()).emit();
            return;
        };
        for &group in &pass.key.groups {
            self.extend_group(pass, &view, group, ingredients, &finish);
        }
    }

    /// A graph makes as many rows as its slices could complete. One for a run that is still incomplete is made from
    /// what there is, and nothing sees it before it has been made again.
    fn extend_group<'g>(
        self,
        pass: &GraphBuilder<'g>,
        view: &CompressedKvView<'_>,
        group: SeqGroup,
        ingredients: [Tensor<'g>; 2],
        finish: &dyn Fn(Tensor<'g>, Tensor<'g>) -> Tensor<'g>,
    ) {
        let (
            Compression { ratio: run, n_sources: reach, state_width: width },
            SeqGroup { n_seqs: slices, n_seq_tokens: len, .. },
        ) = (self.kind, group);
        let (n_rows, ring, room) = (len.div_ceil(run), view.compressor_states[0].shape()[1], view.rows.shape()[1]);
        let input = |name: &str, count, value: Box<dyn Fn(usize, usize, usize) -> usize + Send>| {
            pass.per_seq(
                format_args!("inp_{name}_{run}_{reach}"),
                group,
                count,
                move |_, entries: &[BatchToken], out| {
                    let (sequence, start) = (entries[0].seq_id(), entries[0].positions[0] as usize);
                    (0..).zip(out).for_each(|(at, out)| *out = value(sequence, start, at) as i32);
                },
            )
        };
        // Positions here count from `reach` before the sequence's start.
        let member = move |start: usize, at: usize| (start / run + at / reach + 1) * run + at % reach;
        let earlier = input(
            "earlier",
            reach,
            Box::new(move |sequence, start, at| sequence * ring + (start + at + ring - reach) % ring),
        );
        let members = input(
            "members",
            n_rows * reach,
            Box::new(move |_, start, at| match member(start, at) {
                before_start if before_start < reach => reach,
                position => (position - start).min(reach + len - 1),
            }),
        );
        let n_kept = len.min(ring);
        let kept = input(
            "kept",
            n_kept,
            Box::new(move |sequence, start, at| sequence * ring + (start + len - n_kept + at) % ring),
        );
        let [values, logits] = [0, 1].map(|part| {
            let table = pass.graph.import(view.compressor_states[part]);
            let (table, own) =
                (table.reshape([width, table.n_elements() / width]), super::in_group(ingredients[part], group, 1));
            let all = table.get_rows(earlier).unflatten(1, reach).concat(own, 1).emit();
            table.set_rows(own.narrow(1, len - n_kept, n_kept).reshape([width, n_kept * slices]), kept).emit();
            let gathered =
                all.get_rows(members.reshape([n_rows * reach, slices])).reshape([width, reach, n_rows * slices]);
            let half = |which: usize| gathered.narrow(0, which * width / 2, width / 2).narrow(1, which * run, run);
            if reach > run { half(0).concat(half(1), 1) } else { gathered }
        });
        let exists = || {
            pass.per_seq(format_args!("inp_exists_{run}_{reach}"), group, n_rows * reach, move |_, entries, out| {
                let start = entries[0].positions[0] as usize;
                (0..)
                    .zip(out)
                    .for_each(|(at, out)| *out = if member(start, at) < reach { f32::NEG_INFINITY } else { 0.0 });
            })
        };
        let logits = if reach > run { logits + exists().reshape([1, reach, n_rows * slices]) } else { logits };
        let starts = input("starts", n_rows, Box::new(move |_, start, at| (start / run + at) * run));
        let targets = input("targets", n_rows, Box::new(move |sequence, start, at| sequence * room + start / run + at));
        let (rows, table) =
            (rotate(pass, finish(soft_sum(values, logits), starts), view.rotation), pass.graph.import(view.rows));
        table.reshape([table.dim(0), room * table.dim(2)]).set_rows(rows, targets).emit();
    }

    /// `span` is one of the cache with a window.
    pub fn read<'g>(self, pass: &GraphBuilder<'g>, span: Span) -> Summarized<'g> {
        let group = span.queries;
        // The cache without a window has the same nodes, and every token.
        let whole = pass.key.spans[0].iter().find(|it| it.queries == group);
        let (Some(view), Some(&Span { columns: Columns::Cells { stream }, n_kv: n_tokens, .. })) =
            (pass.host.compressed_kv(self.slot), whole)
        else {
            pass.graph.fail("summaries are read by sequence")
        };
        let run = self.kind.ratio;
        let table = pass.graph.import(view.rows);
        let n_columns = n_tokens.div_ceil(run).next_multiple_of(PADDING).min(table.dim(1));
        let mask = pass.per_seq(
            format_args!("inp_summary_mask_{run}"),
            group,
            n_columns * group.n_seq_tokens,
            move |_, entries, out| {
                out.fill(f16::NEG_INFINITY);
                for (query, row) in entries.iter().zip(out.chunks_exact_mut(n_columns)) {
                    row[..n_columns.min((query.positions[0] as usize + 1) / run)].fill(f16::ZERO);
                }
            },
        );
        let rows = table.narrow(1, 0, n_columns).narrow(2, stream, group.n_seqs).permute([0, 1, 3, 2]);
        Summarized { rows, mask: mask.reshape([n_columns, group.n_seq_tokens, 1, group.n_seqs]) }
    }

    pub fn are_kept(self, pass: &GraphBuilder<'_>) -> bool {
        pass.host.compressed_kv(self.slot).is_some()
    }

    /// Rotates as the rows were.
    pub fn rotate<'g>(self, pass: &GraphBuilder<'g>, x: Tensor<'g>) -> Tensor<'g> {
        rotate(pass, x, pass.host.compressed_kv(self.slot).and_then(|view| view.rotation))
    }

    /// Rows, or parts of them, neither quantized nor rotated.
    pub fn plain<'g>(self, pass: &GraphBuilder<'g>, rows: Tensor<'g>) -> Tensor<'g> {
        plain_keys(pass, rows, pass.host.compressed_kv(self.slot).and_then(|view| view.rotation))
    }
}
