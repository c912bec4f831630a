//! The scores that a Viterbi search still needs: those within one step of its position.

use std::ops::{Index, IndexMut};

use crate::fallible::{FallibleVec, Result};

/// Indexed by position in the text. Positions more than one step apart may share a slot.
pub struct ScoreWindow<T>(Vec<T>);

impl<T: Clone + Default> ScoreWindow<T> {
    /// A step is a token or a character.
    pub fn new(longest_token: usize, text_len: usize) -> Result<Self> {
        let longest_step = longest_token.max(char::MAX.len_utf8()).min(text_len);
        Vec::try_filled(T::default(), (longest_step + 1).next_power_of_two()).map(Self)
    }
}

impl<T> Index<usize> for ScoreWindow<T> {
    type Output = T;

    fn index(&self, position: usize) -> &T {
        &self.0[position & (self.0.len() - 1)]
    }
}

impl<T> IndexMut<usize> for ScoreWindow<T> {
    fn index_mut(&mut self, position: usize) -> &mut T {
        let mask = self.0.len() - 1;
        &mut self.0[position & mask]
    }
}
