//! Deciding which KV cells each attention node of a ubatch reads.

use llama_models::{BatchToken, Columns, SeqGroup, Span, Ubatch};

use super::cells::KvCells;

/// n_kv is padded to a multiple of this, so that one graph can be reused for so many tokens in a row.
pub const PADDING: usize = 256;

/// What a context's attention nodes can read.
#[derive(Clone, Copy, Default)]
pub struct SpanRules {
    /// Attention can take a list of cells.
    pub can_list_cells: bool,
    /// Sequences in one stream get a node each.
    pub separate_seqs: bool,
    /// The graph gathers the keys in the sliding window by a list, so it always gets one.
    pub gathers_swa_keys: bool,
}

impl KvCells {
    /// The node of one sequence that sees a full stream.
    pub fn worst_case_span(&self, queries: SeqGroup, columns: Columns, rules: SpanRules) -> Span {
        match self.swa {
            Some(swa) if rules.gathers_swa_keys => {
                // A list starts with up to `PADDING` empty columns.
                let n_keys = self.size.min(swa.size() + queries.n_seq_tokens);
                Span { queries, columns: Columns::Listed, n_kv: n_keys.next_multiple_of(PADDING) + PADDING }
            }
            _ => Span { queries, columns, n_kv: self.size },
        }
    }

    /// The ubatch must have its cells already.
    pub fn spans(&self, ubatch: &Ubatch, rules: SpanRules) -> Vec<Span> {
        let SpanRules { can_list_cells, separate_seqs, gathers_swa_keys } = rules;
        if !can_list_cells && !separate_seqs && !gathers_swa_keys && self.n_streams() == 1 {
            let queries = SeqGroup { first: 0, n_seqs: 1, n_seq_tokens: ubatch.tokens.len() };
            let n_kv = self.stream(0).len().max(1).next_multiple_of(PADDING);
            return vec![Span { queries, columns: Columns::Cells { stream: 0 }, n_kv }];
        }
        let mut spans = Vec::new();
        for &group in &ubatch.groups {
            let first_tokens: Vec<&BatchToken> = group.seq_ranges().map(|range| &ubatch.tokens[range.start]).collect();
            let adjacent =
                |a: &&BatchToken, b: &&BatchToken| self.stream_of(a.seq_id()) + 1 == self.stream_of(b.seq_id());
            let in_place = first_tokens.is_sorted_by(adjacent)
                && first_tokens.iter().all(|first_token| self.is_in_list_order(first_token));
            if can_list_cells && !in_place {
                let longest = first_tokens.iter().map(|first_token| self.list_len(first_token)).max().unwrap_or(0);
                spans.push(Span {
                    queries: group,
                    columns: Columns::Listed,
                    n_kv: longest.max(1).next_multiple_of(PADDING),
                });
                continue;
            }
            let mut first = group.first;
            for run in first_tokens.chunk_by(adjacent) {
                let queries = SeqGroup { first, n_seqs: run.len(), ..group };
                let (columns, longest) = if gathers_swa_keys && self.swa.is_some() {
                    (Columns::Listed, run.iter().map(|first_token| self.list_len(first_token)).max())
                } else {
                    let stream = self.stream_of(run[0].seq_id());
                    (
                        Columns::Cells { stream },
                        run.iter().map(|first_token| self.n_cells_spanned(first_token.seq_id())).max(),
                    )
                };
                spans.push(Span { queries, columns, n_kv: longest.unwrap_or(0).max(1).next_multiple_of(PADDING) });
                first += queries.n_tokens();
            }
        }
        spans
    }

    /// Whether each key that a sequence sees lies in the column that a list would give it.
    fn is_in_list_order(&self, first_token: &BatchToken) -> bool {
        let history = self.history(first_token.seq_id());
        let (skipped, n_padding) = history.listing(self.swa, first_token.positions[0]);
        history.is_contiguous && skipped == n_padding
    }

    fn list_len(&self, first_token: &BatchToken) -> usize {
        let history = self.history(first_token.seq_id());
        let (skipped, n_padding) = history.listing(self.swa, first_token.positions[0]);
        n_padding + history.cells.len() - skipped
    }

    /// How many of its stream's first cells it takes to hold all of a sequence.
    fn n_cells_spanned(&self, seq_id: usize) -> usize {
        let history = self.history(seq_id);
        if history.is_contiguous { history.cells.len() } else { self.stream(self.stream_of(seq_id)).len() }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::batch::tests::batch_of;

    fn columns(n_streams: usize, seq_ids: &[i32], can_list_cells: bool) -> Vec<(Columns, usize)> {
        let tokens: Vec<_> = seq_ids.chunks(1).map(|seq_id| (seq_id, 0)).collect();
        let ubatch = batch_of(&tokens).split(8, false).unwrap().remove(0);
        let mut cells = KvCells::new(256, n_streams, None);
        for token in &ubatch.tokens {
            cells.insert(token.into());
        }
        cells
            .spans(&ubatch, SpanRules { can_list_cells, ..SpanRules::default() })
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
