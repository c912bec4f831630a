//! Finds a string in a list. The time goes to cache misses, so a short string lies in its slot of the table.

use std::hash::BuildHasher;

use bytemuck::{Pod, Zeroable};
use foldhash::quality::RandomState;
use ggml_gguf::Strings;

use crate::Error;
use crate::packed::pack;
use crate::slots::Slots;

const MAX_SHORT: usize = 11;
/// The `tail` of a longer string.
const IS_LONG: u32 = u32::MAX;

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct Slot {
    /// The start of a short string. For a long one: half of its hash, and above that its index in `long`.
    head: u64,
    /// The end of a short string, and its length plus 1. In an empty slot it is 0.
    tail: u32,
    position: u32,
}

/// A hash table with linear probing. It allocates nothing per string.
pub struct Index {
    slots: Slots<Slot>,
    long: Strings,
    hasher: RandomState,
    /// How many strings repeat another.
    pub n_repeated: usize,
}

/// Which of several equal strings is found.
#[derive(Clone, Copy, PartialEq)]
pub enum Prefer {
    First,
    Last,
}

impl Index {
    pub fn new(strings: &Strings, prefer: Prefer) -> Result<Self, Error> {
        let slots = Slots::with_at_least(strings.len() / 4 * 7 + 8)?;
        let mut index = Self { slots, long: Strings::default(), hasher: RandomState::default(), n_repeated: 0 };
        let mut batch = Vec::new();
        let mut entries = strings.iter().zip(0..).peekable();
        while entries.peek().is_some() {
            // The misses of a batch overlap, if no branch waits for any of them.
            batch.extend(entries.by_ref().take(32).map(|(string, position)| (string, position, index.key(string))));
            std::hint::black_box(
                batch.iter().fold(0, |sum, &(_, _, (_, first_slot))| sum ^ index.slots[first_slot].tail),
            );
            for (string, position, (key, first_slot)) in batch.drain(..) {
                index.insert(string, Slot { position, ..key }, first_slot, prefer);
            }
        }
        Ok(index)
    }

    fn insert(&mut self, string: &[u8], mut slot: Slot, first_slot: usize, prefer: Prefer) {
        let (at, is_found) = self.probe(string, slot, first_slot);
        self.n_repeated += usize::from(is_found);
        if !is_found || prefer == Prefer::Last {
            if slot.tail == IS_LONG {
                slot.head |= (self.long.len() as u64) << 32;
                self.long.push(string);
            }
            self.slots[at] = slot;
        }
    }

    /// A string's slot without either index, and where the search for it starts.
    #[inline]
    fn key(&self, string: &[u8]) -> (Slot, usize) {
        let (head, tail, hash) = if string.len() <= MAX_SHORT {
            let [head, end, _] = pack(string);
            let tail = (end >> 40) as u32 | (string.len() as u32 + 1) << 24;
            (head, tail, self.hasher.hash_one((head, tail)))
        } else {
            let hash = self.hasher.hash_one(string);
            (u64::from(hash as u32), IS_LONG, hash)
        };
        (Slot { head, tail, position: 0 }, self.slots.first_slot(hash))
    }

    /// The slot that has the string, or else the empty one where it would go.
    #[inline]
    fn probe(&self, string: &[u8], key: Slot, mut at: usize) -> (usize, bool) {
        let slots = &*self.slots;
        loop {
            let Slot { head, tail, .. } = slots[at];
            let is_found = match key.tail {
                IS_LONG if (head as u32, tail) != (key.head as u32, IS_LONG) => false,
                IS_LONG => self.long.get((head >> 32) as usize) == Some(string),
                _ => (head, tail) == (key.head, key.tail),
            };
            if is_found || tail == 0 {
                return (at, is_found);
            }
            at = if at + 1 == slots.len() { 0 } else { at + 1 };
        }
    }

    pub fn find(&self, string: &[u8]) -> Option<u32> {
        let (key, first_slot) = self.key(string);
        let (at, is_found) = self.probe(string, key, first_slot);
        is_found.then(|| self.slots[at].position)
    }
}
