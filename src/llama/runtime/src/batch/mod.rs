//! The batch that a caller passes to a context. Each entry is a token or an embedding, with its sequences and position.

mod rules;
mod split;

use std::ops::Range;

use anyhow::{Context, Result, ensure};
use llama_models::{BatchToken, SeqSet};
pub(crate) use rules::Rules;

/// What a context's batches may hold.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct BatchLimits {
    pub n_batch: usize,
    pub n_seq_max: usize,
    pub n_vocab: usize,
    /// The length of an embedding.
    pub n_embd_inp: usize,
    /// The length of an embedding that is encoded, and of the hidden state that an entry may carry.
    pub n_embd_enc: usize,
    pub n_embd_state: Option<usize>,
    /// The positions that an embedding has: four under M-RoPE.
    pub n_positions: usize,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum AddError {
    #[error("the batch has more than n_batch = {0} entries")]
    Full(usize),
    #[error("the sequence id {0} is not between 0 and n_seq_max - 1")]
    Sequence(i32),
}

/// Where an entry's embedding and hidden state are in [`Batch::values`], if it has them.
#[derive(Clone, Default)]
struct Extras {
    embd: Option<Range<usize>>,
    state: Option<Range<usize>>,
}

/// Each change is checked as it is made. What concerns several entries is checked when the batch is processed.
pub struct Batch {
    limits: BatchLimits,
    tokens: Vec<BatchToken>,
    /// One for each entry.
    extras: Vec<Extras>,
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

    fn check_seq_id(&self, id: i32) -> Result<usize, AddError> {
        usize::try_from(id).ok().filter(|&id| id < self.limits.n_seq_max).ok_or(AddError::Sequence(id))
    }

    /// Adds an entry that has neither a token nor an embedding yet, and returns its index.
    pub fn add(&mut self, seq_id: i32) -> Result<usize, AddError> {
        let index = self.tokens.len();
        if index == self.limits.n_batch {
            return Err(AddError::Full(index));
        }
        let seq_ids = SeqSet::only(self.check_seq_id(seq_id)?);
        self.tokens.push(BatchToken { index, seq_ids, ..BatchToken::default() });
        self.extras.push(Extras::default());
        Ok(index)
    }

    fn entry(&mut self, index: usize) -> Result<&mut BatchToken> {
        let len = self.tokens.len();
        self.tokens
            .get_mut(index)
            .with_context(|| format!("the batch has {len} entries, and the index is not one of them"))
    }

    pub fn add_seq_id(&mut self, index: usize, seq_id: i32) -> Result<()> {
        let seq_id = self.check_seq_id(seq_id)?;
        self.entry(index)?.seq_ids.insert(seq_id);
        Ok(())
    }

    pub fn set_token(&mut self, index: usize, token: i32) -> Result<()> {
        let n_vocab = self.limits.n_vocab;
        ensure!(
            usize::try_from(token).is_ok_and(|it| it < n_vocab),
            "token {token} is not among the model's {n_vocab}"
        );
        self.entry(index)?.token = Some(token);
        Ok(())
    }

    pub fn set_embd(&mut self, index: usize, embd: &[f32]) -> Result<()> {
        let len = embd.len();
        let BatchLimits { n_embd_inp, n_embd_enc, .. } = self.limits;
        ensure!(len == n_embd_inp || len == n_embd_enc, "the embedding has {len} values, not {n_embd_inp}");
        ensure!(
            self.entry(index)?.row.is_none() && self.extras[index].embd.is_none(),
            "entry {index} has an embedding already"
        );
        self.extras[index].embd = Some(self.push_values(embd)?);
        Ok(())
    }

    pub fn set_state(&mut self, index: usize, state: &[f32]) -> Result<()> {
        let len = state.len();
        let width = self.limits.n_embd_state.context("this context's entries carry no states")?;
        ensure!(len == width, "the state has {len} values, not {width}");
        self.check_has_no_state(index)?;
        self.extras[index].state = Some(self.push_values(state)?);
        Ok(())
    }

    fn check_has_no_state(&mut self, index: usize) -> Result<()> {
        ensure!(
            self.entry(index)?.row.is_none() && self.extras[index].state.is_none(),
            "entry {index} has a state already"
        );
        Ok(())
    }

    fn push_values(&mut self, values: &[f32]) -> Result<Range<usize>> {
        let bytes = size_of_val(&self.values[..]) + size_of_val(values);
        self.values
            .try_reserve(values.len())
            .map_err(|_| ggml_client::Error::OutOfMemory { buffer_type: "host".into(), bytes })?;
        let start = self.values.len();
        self.values.extend_from_slice(values);
        Ok(start..self.values.len())
    }

    /// Names a row that another context keeps on its device: the state of a token, or else the entry's embedding.
    pub fn set_row(&mut self, index: usize, row: i32) -> Result<()> {
        let row = u32::try_from(row).ok().context("a row cannot be negative")?;
        self.check_has_no_state(index)?;
        self.entry(index)?.row = Some(row);
        Ok(())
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
        self.entry(index)?.positions = positions;
        Ok(())
    }

    /// Places every entry right after the one before in its sequence. `last` gives a sequence's last position so far.
    pub fn continue_sequences(&mut self, last: impl Fn(usize) -> Option<i32>) -> Result<()> {
        let mut reached = vec![None; self.limits.n_seq_max];
        for index in 0..self.tokens.len() {
            let entry = self.tokens[index];
            let before = reached[entry.seq_id()].or_else(|| last(entry.seq_id())).unwrap_or(-1);
            let position = before.checked_add(1).context("the sequence has run out of positions")?;
            for seq_id in entry.seq_ids.iter() {
                reached[seq_id] = Some(position);
            }
            self.set_positions(index, &[position])?;
        }
        Ok(())
    }

    pub fn set_output(&mut self, index: usize, output: bool) -> Result<()> {
        self.entry(index)?.output = output;
        Ok(())
    }

    pub fn set_decision_order(&mut self, index: usize, order: i32) -> Result<()> {
        self.entry(index)?.decision_order = order;
        Ok(())
    }

    pub fn set_decision_group(&mut self, index: usize, group: i32) -> Result<()> {
        ensure!(group >= 0, "a decision group cannot be negative");
        self.entry(index)?.decision_group = group;
        Ok(())
    }
}

#[cfg(test)]
pub(crate) mod tests {
    use super::*;

    pub const LIMITS: BatchLimits = BatchLimits {
        n_batch: 4096,
        n_seq_max: 4,
        n_vocab: 10,
        n_embd_inp: 2,
        n_embd_enc: 2,
        n_embd_state: None,
        n_positions: 1,
    };

    /// A batch of tokens, from each one's sequences and position.
    pub fn batch_of(entries: &[(&[i32], i32)]) -> Batch {
        let mut batch = Batch::new(LIMITS);
        for &(seq_ids, position) in entries {
            let index = batch.add(seq_ids[0]).unwrap();
            for &seq_id in seq_ids.iter() {
                batch.add_seq_id(index, seq_id).unwrap();
            }
            batch.set_token(index, 1).unwrap();
            batch.set_positions(index, &[position]).unwrap();
        }
        batch
    }

    #[test]
    fn entries_without_positions_follow_their_own_sequences() {
        let mut batch = batch_of(&[(&[0], 0), (&[1], 0), (&[0], 0)]);
        batch.continue_sequences(|seq_id| (seq_id == 0).then_some(6)).unwrap();
        assert_eq!(batch.tokens.iter().map(|entry| entry.positions[0]).collect::<Vec<_>>(), [7, 0, 8]);
    }
}
