//! Clearing NaN out of the cells that have been freed.
//!
//! Attention reads free cells too, under a mask. Guanaco's CPU backend ignores what they hold. Other backends add the mask
//! and multiply by a weight of 0, so that one NaN there spoils every later batch. Zeroing each cell that is freed would
//! slow all of them down, so it is done only once a batch has given NaN, and until that batch's sequences are gone.

use anyhow::Result;
use llama_models::SeqSet;

use super::Memory;

#[derive(Default)]
pub(super) struct Stale {
    /// The sequences whose cells may hold NaN.
    suspects: SeqSet,
    /// Whether any cell was freed since the free ones were last zeroed, and since the last batch.
    has_freed: bool,
    has_just_freed: bool,
}

impl Stale {
    pub fn note_freed(&mut self) {
        self.has_freed = true;
        self.has_just_freed = true;
    }

    pub fn note_copy(&mut self, source: usize, target: usize) {
        self.note_freed();
        if self.suspects.contains(source) {
            self.suspects.insert(target);
        }
    }
}

impl Memory {
    /// Records that a batch of these sequences gave NaN.
    pub(crate) fn suspect(&mut self, sequences: SeqSet) {
        self.stale.suspects = self.stale.suspects.iter().chain(sequences.iter()).collect();
    }

    /// Whether any cell was freed since this was last asked.
    pub(crate) fn take_has_just_freed(&mut self) -> bool {
        std::mem::take(&mut self.stale.has_just_freed)
    }

    pub(crate) fn may_have_stale_nan(&self) -> bool {
        self.stale.has_freed && !self.stale.suspects.is_empty()
    }

    /// The devices must be idle.
    pub(crate) fn zero_free_cells(&mut self) -> Result<()> {
        for cache in &mut self.caches {
            cache.zero_free_cells()?;
        }
        if let Some((summaries, states)) = self.summaries.as_ref().zip(self.states.as_ref()) {
            for sequence in self.stale.suspects.iter() {
                summaries.zero_unused(sequence, states.ends[sequence])?;
            }
        }
        let has_cells = |&sequence: &usize| self.caches.iter().any(|cache| cache.cells.positions(sequence).is_some());
        self.stale.suspects = self.stale.suspects.iter().filter(has_cells).collect();
        self.stale.has_freed = false;
        Ok(())
    }
}
