//! The memory that blocks ask for.

use crate::blocks::Rope;

/// An index into [`Definition::caches`](crate::Definition::caches).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct CacheSlot(pub usize);

/// When heads are multiplied by a Hadamard matrix before they are kept.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Rotation {
    Never,
    IfQuantized,
    Always,
}

/// The keys and values that one layer keeps of each token.
pub struct CacheLayer {
    pub layer: usize,
    /// Tokens that have left [`Traits::window`](crate::Traits::window) may be forgotten.
    pub windowed: bool,
    /// The keys are an indexer's, which are kept apart from those that are attended to.
    pub index: bool,
    pub rotation: Rotation,
    pub heads: usize,
    pub key_size: usize,
    /// `None` if the values are a part of the keys.
    pub value_size: Option<usize>,
    /// How the keys were turned, so that they can be moved to other positions.
    pub rope: Option<Rope>,
}

/// What one recurrent layer keeps of each sequence.
pub struct StateLayer {
    pub layer: usize,
    /// The numbers in each [`StatePart`].
    pub widths: [usize; 3],
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum StatePart {
    /// The last few inputs.
    Tail,
    /// A summary of all inputs.
    Matrix,
    /// The last few inputs of something that few layers have.
    Extra,
}

/// One block's share of a part of one of [`Definition::states`](crate::Definition::states).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct StateSlot {
    pub index: usize,
    pub part: StatePart,
    pub offset: usize,
    pub width: usize,
}

/// A way to sum up each run of tokens in one row.
#[derive(Clone, Copy, Debug)]
pub struct SummaryKind {
    /// The tokens in a run.
    pub run: usize,
    /// How many of the last tokens a row is made from, and the width of each of the two things kept of those.
    pub reach: usize,
    pub ingredient_width: usize,
}

/// The summaries that one layer keeps of each sequence.
pub struct SummaryLayer {
    pub layer: usize,
    /// An index into [`Traits::summaries`](crate::Traits::summaries).
    pub kind: usize,
    pub width: usize,
    pub rotation: Rotation,
}

/// An index into [`Definition::summaries`](crate::Definition::summaries).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct SummarySlot(pub usize);
