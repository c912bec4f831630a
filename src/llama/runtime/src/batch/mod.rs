//! What a caller hands to a context: tokens or vectors, each with its sequences and position.

mod rules;
mod split;

use std::ops::Range;

use anyhow::{Context, Result, ensure};
use llama_models::{BatchToken, SeqSet};
pub(crate) use rules::Rules;

/// What a context's batches may hold.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct BatchLimits {
    pub capacity: usize,
    pub n_seq_max: usize,
    pub n_vocab: usize,
    /// The length of a vector.
    pub n_embd_inp: usize,
    /// The length of a vector that is encoded, and of the state that an entry may carry.
    pub encoded_width: usize,
    pub state_width: Option<usize>,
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
    tokens: Vec<BatchToken>,
    /// Where each entry's vector and state lie among the values, if it has them.
    extras: Vec<[Option<Range<usize>>; 2]>,
    values: Vec<f32>,
}

impl Batch {
    pub fn new(limits: BatchLimits) -> Self {
        Self { limits, tokens: Vec::new(), extras: Vec::new(), values: Vec::new() }
    }

    pub fn limits(&self) -> BatchLimits {
        self.limits
    }

    pub fn tokens(&self) -> &[BatchToken] {
        &self.tokens
    }

    /// Keeps the first `len` entries.
    pub fn truncate(&mut self, len: usize) {
        self.tokens.truncate(len);
        self.extras.truncate(len);
        if len == 0 {
            self.values.clear();
        }
    }

    fn sequence(&self, id: i32) -> Result<usize, AddError> {
        usize::try_from(id).ok().filter(|&id| id < self.limits.n_seq_max).ok_or(AddError::Sequence(id))
    }

    /// Adds an entry that has neither a token nor a vector yet, and returns its index.
    pub fn add(&mut self, sequence: i32) -> Result<usize, AddError> {
        let index = self.tokens.len();
        if index == self.limits.capacity {
            return Err(AddError::Full(index));
        }
        let sequences = SeqSet::only(self.sequence(sequence)?);
        self.tokens.push(BatchToken { index, seq_ids: sequences, ..BatchToken::default() });
        self.extras.push([None, None]);
        Ok(index)
    }

    fn entry(&mut self, index: usize) -> Result<&mut BatchToken> {
        let len = self.tokens.len();
        self.tokens
            .get_mut(index)
            .with_context(|| format!("the batch has {len} entries, and the index is not one of them"))
    }

    pub fn add_sequence(&mut self, index: usize, sequence: i32) -> Result<()> {
        let sequence = self.sequence(sequence)?;
        self.entry(index).map(|entry| entry.seq_ids.insert(sequence))
    }

    pub fn set_token(&mut self, index: usize, token: i32) -> Result<()> {
        let n_tokens = self.limits.n_vocab;
        ensure!(
            usize::try_from(token).is_ok_and(|it| it < n_tokens),
            "token {token} is not among the model's {n_tokens}"
        );
        self.entry(index).map(|entry| entry.token = Some(token))
    }

    pub fn set_embd(&mut self, index: usize, vector: &[f32]) -> Result<()> {
        let (len, BatchLimits { n_embd_inp: width, encoded_width, .. }) = (vector.len(), self.limits);
        ensure!(len == width || len == encoded_width, "the embedding has {len} values, not {width}");
        self.attach(index, 0, vector)
    }

    pub fn set_state(&mut self, index: usize, state: &[f32]) -> Result<()> {
        let (len, width) = (state.len(), self.limits.state_width.context("this context's entries carry no states")?);
        ensure!(len == width, "the state has {len} values, not {width}");
        self.attach(index, 1, state)
    }

    fn attach(&mut self, index: usize, part: usize, values: &[f32]) -> Result<()> {
        let free = self.entry(index)?.row.is_none() && self.extras[index][part].is_none();
        ensure!(free, "entry {index} has {} already", ["an embedding", "a state"][part]);
        let bytes = size_of_val(&self.values[..]) + size_of_val(values);
        self.values
            .try_reserve(values.len())
            .map_err(|_| ggml_client::Error::OutOfMemory { place: "host".into(), bytes })?;
        self.extras[index][part] = Some(self.values.len()..self.values.len() + values.len());
        self.values.extend_from_slice(values);
        Ok(())
    }

    /// Names a row that another context keeps on its device: the state of a token, or else the entry's vector.
    pub fn set_row(&mut self, index: usize, row: i32) -> Result<()> {
        let row = u32::try_from(row).ok().context("a row cannot be negative")?;
        let free = self.entry(index)?.row.is_none() && self.extras[index][1].is_none();
        ensure!(free, "entry {index} has a state already");
        self.entry(index).map(|entry| entry.row = Some(row))
    }

    /// How many positions an entry takes: one for a token.
    pub fn n_positions(&self, index: usize) -> usize {
        if self.tokens.get(index).is_some_and(|entry| entry.token.is_none()) { self.limits.n_positions } else { 1 }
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
        let mut reached = vec![None; self.limits.n_seq_max];
        for index in 0..self.tokens.len() {
            let entry = self.tokens[index];
            let before = reached[entry.seq_id()].or_else(|| last(entry.seq_id())).unwrap_or(-1);
            let position = before.checked_add(1).context("the sequence has run out of positions")?;
            entry.seq_ids.iter().for_each(|sequence| reached[sequence] = Some(position));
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

    pub const LIMITS: BatchLimits = BatchLimits {
        capacity: 4096,
        n_seq_max: 4,
        n_vocab: 10,
        n_embd_inp: 2,
        encoded_width: 2,
        state_width: None,
        n_positions: 1,
    };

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
        assert_eq!(batch.tokens.iter().map(|entry| entry.positions[0]).collect::<Vec<_>>(), [7, 0, 8]);
    }
}
