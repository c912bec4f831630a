//! What must hold between the entries of a batch, and between them and the memory.

use std::ops::RangeInclusive;

use anyhow::{Result, ensure};
use llama_models::{BatchToken, SeqSet};

use super::Batch;

pub(crate) struct Rules<'a> {
    /// Whether tokens and embeddings may be mixed.
    pub allows_mixed: bool,
    /// The length of an embedding that stands in a token's place.
    pub n_embd: usize,
    /// Whether an entry may be in several sequences, and whether those may then branch.
    pub allows_shared_tokens: bool,
    pub allows_branching: bool,
    pub position_limit: Option<usize>,
    /// The positions that the memory holds of a sequence.
    pub pos_range: &'a dyn Fn(usize) -> Option<RangeInclusive<i32>>,
}

/// What the entries so far say of one sequence.
#[derive(Clone, Copy)]
struct SeqProgress {
    position: i32,
    /// The sequences that have shared all its entries.
    shared_with: SeqSet,
}

/// What an entry holds.
struct Contents {
    has_token: bool,
    has_embd: bool,
    has_row: bool,
    has_state: bool,
}

impl Batch {
    pub(crate) fn check(&self, rules: &Rules<'_>) -> Result<()> {
        ensure!(!self.tokens.is_empty(), "the batch is empty");
        self.check_contents(rules)?;
        let mut progress: Vec<Option<SeqProgress>> = vec![None; self.limits.n_seq_max];
        for entry in &self.tokens {
            let index = entry.index;
            let position = entry.positions[0];
            ensure!(position >= 0, "entry {index} has the position {position}");
            let limit = rules.position_limit.unwrap_or(i32::MAX as usize);
            ensure!((position as usize) < limit, "entry {index} is at position {position}, and the model has {limit}");
            ensure!(
                rules.allows_shared_tokens || entry.seq_ids.len() == 1,
                "entry {index} is in several sequences, which needs kv_unified"
            );
            for seq_id in entry.seq_ids.iter() {
                match progress[seq_id] {
                    Some(before) => self.check_next(entry, seq_id, before, rules)?,
                    None => self.check_first(entry, seq_id, rules)?,
                }
                progress[seq_id] = Some(SeqProgress { position, shared_with: entry.seq_ids });
            }
        }
        Ok(())
    }

    fn check_contents(&self, rules: &Rules<'_>) -> Result<()> {
        let first = self.contents(0);
        let rows_are_embd = first.has_row && self.limits.n_embd_state.is_none();
        for index in 0..self.tokens.len() {
            let Contents { has_token, has_embd, has_row, has_state } = self.contents(index);
            let has_input = has_token || has_embd;
            ensure!(
                has_row == first.has_row && has_state == first.has_state,
                "if one entry has a state or a row, all must"
            );
            ensure!(has_input || has_row, "entry {index} has neither a token nor an embedding");
            ensure!(!rows_are_embd || !has_input, "entry {index} cannot have a row too");
            if has_token != first.has_token || has_embd != first.has_embd {
                let is_opposite = has_token == first.has_embd && has_embd == first.has_token;
                ensure!(is_opposite, "if one entry has both a token and an embedding, all must");
                ensure!(rules.allows_mixed, "this model takes no batch with both tokens and embeddings");
            }
            let len = self.extras[index].embd.as_ref().map_or(rules.n_embd, ExactSizeIterator::len);
            ensure!(len == rules.n_embd, "entry {index} has an embedding of {len} values, not {}", rules.n_embd);
        }
        Ok(())
    }

    fn contents(&self, index: usize) -> Contents {
        Contents {
            has_token: self.tokens[index].token.is_some(),
            has_embd: self.extras[index].embd.is_some(),
            has_row: self.tokens[index].row.is_some(),
            has_state: self.extras[index].state.is_some(),
        }
    }

    fn check_first(&self, entry: &BatchToken, seq_id: usize, rules: &Rules<'_>) -> Result<()> {
        let pos_range = (rules.pos_range)(seq_id);
        let position = entry.positions[0];
        let first_seq = entry.seq_id();
        ensure!(
            pos_range == (rules.pos_range)(first_seq),
            "sequences {first_seq} and {seq_id} share an entry, but not their past"
        );
        let Some(&last) = pos_range.as_ref().map(RangeInclusive::end) else { return Ok(()) };
        let follows = match (self.limits.n_positions, entry.token) {
            (1, _) => position - 1 == last,
            // Under M-RoPE positions may jump, and the patches of an image have the same one.
            (_, Some(_)) => position > last,
            (_, None) => position >= last,
        };
        ensure!(follows, "sequence {seq_id} ends at position {last}, and the batch continues it at {position}");
        Ok(())
    }

    fn check_next(&self, entry: &BatchToken, seq_id: usize, before: SeqProgress, rules: &Rules<'_>) -> Result<()> {
        let step = entry.positions[0] - before.position;
        ensure!(step >= 0, "the positions of sequence {seq_id} decrease at entry {}", entry.index);
        ensure!(
            step <= 1 || self.limits.n_positions > 1,
            "the positions of sequence {seq_id} skip at entry {}",
            entry.index
        );
        let keeps_sharing = entry.seq_ids == before.shared_with;
        let branches = rules.allows_branching && entry.seq_ids.intersection(before.shared_with) == entry.seq_ids;
        ensure!(
            keeps_sharing || branches,
            "sequence {seq_id} changes the sequences that it shares with at entry {}",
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
    fn outcome(batch: &Batch) -> String {
        let pos_range = |seq_id| (seq_id < 2).then_some(0..=4);
        let rules = Rules {
            allows_mixed: false,
            n_embd: 2,
            allows_shared_tokens: true,
            allows_branching: true,
            position_limit: Some(100),
            pos_range: &pos_range,
        };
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
            let outcome = outcome(&batch_of(entries));
            assert!(outcome.contains(expected), "{entries:?}: {outcome}");
        }
    }

    #[test]
    fn entries_must_agree_in_what_they_hold() {
        let mut batch = batch_of(&[(&[2], 0)]);
        let second = batch.add(2).unwrap();
        assert!(outcome(&batch).contains("neither"));
        batch.set_embd(second, &[0.0; 2]).unwrap();
        assert!(outcome(&batch).contains("both tokens and embeddings"));
        batch.set_token(second, 1).unwrap();
        assert!(outcome(&batch).contains("all must"));
    }
}
