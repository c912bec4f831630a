//! Remembers the tokens of recent words. Text repeats its words, and merging one takes dozens of look-ups.

use std::hash::{BuildHasher, Hasher};

use foldhash::fast::FixedState;

use crate::Token;

const N_SLOTS: usize = 1 << 14;

/// One cache line.
#[derive(Clone, Copy, Default)]
#[repr(align(64))]
struct Slot {
    word: [u8; 26],
    word_len: u8,
    n_tokens: u8,
    tokens: [Token; 9],
}

/// Each word has one slot, and takes it from whichever word was there. The default has no slots.
#[derive(Default)]
pub struct WordCache {
    slots: Vec<Slot>,
}

impl WordCache {
    pub fn allocate(&mut self) {
        self.slots.resize(N_SLOTS, Slot::default());
    }

    /// Appends the word's tokens: those remembered, or else those that `encode` appends.
    #[inline]
    pub fn encode(&mut self, word: &[u8], out: &mut Vec<Token>, encode: impl FnOnce(&mut Vec<Token>)) {
        let mut hasher = FixedState::default().build_hasher();
        hasher.write(word);
        let slot = self.slots.get_mut(hasher.finish() as usize % N_SLOTS);
        let Some(slot) = slot.filter(|slot| word.len() <= slot.word.len()) else { return encode(out) };
        if slot.word[..slot.word_len.into()] == *word {
            // A copy of fixed size needs no call and no loop.
            let len = out.len() + usize::from(slot.n_tokens);
            out.extend_from_slice(&slot.tokens);
            return out.truncate(len);
        }
        let start = out.len();
        encode(out);
        if let Some(tokens) = slot.tokens.get_mut(..out.len() - start) {
            tokens.copy_from_slice(&out[start..]);
            slot.word[..word.len()].copy_from_slice(word);
            (slot.word_len, slot.n_tokens) = (word.len() as u8, tokens.len() as u8);
        }
    }
}
