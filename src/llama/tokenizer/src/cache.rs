//! Remembers the tokens of recent words. Text repeats its words, and merging one takes dozens of look-ups.

use std::hash::BuildHasher;

use bytemuck::{Pod, Zeroable};
use foldhash::fast::FixedState;

use crate::Token;
use crate::fallible::{FallibleVec, Result};
use crate::packed::{MAX_PACKED, pack};
use crate::slots::Slots;

const N_SLOTS: usize = 1 << 15;
const BATCH_LEN: usize = 64;

/// One cache line.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct Slot {
    word: [u64; 3],
    word_len: u16,
    n_tokens: u16,
    tokens: [Token; 9],
}

/// Each word has one slot, and takes it from whichever word was there. The default has no slots.
#[derive(Default)]
pub struct WordCache(Option<Slots<Slot>>);

impl WordCache {
    pub fn allocate(&mut self) {
        if self.0.is_none() {
            self.0 = Slots::with_at_least(N_SLOTS).ok();
        }
    }

    /// Each word that the batch is given adds its tokens to `out`: those remembered, or those that `encode` appends.
    pub fn batch<'a, F>(&'a mut self, out: &'a mut Vec<Token>, encode: F) -> Batch<'a, F>
    where
        F: FnMut(&[u8], &mut Vec<Token>) -> Result<()>,
    {
        Batch {
            slots: self.0.as_deref_mut().unwrap_or_default(),
            waiting: Vec::with_capacity(BATCH_LEN),
            out,
            encode,
            outcome: Ok(()),
        }
    }
}

struct Waiting<'a> {
    word: &'a [u8],
    packed: [u64; 3],
    slot: usize,
}

/// Words are looked up several at a time, so that their slots come from memory together.
pub struct Batch<'a, F> {
    slots: &'a mut [Slot],
    waiting: Vec<Waiting<'a>>,
    out: &'a mut Vec<Token>,
    encode: F,
    /// After a failure, words are dropped.
    outcome: Result<()>,
}

impl<'a, F: FnMut(&[u8], &mut Vec<Token>) -> Result<()>> Batch<'a, F> {
    #[inline(always)]
    pub fn push(&mut self, word: &'a [u8]) {
        let packed = pack(word);
        let hash = FixedState::default().hash_one((packed[0], packed[1] ^ word.len() as u64));
        self.waiting.push(Waiting { word, packed, slot: hash as usize % N_SLOTS });
        if self.waiting.len() == BATCH_LEN {
            self.flush();
        }
    }

    /// Must follow the last word.
    pub fn finish(mut self) -> Result<()> {
        self.flush();
        self.outcome
    }

    #[inline(never)]
    fn flush(&mut self) {
        if self.outcome.is_ok() {
            self.outcome = self.encode_waiting();
        }
        self.waiting.clear();
    }

    fn encode_waiting(&mut self) -> Result<()> {
        let Self { slots, waiting, out, encode, .. } = self;
        std::hint::black_box(
            waiting.iter().filter_map(|it| slots.get(it.slot)).fold(0, |sum, slot| sum ^ slot.word_len),
        );
        for &Waiting { word, packed, slot } in waiting.iter() {
            let slot = if word.len() <= MAX_PACKED { slots.get_mut(slot) } else { None };
            let start = out.len();
            match slot {
                Some(slot) if (slot.word, usize::from(slot.word_len)) == (packed, word.len()) => {
                    // A copy of fixed size needs no call and no loop.
                    out.try_extend_from_slice(&slot.tokens)?;
                    out.truncate(start + usize::from(slot.n_tokens));
                }
                _ => {
                    encode(word, out)?;
                    if let Some(slot) = slot.filter(|slot| out.len() - start <= slot.tokens.len()) {
                        slot.tokens[..out.len() - start].copy_from_slice(&out[start..]);
                        slot.word = packed;
                        slot.word_len = word.len() as u16;
                        slot.n_tokens = (out.len() - start) as u16;
                    }
                }
            }
        }
        Ok(())
    }
}
