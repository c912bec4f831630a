//! Cutting a batch into micro-batches.

use std::ops::Range;

use anyhow::Result;
use llama_models::{Entry, Group, MicroBatch};

use super::Batch;

impl Batch {
    /// Each micro-batch is a run of the caller's entries, so outputs come out in the caller's order.
    pub(crate) fn split(&self, size: usize, all_outputs: bool) -> Result<Vec<MicroBatch>> {
        self.entries.chunks(size).map(|run| self.arrange(run, all_outputs)).collect()
    }

    /// The same, but a micro-batch also ends where sequences part, so that each has one recurrent state to go on from.
    /// It does not end within a sequence's last few entries if there are so few that they can be taken back.
    pub(crate) fn split_at_branches(&self, size: usize, all_outputs: bool, rollback: usize) -> Result<Vec<MicroBatch>> {
        let (mut parts, mut rest) = (Vec::new(), &self.entries[..]);
        while !rest.is_empty() {
            let mut company = vec![None; self.limits.n_sequences];
            let stays = |entry: &&Entry| {
                entry.sequences.iter().all(|id| *company[id].get_or_insert(entry.sequences) == entry.sequences)
            };
            let mut len = rest.iter().take(size).take_while(stays).count();
            let like_last = |entry: &&Entry| entry.sequences == rest[len - 1].sequences;
            let before = rest[..len].iter().rev().take_while(like_last).count();
            let after = rest[len..].iter().take(rollback + 1).take_while(like_last).count();
            if after > 0 && before + after <= rollback + 1 && before < len {
                len -= before;
            }
            let run;
            (run, rest) = rest.split_at(len);
            parts.push(self.arrange(run, all_outputs)?);
        }
        Ok(parts)
    }

    /// Puts each sequence's entries together, and sequences of one length side by side.
    fn arrange(&self, run: &[Entry], all_outputs: bool) -> Result<MicroBatch> {
        let mut lengths = vec![0; self.limits.n_sequences];
        run.iter().for_each(|entry| lengths[entry.sequence()] += 1);
        let length = |entry: &Entry| lengths[entry.sequence()];
        let mut entries: Vec<Entry> =
            run.iter().map(|&entry| Entry { output: entry.output || all_outputs, ..entry }).collect();
        entries.sort_by_key(|entry| (length(entry), entry.sequence()));

        let mut groups: Vec<Group> = Vec::new();
        for alike in entries.chunk_by(|a, b| length(a) == length(b)) {
            let (first, slice_len) = (groups.last().map_or(0, |last| last.first + last.n_entries()), length(&alike[0]));
            groups.push(Group { first, slices: alike.len() / slice_len, slice_len });
        }
        let mut outputs: Vec<usize> = (0..entries.len()).filter(|&at| entries[at].output).collect();
        outputs.sort_by_key(|&at| entries[at].index);
        let vector = |entry: &Entry| self.extras[entry.index][0].clone();
        // A vector beside a token is its state.
        let beside = |entry: &Entry| {
            vector(entry).filter(|it| entry.token.is_some() && Some(it.len()) == self.limits.state_width)
        };
        let vectors = self.gather(&entries, |entry| vector(entry).filter(|_| entry.token.is_none()))?;
        let states = self.gather(&entries, |entry| self.extras[entry.index][1].clone().or_else(|| beside(entry)))?;
        Ok(MicroBatch { vectors, states, entries, groups, outputs })
    }

    /// A row for each entry, of zeros where it has none. Empty if none has one.
    fn gather(&self, entries: &[Entry], place: impl Fn(&Entry) -> Option<Range<usize>>) -> Result<Vec<f32>> {
        let Some(width) = entries.iter().find_map(&place).map(|range| range.len()) else { return Ok(Vec::new()) };
        let mut rows = ggml_client::zeros(entries.len() * width)?;
        for (entry, row) in entries.iter().zip(rows.chunks_exact_mut(width)) {
            place(entry).into_iter().for_each(|range| row.copy_from_slice(&self.values[range]));
        }
        Ok(rows)
    }
}

#[cfg(test)]
mod tests {
    use super::super::tests::batch_of;
    use super::*;

    #[test]
    fn entries_that_may_be_taken_back_stay_together() {
        let batch = batch_of(&[(&[0], 0), (&[0], 1), (&[0], 2), (&[1], 0), (&[1], 1), (&[1], 2)]);
        let lens = |rollback| {
            batch.split_at_branches(4, true, rollback).unwrap().iter().map(|it| it.entries.len()).collect::<Vec<_>>()
        };
        assert_eq!([lens(1), lens(2)], [[4, 2], [3, 3]]);
    }

    #[test]
    fn sequences_are_gathered_and_outputs_keep_their_order() {
        let batch = batch_of(&[(&[2], 0), (&[1], 0), (&[2], 1), (&[0], 0), (&[1], 1)]);
        let [first, second] = &batch.split(4, true).unwrap()[..] else { panic!("not two micro-batches") };
        assert_eq!(first.entries.iter().map(|entry| entry.index).collect::<Vec<_>>(), [3, 1, 0, 2]);
        assert_eq!(
            first.groups,
            [Group { first: 0, slices: 2, slice_len: 1 }, Group { first: 2, slices: 1, slice_len: 2 }]
        );
        assert_eq!((&first.outputs, second.entries[0].index), (&vec![2, 1, 3, 0], 4));
    }
}
