//! What must hold between the entries of a batch, and between them and the memory.

use std::ops::RangeInclusive;

use anyhow::{Result, ensure};
use llama_models::{BatchToken, SeqSet};

use super::Batch;

pub(crate) struct Rules<'a> {
    /// Whether tokens and vectors may be mixed.
    pub mixed: bool,
    /// The length of a vector that stands in a token's place.
    pub width: usize,
    /// Whether an entry may be in several sequences, and whether those may then part.
    pub sharing: bool,
    pub branching: bool,
    pub position_limit: Option<usize>,
    /// The positions that the memory holds of a sequence.
    pub held: &'a dyn Fn(usize) -> Option<RangeInclusive<i32>>,
}

/// What the entries so far say of one sequence.
#[derive(Clone, Copy)]
struct Progress {
    position: i32,
    /// The sequences that have shared all its entries.
    company: SeqSet,
}

impl Batch {
    pub(crate) fn check(&self, rules: &Rules<'_>) -> Result<()> {
        ensure!(!self.tokens.is_empty(), "the batch is empty");
        self.check_contents(rules)?;
        let mut progress: Vec<Option<Progress>> = vec![None; self.limits.n_seq_max];
        for entry in &self.tokens {
            let (index, position) = (entry.index, entry.positions[0]);
            ensure!(position >= 0, "entry {index} has the position {position}");
            let limit = rules.position_limit.unwrap_or(i32::MAX as usize);
            ensure!((position as usize) < limit, "entry {index} is at position {position}, and the model has {limit}");
            ensure!(
                rules.sharing || entry.seq_ids.len() == 1,
                "entry {index} is in several sequences, which needs kv_unified"
            );
            for sequence in entry.seq_ids.iter() {
                match progress[sequence] {
                    Some(before) => self.check_next(entry, sequence, before, rules)?,
                    None => self.check_first(entry, sequence, rules)?,
                }
                progress[sequence] = Some(Progress { position, company: entry.seq_ids });
            }
        }
        Ok(())
    }

    fn check_contents(&self, rules: &Rules<'_>) -> Result<()> {
        let kind = |at: usize| (self.tokens[at].token.is_some(), self.extras[at][0].is_some());
        let carried = |at: usize| (self.tokens[at].row.is_some(), self.extras[at][1].is_some());
        let (first, is_row) = (kind(0), carried(0).0 && self.limits.state_width.is_none());
        (0..self.tokens.len()).try_for_each(|index| {
            let kind = kind(index);
            ensure!(carried(index) == carried(0), "if one entry has a state or a row, all must");
            ensure!(kind != (false, false) || carried(0).0, "entry {index} has neither a token nor an embedding");
            ensure!(!is_row || kind == (false, false), "entry {index} cannot have a row too");
            ensure!(
                kind == first || kind == (first.1, first.0),
                "if one entry has both a token and an embedding, all must"
            );
            ensure!(kind == first || rules.mixed, "this model takes no batch with both tokens and embeddings");
            let len = self.extras[index][0].as_ref().map_or(rules.width, ExactSizeIterator::len);
            ensure!(len == rules.width, "entry {index} has an embedding of {len} values, not {}", rules.width);
            Ok(())
        })
    }

    fn check_first(&self, entry: &BatchToken, sequence: usize, rules: &Rules<'_>) -> Result<()> {
        let (held, position) = ((rules.held)(sequence), entry.positions[0]);
        let leader = entry.seq_id();
        ensure!(held == (rules.held)(leader), "sequences {leader} and {sequence} share an entry, but not their past");
        let Some(&last) = held.as_ref().map(RangeInclusive::end) else { return Ok(()) };
        let follows = match (self.limits.n_positions, entry.token) {
            (1, _) => position - 1 == last,
            // Under M-RoPE positions may jump, and the patches of an image have the same one.
            (_, Some(_)) => position > last,
            (_, None) => position >= last,
        };
        ensure!(follows, "sequence {sequence} ends at position {last}, and the batch continues it at {position}");
        Ok(())
    }

    fn check_next(&self, entry: &BatchToken, sequence: usize, before: Progress, rules: &Rules<'_>) -> Result<()> {
        let step = entry.positions[0] - before.position;
        ensure!(step >= 0, "the positions of sequence {sequence} decrease at entry {}", entry.index);
        ensure!(
            step <= 1 || self.limits.n_positions > 1,
            "the positions of sequence {sequence} skip at entry {}",
            entry.index
        );
        let stays = entry.seq_ids == before.company;
        let parts = rules.branching && entry.seq_ids.intersection(before.company) == entry.seq_ids;
        ensure!(
            stays || parts,
            "sequence {sequence} changes the sequences that it shares with at entry {}",
            entry.index
        );
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::super::tests::batch_of;
    use super::*;

    /// Sequences 0 and 1 hold positions 0 to 4.
    fn verdict(batch: &Batch) -> String {
        let held = |sequence| (sequence < 2).then_some(0..=4);
        let rules =
            Rules { mixed: false, width: 2, sharing: true, branching: true, position_limit: Some(100), held: &held };
        batch.check(&rules).map_or_else(|error| error.to_string(), |()| "fine".into())
    }

    #[test]
    fn each_broken_rule_is_named() {
        type Entries<'a> = &'a [(&'a [i32], i32)];
        let cases: [(Entries<'_>, &str); 9] = [
            (&[(&[0, 1], 5), (&[1], 6), (&[0], 6), (&[2], 40)], "fine"),
            (&[], "is empty"),
            (&[(&[0], 6)], "ends at position 4"),
            (&[(&[2], 3), (&[2], 2)], "decrease"),
            (&[(&[2], 3), (&[2], 5)], "skip"),
            (&[(&[2], -1)], "the position -1"),
            (&[(&[2], 100)], "the model has 100"),
            (&[(&[0, 2], 5)], "not their past"),
            (&[(&[2], 0), (&[2, 3], 1)], "changes the sequences"),
        ];
        for (entries, expected) in cases {
            let verdict = verdict(&batch_of(entries));
            assert!(verdict.contains(expected), "{entries:?}: {verdict}");
        }
    }

    #[test]
    fn entries_must_agree_in_what_they_hold() {
        let mut batch = batch_of(&[(&[2], 0)]);
        let second = batch.add(2).unwrap();
        assert!(verdict(&batch).contains("neither"));
        batch.set_embd(second, &[0.0; 2]).unwrap();
        assert!(verdict(&batch).contains("both tokens and embeddings"));
        batch.set_token(second, 1).unwrap();
        assert!(verdict(&batch).contains("all must"));
    }
}
