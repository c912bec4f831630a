//! Which key each column of an attention mask stands for.
//!
//! The CPU's attention gives the same bits whatever the batch, provided that a key's column depends on its sequence
//! alone. So a query's columns list its own sequence in order, and nothing else.

use std::ops::Range;

use crate::{Position, SeqGroup};

/// SWA drops leading columns in multiples of this, which keeps each key at its offset in the kernel's tiles.
const COLUMN_ALIGNMENT: usize = 256;

/// Sliding-window attention (SWA): the keys near its own position that a query is limited to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Swa {
    /// The last so many.
    Sliding(usize),
    /// Those in the same chunk of so many.
    Chunked(usize),
    /// Half so many on either side.
    Symmetric(usize),
}

impl Swa {
    pub fn size(self) -> usize {
        let (Self::Sliding(size) | Self::Chunked(size) | Self::Symmetric(size)) = self;
        size
    }

    /// The part of `positions`, which are in order, that a query at `position` may see.
    pub fn visible_range(self, positions: &[Position], position: i64) -> Range<usize> {
        let size = self.size().max(1) as i64;
        let (first, last) = match self {
            Self::Sliding(_) => (position - size + 1, i64::MAX),
            Self::Chunked(_) => (position / size * size, i64::MAX),
            Self::Symmetric(_) => (position - size / 2, position + size / 2),
        };
        let start = positions.partition_point(|key| i64::from(key.pos) < first);
        start..positions.partition_point(|key| i64::from(key.pos) <= last)
    }
}

/// What a KV cache holds of one sequence, in order of position.
#[derive(Clone, Copy)]
pub struct History<'a> {
    pub positions: &'a [Position],
    /// Each one's cell in the sequence's stream.
    pub cells: &'a [u32],
    /// Whether the cells are 0, 1, 2 and so on.
    pub is_contiguous: bool,
    /// The cells in the streams before this one.
    pub stream_start: usize,
}

impl History<'_> {
    /// How many tokens come before one that the KV cache holds.
    pub fn rank(&self, position: Position) -> usize {
        self.positions.partition_point(|&other| other <= position).saturating_sub(1)
    }

    /// For a list of rows that serves queries from `position` on: the keys left out, and the empty columns before
    /// the first one that is kept.
    pub fn listing(&self, swa: Option<Swa>, position: i32) -> (usize, usize) {
        let Some(swa) = swa else { return (0, 0) };
        let n_skipped = swa.visible_range(self.positions, position.into()).start;
        (n_skipped, self.positions.get(n_skipped).map_or(0, |first| first.pos as usize % COLUMN_ALIGNMENT))
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Columns {
    /// The tokens of the query's sequence in the ubatch. There is no KV cache.
    Ubatch,
    /// The cells of a KV-cache stream as they are stored. The first sequence has this stream, and the others those that
    /// follow.
    Cells { stream: usize },
    /// The cells that a list for each sequence names.
    Listed,
}

/// The queries and keys of one attention node.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Span {
    pub queries: SeqGroup,
    pub columns: Columns,
    pub n_kv: usize,
}

#[cfg(test)]
mod tests {
    use super::*;

    fn positions(positions: Range<i32>) -> Vec<Position> {
        positions.map(|position| Position { pos: position, ..Position::default() }).collect()
    }

    #[test]
    fn each_kind_of_swa_sees_its_own_keys() {
        let keys = positions(0..20);
        assert_eq!(Swa::Sliding(4).visible_range(&keys, 10), 7..20);
        assert_eq!(Swa::Chunked(4).visible_range(&keys, 10), 8..20);
        assert_eq!(Swa::Symmetric(4).visible_range(&keys, 10), 8..13);
        assert_eq!(Swa::Sliding(4).visible_range(&keys, 1), 0..20);
    }

    #[test]
    fn a_key_keeps_its_column_within_a_tile_however_much_was_evicted() {
        for (oldest, query) in [(0, 900), (700, 900), (700, 930), (801, 900)] {
            let keys = positions(oldest..931);
            let history = History { positions: &keys, cells: &[], is_contiguous: false, stream_start: 0 };
            let (n_skipped, n_padding) = history.listing(Some(Swa::Sliding(100)), query);
            assert_eq!((n_padding + (880 - oldest) as usize - n_skipped) % COLUMN_ALIGNMENT, 880 % COLUMN_ALIGNMENT);
        }
    }
}
