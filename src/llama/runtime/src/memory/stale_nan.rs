//! Deciding when freed KV cells must be zeroed because they may hold NaN.
//!
//! Attention reads free cells too, under a mask. Guanaco's CPU backend ignores what they hold. Other backends add the
//! mask and multiply by a weight of 0, so that one NaN there spoils every later batch. Zeroing each cell that is freed
//! would slow all of them down, so it is done only once a batch has given NaN, and until that batch's sequences are gone.

use llama_models::SeqSet;

#[derive(Default)]
pub struct StaleNan {
    /// The sequences whose cells may hold NaN.
    suspects: SeqSet,
    /// Whether any cell was freed since the free ones were last zeroed.
    has_freed: bool,
    /// Whether any cell was freed since the last batch.
    has_just_freed: bool,
}

impl StaleNan {
    pub fn suspects(&self) -> SeqSet {
        self.suspects
    }

    /// Records that a batch of these sequences gave NaN.
    pub fn note_nan(&mut self, seq_ids: SeqSet) {
        self.suspects = self.suspects.iter().chain(seq_ids.iter()).collect();
    }

    pub fn note_freed(&mut self) {
        self.has_freed = true;
        self.has_just_freed = true;
    }

    pub fn note_copy(&mut self, src: usize, dst: usize) {
        self.note_freed();
        if self.suspects.contains(src) {
            self.suspects.insert(dst);
        }
    }

    /// `remaining` are the suspects that still have cells.
    pub fn note_zeroed(&mut self, remaining: SeqSet) {
        self.suspects = remaining;
        self.has_freed = false;
    }

    /// Whether any cell was freed since this was last asked.
    pub fn take_has_just_freed(&mut self) -> bool {
        std::mem::take(&mut self.has_just_freed)
    }

    pub fn needs_zeroing(&self) -> bool {
        self.has_freed && !self.suspects.is_empty()
    }
}
