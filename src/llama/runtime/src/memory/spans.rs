//! Deciding which cells each attention node of a micro-batch reads.

use llama_models::{BatchToken, Columns, SeqGroup, Span, Ubatch};

use super::cells::Cells;

/// Columns come in multiples of this, so that one graph serves so many tokens in a row.
pub const PADDING: usize = 256;

/// What a context's attention nodes can read.
#[derive(Clone, Copy, Default)]
pub struct SpanRules {
    /// Attention can take a list of rows.
    pub listable: bool,
    /// Sequences in one stream get a node each.
    pub sequences_apart: bool,
    /// The graph copies a window's keys together by a list, so it always gets one.
    pub gathers_window: bool,
}

impl Cells {
    /// The node of one slice that sees a full stream.
    pub fn widest_span(&self, queries: SeqGroup, columns: Columns, rules: SpanRules) -> Span {
        match self.window.filter(|_| rules.gathers_window) {
            Some(window) => {
                // A list starts with up to `PADDING` empty columns.
                let n_keys = self.capacity.min(window.size() + queries.n_seq_tokens);
                Span { queries, columns: Columns::Listed, n_kv: n_keys.next_multiple_of(PADDING) + PADDING }
            }
            None => Span { queries, columns, n_kv: self.capacity },
        }
    }

    /// The micro-batch must have its cells already.
    pub fn spans(&self, batch: &Ubatch, rules: SpanRules) -> Vec<Span> {
        let SpanRules { listable, sequences_apart, gathers_window } = rules;
        if !listable && !sequences_apart && !gathers_window && self.n_streams() == 1 {
            let queries = SeqGroup { first: 0, n_seqs: 1, n_seq_tokens: batch.tokens.len() };
            let n_columns = self.stream(0).len().max(1).next_multiple_of(PADDING);
            return vec![Span { queries, columns: Columns::Cells { stream: 0 }, n_kv: n_columns }];
        }
        let mut spans = Vec::new();
        for &group in &batch.groups {
            let leaders: Vec<&BatchToken> = group.seq_ranges().map(|slice| &batch.tokens[slice.start]).collect();
            let adjacent =
                |a: &&BatchToken, b: &&BatchToken| self.stream_of(a.seq_id()) + 1 == self.stream_of(b.seq_id());
            let in_place = leaders.is_sorted_by(adjacent) && leaders.iter().all(|leader| self.lies_as_listed(leader));
            if listable && !in_place {
                let longest = leaders.iter().map(|leader| self.list_len(leader)).max().unwrap_or(0);
                spans.push(Span {
                    queries: group,
                    columns: Columns::Listed,
                    n_kv: longest.max(1).next_multiple_of(PADDING),
                });
                continue;
            }
            let mut first = group.first;
            for run in leaders.chunk_by(adjacent) {
                let queries = SeqGroup { first, n_seqs: run.len(), ..group };
                let (columns, longest) = if gathers_window && self.window.is_some() {
                    (Columns::Listed, run.iter().map(|leader| self.list_len(leader)).max())
                } else {
                    let stream = self.stream_of(run[0].seq_id());
                    (Columns::Cells { stream }, run.iter().map(|leader| self.extent(leader.seq_id())).max())
                };
                spans.push(Span { queries, columns, n_kv: longest.unwrap_or(0).max(1).next_multiple_of(PADDING) });
                first += queries.n_tokens();
            }
        }
        spans
    }

    /// Whether each key that a slice sees lies in the column that a list would give it.
    fn lies_as_listed(&self, leader: &BatchToken) -> bool {
        let history = self.history(leader.seq_id());
        let (skipped, lead) = history.listing(self.window, leader.positions[0]);
        history.is_contiguous && skipped == lead
    }

    fn list_len(&self, leader: &BatchToken) -> usize {
        let history = self.history(leader.seq_id());
        let (skipped, lead) = history.listing(self.window, leader.positions[0]);
        lead + history.cells.len() - skipped
    }

    /// The first cells of its stream, which hold all of a sequence.
    fn extent(&self, sequence: usize) -> usize {
        let history = self.history(sequence);
        if history.is_contiguous { history.cells.len() } else { self.stream(self.stream_of(sequence)).len() }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::batch::tests::batch_of;

    fn columns(n_streams: usize, sequences: &[i32], listable: bool) -> Vec<(Columns, usize)> {
        let entries: Vec<_> = sequences.chunks(1).map(|sequence| (sequence, 0)).collect();
        let (batch, mut cells) =
            (batch_of(&entries).split(8, false).unwrap().remove(0), Cells::new(256, n_streams, None));
        batch.tokens.iter().for_each(|entry| _ = cells.insert(entry.into()));
        cells
            .spans(&batch, SpanRules { listable, ..SpanRules::default() })
            .iter()
            .map(|span| (span.columns, span.queries.n_seqs))
            .collect()
    }

    #[test]
    fn cells_are_listed_only_when_they_do_not_lie_in_order() {
        let stream = |stream| Columns::Cells { stream };
        assert_eq!(columns(1, &[2], true), [(stream(0), 1)]);
        assert_eq!(columns(1, &[0, 1], true), [(Columns::Listed, 2)]);
        assert_eq!(columns(1, &[0, 1], false), [(stream(0), 1)]);
        assert_eq!(columns(4, &[2, 1], true), [(stream(1), 2)]);
        assert_eq!(columns(4, &[0, 2, 3], true), [(Columns::Listed, 3)]);
        assert_eq!(columns(4, &[0, 2, 3], false), [(stream(0), 1), (stream(2), 2)]);
    }
}
