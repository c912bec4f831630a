//! What a caller hands to a context: tokens or vectors, each with its sequences and position.

mod rules;
mod split;

use anyhow::{Context, Result, ensure};
use llama_models::{Entry, Sequences};
pub(crate) use rules::Rules;

/// What a context's batches may hold.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct BatchLimits {
    pub capacity: usize,
    pub n_sequences: usize,
    pub n_tokens: usize,
    /// The length of a vector.
    pub width: usize,
    /// The positions that a vector has: four under M-RoPE.
    pub n_positions: usize,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum AddError {
    #[error("the batch has more than n_batch = {0} entries")]
    Full(usize),
    #[error("the sequence id {0} is not between 0 and n_seq_max - 1")]
    Sequence(i32),
}

/// Each change is checked as it is made. What concerns several entries is checked when the batch is processed.
pub struct Batch {
    limits: BatchLimits,
    entries: Vec<Entry>,
    /// Where each entry's vector starts, if it has one.
    vector_starts: Vec<Option<usize>>,
    vectors: Vec<f32>,
}

impl Batch {
    pub fn new(limits: BatchLimits) -> Self {
        Self { limits, entries: Vec::new(), vector_starts: Vec::new(), vectors: Vec::new() }
    }

    pub fn limits(&self) -> BatchLimits {
        self.limits
    }

    pub fn entries(&self) -> &[Entry] {
        &self.entries
    }

    /// Keeps the first `len` entries.
    pub fn truncate(&mut self, len: usize) {
        self.entries.truncate(len);
        self.vector_starts.truncate(len);
        if len == 0 {
            self.vectors.clear();
        }
    }

    fn sequence(&self, id: i32) -> Result<usize, AddError> {
        usize::try_from(id).ok().filter(|&id| id < self.limits.n_sequences).ok_or(AddError::Sequence(id))
    }

    /// Adds an entry that has neither a token nor a vector yet, and returns its index.
    pub fn add(&mut self, sequence: i32) -> Result<usize, AddError> {
        let index = self.entries.len();
        if index == self.limits.capacity {
            return Err(AddError::Full(index));
        }
        let sequences = Sequences::only(self.sequence(sequence)?);
        self.entries.push(Entry { index, sequences, ..Entry::default() });
        self.vector_starts.push(None);
        Ok(index)
    }

    fn entry(&mut self, index: usize) -> Result<&mut Entry> {
        let len = self.entries.len();
        self.entries
            .get_mut(index)
            .with_context(|| format!("the batch has {len} entries, and the index is not one of them"))
    }

    pub fn add_sequence(&mut self, index: usize, sequence: i32) -> Result<()> {
        let sequence = self.sequence(sequence)?;
        self.entry(index).map(|entry| entry.sequences.insert(sequence))
    }

    pub fn set_token(&mut self, index: usize, token: i32) -> Result<()> {
        let n_tokens = self.limits.n_tokens;
        ensure!(
            usize::try_from(token).is_ok_and(|it| it < n_tokens),
            "token {token} is not among the model's {n_tokens}"
        );
        self.entry(index).map(|entry| entry.token = Some(token))
    }

    pub fn set_vector(&mut self, index: usize, vector: &[f32]) -> Result<()> {
        self.entry(index)?;
        let (len, width) = (vector.len(), self.limits.width);
        ensure!(len == width, "the embedding has {len} values, not {width}");
        ensure!(self.vector_starts[index].is_none(), "entry {index} has an embedding already");
        self.vectors.try_reserve(len)?;
        self.vector_starts[index] = Some(self.vectors.len());
        self.vectors.extend_from_slice(vector);
        Ok(())
    }

    /// How many positions an entry takes: one for a token.
    pub fn n_positions(&self, index: usize) -> usize {
        if self.entries.get(index).is_some_and(|entry| entry.token.is_none()) { self.limits.n_positions } else { 1 }
    }

    /// Under M-RoPE, a single position stands for time, height and width alike.
    pub fn set_positions(&mut self, index: usize, given: &[i32]) -> Result<()> {
        let positions = match *given {
            [position] if self.limits.n_positions > 1 => [position, position, position, 0],
            _ => std::array::from_fn(|at| given.get(at).copied().unwrap_or(0)),
        };
        self.entry(index).map(|entry| entry.positions = positions)
    }

    /// Places every entry right after the one before in its sequence. `last` gives a sequence's last position so far.
    pub fn continue_sequences(&mut self, last: impl Fn(usize) -> Option<i32>) -> Result<()> {
        let mut reached = vec![None; self.limits.n_sequences];
        for index in 0..self.entries.len() {
            let entry = self.entries[index];
            let before = reached[entry.sequence()].or_else(|| last(entry.sequence())).unwrap_or(-1);
            let position = before.checked_add(1).context("the sequence has run out of positions")?;
            entry.sequences.iter().for_each(|sequence| reached[sequence] = Some(position));
            self.set_positions(index, &[position])?;
        }
        Ok(())
    }

    pub fn set_output(&mut self, index: usize, output: bool) -> Result<()> {
        self.entry(index).map(|entry| entry.output = output)
    }

    pub fn set_decision_order(&mut self, index: usize, order: i32) -> Result<()> {
        self.entry(index).map(|entry| entry.decision_order = order)
    }

    pub fn set_decision_group(&mut self, index: usize, group: i32) -> Result<()> {
        ensure!(group >= 0, "a decision group cannot be negative");
        self.entry(index).map(|entry| entry.decision_group = group)
    }
}

#[cfg(test)]
pub(crate) mod tests {
    use super::*;

    pub const LIMITS: BatchLimits =
        BatchLimits { capacity: 4096, n_sequences: 4, n_tokens: 10, width: 2, n_positions: 1 };

    /// A batch of tokens, from each one's sequences and position.
    pub fn batch_of(entries: &[(&[i32], i32)]) -> Batch {
        let mut batch = Batch::new(LIMITS);
        for &(sequences, position) in entries {
            let index = batch.add(sequences[0]).unwrap();
            sequences.iter().for_each(|&sequence| batch.add_sequence(index, sequence).unwrap());
            batch.set_token(index, 1).unwrap();
            batch.set_positions(index, &[position]).unwrap();
        }
        batch
    }

    #[test]
    fn entries_without_positions_follow_their_own_sequences() {
        let mut batch = batch_of(&[(&[0], 0), (&[1], 0), (&[0], 0)]);
        batch.continue_sequences(|sequence| (sequence == 0).then_some(6)).unwrap();
        assert_eq!(batch.entries.iter().map(|entry| entry.positions[0]).collect::<Vec<_>>(), [7, 0, 8]);
    }
}
