//! Splitting a batch into ubatches.

use std::ops::Range;

use anyhow::Result;
use llama_models::{BatchToken, SeqGroup, Ubatch};

use super::Batch;

impl Batch {
    /// Each ubatch is a run of the caller's entries, so outputs come out in the caller's order.
    pub(crate) fn split(&self, n_ubatch: usize, all_outputs: bool) -> Result<Vec<Ubatch>> {
        self.tokens.chunks(n_ubatch).map(|run| self.make_ubatch(run, all_outputs)).collect()
    }

    /// The same, but a ubatch also ends where sequences branch, so that each has one recurrent state to go on from.
    /// It does not end within a sequence's last few entries if there are so few that they can be rolled back.
    pub(crate) fn split_at_branches(&self, n_ubatch: usize, all_outputs: bool, n_rs_seq: usize) -> Result<Vec<Ubatch>> {
        let mut ubatches = Vec::new();
        let mut rest = &self.tokens[..];
        while !rest.is_empty() {
            let mut shared_with = vec![None; self.limits.n_seq_max];
            let keeps_sharing = |entry: &&BatchToken| {
                entry.seq_ids.iter().all(|id| *shared_with[id].get_or_insert(entry.seq_ids) == entry.seq_ids)
            };
            let mut len = rest.iter().take(n_ubatch).take_while(keeps_sharing).count();
            let like_last = |entry: &&BatchToken| entry.seq_ids == rest[len - 1].seq_ids;
            let before = rest[..len].iter().rev().take_while(like_last).count();
            let after = rest[len..].iter().take(n_rs_seq + 1).take_while(like_last).count();
            if after > 0 && before + after <= n_rs_seq + 1 && before < len {
                len -= before;
            }
            let run;
            (run, rest) = rest.split_at(len);
            ubatches.push(self.make_ubatch(run, all_outputs)?);
        }
        Ok(ubatches)
    }

    /// Puts each sequence's entries together, and sequences of one length side by side.
    fn make_ubatch(&self, run: &[BatchToken], all_outputs: bool) -> Result<Ubatch> {
        let mut lengths = vec![0; self.limits.n_seq_max];
        for entry in run.iter() {
            lengths[entry.seq_id()] += 1;
        }
        let length = |entry: &BatchToken| lengths[entry.seq_id()];
        let mut entries: Vec<BatchToken> =
            run.iter().map(|&entry| BatchToken { output: entry.output || all_outputs, ..entry }).collect();
        entries.sort_by_key(|entry| (length(entry), entry.seq_id()));

        let mut groups: Vec<SeqGroup> = Vec::new();
        for same_length in entries.chunk_by(|a, b| length(a) == length(b)) {
            let first = groups.last().map_or(0, |last| last.first + last.n_tokens());
            let n_seq_tokens = length(&same_length[0]);
            groups.push(SeqGroup { first, n_seqs: same_length.len() / n_seq_tokens, n_seq_tokens });
        }
        let mut outputs: Vec<usize> = (0..entries.len()).filter(|&at| entries[at].output).collect();
        outputs.sort_by_key(|&at| entries[at].index);
        let embd = |entry: &BatchToken| self.extras[entry.index].embd.clone();
        // An embedding beside a token is its state.
        let embd_as_state = |entry: &BatchToken| {
            embd(entry).filter(|it| entry.token.is_some() && Some(it.len()) == self.limits.n_embd_state)
        };
        let embd = self.gather(&entries, |entry| if entry.token.is_none() { embd(entry) } else { None })?;
        let states =
            self.gather(&entries, |entry| self.extras[entry.index].state.clone().or_else(|| embd_as_state(entry)))?;
        Ok(Ubatch { embd, states, tokens: entries, groups, outputs })
    }

    /// A row for each entry, of zeros where it has none. Empty if none has one.
    fn gather(
        &self,
        entries: &[BatchToken],
        range_of: impl Fn(&BatchToken) -> Option<Range<usize>>,
    ) -> Result<Vec<f32>> {
        let Some(width) = entries.iter().find_map(&range_of).map(|range| range.len()) else { return Ok(Vec::new()) };
        let mut rows = ggml_client::zeros(entries.len() * width)?;
        for (entry, row) in entries.iter().zip(rows.chunks_exact_mut(width)) {
            if let Some(range) = range_of(entry) {
                row.copy_from_slice(&self.values[range]);
            }
        }
        Ok(rows)
    }
}

#[cfg(test)]
mod tests {
    use super::super::tests::batch_of;
    use super::*;

    #[test]
    fn tokens_that_may_be_rolled_back_stay_together() {
        let batch = batch_of(&[(&[0], 0), (&[0], 1), (&[0], 2), (&[1], 0), (&[1], 1), (&[1], 2)]);
        let lens = |n_rs_seq| {
            batch.split_at_branches(4, true, n_rs_seq).unwrap().iter().map(|it| it.tokens.len()).collect::<Vec<_>>()
        };
        assert_eq!([lens(1), lens(2)], [[4, 2], [3, 3]]);
    }

    #[test]
    fn sequences_are_gathered_and_outputs_keep_their_order() {
        let batch = batch_of(&[(&[2], 0), (&[1], 0), (&[2], 1), (&[0], 0), (&[1], 1)]);
        let [first, second] = &batch.split(4, true).unwrap()[..] else { panic!("not two ubatches") };
        assert_eq!(first.tokens.iter().map(|entry| entry.index).collect::<Vec<_>>(), [3, 1, 0, 2]);
        assert_eq!(
            first.groups,
            [SeqGroup { first: 0, n_seqs: 2, n_seq_tokens: 1 }, SeqGroup { first: 2, n_seqs: 1, n_seq_tokens: 2 }]
        );
        assert_eq!((&first.outputs, second.tokens[0].index), (&vec![2, 1, 3, 0], 4));
    }
}
