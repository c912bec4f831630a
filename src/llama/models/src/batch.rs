//! A ubatch: the tokens of one run of a graph.

use std::ops::Range;

pub const MAX_SEQUENCES: usize = 256;

/// A set of sequence ids, each below [`MAX_SEQUENCES`].
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct SeqSet([u64; MAX_SEQUENCES / 64]);

impl SeqSet {
    pub const ALL: Self = Self([u64::MAX; MAX_SEQUENCES / 64]);

    pub fn only(id: usize) -> Self {
        Self::from_iter([id])
    }

    pub fn insert(&mut self, id: usize) {
        self.0[id / 64] |= 1 << (id % 64);
    }

    pub fn remove(&mut self, id: usize) {
        self.0[id / 64] &= !(1 << (id % 64));
    }

    pub fn contains(self, id: usize) -> bool {
        self.0[id / 64] >> (id % 64) & 1 != 0
    }

    pub fn is_empty(self) -> bool {
        self == Self::default()
    }

    pub fn len(self) -> usize {
        self.0.iter().map(|word| word.count_ones() as usize).sum()
    }

    pub fn intersection(self, other: Self) -> Self {
        Self(std::array::from_fn(|word| self.0[word] & other.0[word]))
    }

    /// The ids, lowest first.
    pub fn iter(mut self) -> impl Iterator<Item = usize> {
        std::iter::from_fn(move || {
            let word = self.0.iter().position(|&word| word != 0)?;
            let id = 64 * word + self.0[word].trailing_zeros() as usize;
            self.remove(id);
            Some(id)
        })
    }
}

impl FromIterator<usize> for SeqSet {
    fn from_iter<I: IntoIterator<Item = usize>>(ids: I) -> Self {
        let mut set = Self::default();
        for id in ids {
            set.insert(id);
        }
        set
    }
}

/// Where a token stands in its sequence. The patches of an image share a position, and differ in `y` and `x`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Position {
    pub pos: i32,
    pub y: i32,
    pub x: i32,
}

/// One token or input embedding.
#[derive(Clone, Copy, Debug, Default)]
pub struct BatchToken {
    /// Its index in the caller's batch.
    pub index: usize,
    /// `None` for an embedding.
    pub token: Option<i32>,
    /// Only the first counts, unless the model has M-RoPE.
    pub positions: [i32; 4],
    pub seq_ids: SeqSet,
    pub output: bool,
    /// A row that another context keeps on its device: the embedding, or beside a token its hidden state.
    pub row: Option<u32>,
    /// For decision heads: the token's role, and its question.
    pub decision_order: i32,
    pub decision_group: i32,
}

impl BatchToken {
    pub fn position(&self) -> Position {
        let [position, y, x, _] = self.positions;
        Position { pos: position, y, x }
    }

    /// The sequence whose past it attends to.
    pub fn seq_id(&self) -> usize {
        self.seq_ids.iter().next().unwrap_or(0)
    }
}

/// Sequences that have equally many tokens in a ubatch, so that one node can serve them all. Each one's tokens are
/// adjacent.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct SeqGroup {
    pub first: usize,
    pub n_seqs: usize,
    pub n_seq_tokens: usize,
}

impl SeqGroup {
    pub fn n_tokens(self) -> usize {
        self.n_seqs * self.n_seq_tokens
    }

    pub fn seq_ranges(self) -> impl Iterator<Item = Range<usize>> {
        (0..self.n_seqs).map(move |seq| self.first + seq * self.n_seq_tokens).map(move |at| at..at + self.n_seq_tokens)
    }
}

#[derive(Clone, Debug, Default)]
pub struct Ubatch {
    pub tokens: Vec<BatchToken>,
    /// They cover the tokens, in order.
    pub groups: Vec<SeqGroup>,
    /// A row for each embedding, and one of zeros for each token. Empty if all are tokens.
    pub embd: Vec<f32>,
    /// A row for each token, from an earlier stage. Most batches have none.
    pub states: Vec<f32>,
    /// The tokens that are outputs, in the caller's order.
    pub outputs: Vec<usize>,
}

impl Ubatch {
    /// Where in the caller's batch this ubatch starts.
    pub fn first_index(&self) -> usize {
        self.tokens.iter().map(|token| token.index).min().unwrap_or(0)
    }

    /// The tokens of each sequence.
    pub fn seq_ranges(&self) -> impl Iterator<Item = Range<usize>> {
        self.groups.iter().flat_map(|group| group.seq_ranges())
    }
}

/// What an encoder made of its batch: a row for each token, and the sequences that it belongs to.
#[derive(Default)]
pub struct Encoded {
    pub rows: Vec<f32>,
    pub seq_ids: Vec<SeqSet>,
}
