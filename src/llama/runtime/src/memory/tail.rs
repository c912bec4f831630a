//! Where a sequence ends, for the parts of the memory that have no cell for each token.

use std::ops::RangeInclusive;

use anyhow::{Result, ensure};

use super::Positions;

/// The metadata of one sequence in the recurrent state or in compressed KV. The default is an empty sequence.
#[derive(Clone, Copy, Default)]
pub struct Tail {
    /// The position of the last token.
    pub pos: Option<i32>,
    /// The tokens that have been rolled back since the last ubatch.
    pub n_rolled_back: usize,
    /// The tokens that can still be rolled back.
    pub max_rollback: usize,
    /// Whether a failed graph or copy has overwritten some of the sequence's data.
    pub is_overwritten: bool,
}

impl Tail {
    /// An intact sequence that cannot be rolled back.
    pub fn at(pos: Option<i32>) -> Self {
        Self { pos, ..Self::default() }
    }

    /// The tail of a copy of this sequence. The copy of a lost sequence is lost too.
    pub fn copied(self) -> Self {
        Self { is_overwritten: self.is_overwritten, ..Self::at(self.pos) }
    }

    pub fn pos_range(self) -> Option<RangeInclusive<i32>> {
        self.pos.map(|pos| pos..=pos)
    }

    /// Until it is removed or replaced, a lost sequence cannot be continued, saved or copied.
    fn is_lost(self) -> bool {
        self.is_overwritten && self.pos.is_some()
    }

    pub fn check_intact(self, seq_id: usize) -> Result<()> {
        ensure!(
            !self.is_lost(),
            "sequence {seq_id} lost its recurrent state in an earlier failure: remove all of it, or restore it"
        );
        Ok(())
    }

    /// The last position, if it is one of `positions`.
    fn pos_within(self, positions: &Positions) -> Option<i64> {
        self.pos.map(i64::from).filter(|pos| positions.contains(pos))
    }

    /// A sequence can be rolled back only once after each ubatch, and only by a few tokens. A lost one can only be
    /// removed whole.
    pub fn can_remove(self, positions: &Positions) -> bool {
        match self.pos_within(positions) {
            None => !self.is_lost(),
            Some(_) if positions.start <= 0 => true,
            Some(pos) => !self.is_lost() && pos - positions.start < self.max_rollback as i64,
        }
    }

    /// [`can_remove`](Self::can_remove) must allow it.
    pub fn remove(&mut self, positions: &Positions) {
        let Some(pos) = self.pos_within(positions) else { return };
        let new_pos = (positions.start > 0).then(|| positions.start as i32 - 1);
        *self = Self { n_rolled_back: (pos + 1 - positions.start) as usize, ..Self::at(new_pos) };
    }

    pub fn shift(&mut self, positions: &Positions, new_pos: &dyn Fn(i32) -> i32) {
        if self.pos_within(positions).is_some() {
            self.pos = self.pos.map(new_pos).filter(|&pos| pos >= 0);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_sequence_is_rolled_back_once_and_only_so_far() {
        let mut tail = Tail { max_rollback: 2, ..Tail::at(Some(9)) };
        assert_eq!([7, 8, 10, 0].map(|p0| tail.can_remove(&(p0..99))), [false, true, true, true]);
        tail.remove(&(9..99));
        assert_eq!((tail.pos, tail.n_rolled_back, tail.can_remove(&(8..99))), (Some(8), 1, false));
    }

    #[test]
    fn a_lost_sequence_and_its_copy_can_only_be_removed_whole() {
        let mut tail = Tail { max_rollback: 2, is_overwritten: true, ..Tail::at(Some(9)) };
        assert_eq!([9..99, 0..5, 0..99].map(|positions| tail.can_remove(&positions)), [false, false, true]);
        assert!(tail.copied().check_intact(0).is_err());
        tail.remove(&(0..99));
        assert!(tail.check_intact(0).is_ok());
    }
}
