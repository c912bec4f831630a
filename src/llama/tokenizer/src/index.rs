//! Finds a string in a list.

use std::hash::{BuildHasher, Hasher};

use foldhash::fast::RandomState;
use ggml_gguf::Strings;
use hashbrown::HashTable;
use hashbrown::hash_table::Entry;

/// A list of strings, and a hash table of their positions. It allocates nothing per string.
#[derive(Default)]
pub struct Index {
    strings: Strings,
    positions: HashTable<u32>,
    hasher: RandomState,
}

/// Which of several equal strings is found.
#[derive(Clone, Copy, PartialEq)]
pub enum Prefer {
    First,
    Last,
}

fn hash(hasher: &RandomState, string: &[u8]) -> u64 {
    let mut state = hasher.build_hasher();
    state.write(string);
    state.finish()
}

impl Index {
    pub fn new(strings: Strings, prefer: Prefer) -> Self {
        let hasher = RandomState::default();
        let mut positions = HashTable::with_capacity(strings.len());
        let at = |position: &u32| strings.get(*position as usize).unwrap_or_default();
        for (string, position) in strings.iter().zip(0..) {
            match positions.entry(hash(&hasher, string), |other| at(other) == string, |other| hash(&hasher, at(other)))
            {
                Entry::Occupied(mut entry) if prefer == Prefer::Last => *entry.get_mut() = position,
                entry => drop(entry.or_insert(position)),
            }
        }
        Self { strings, positions, hasher }
    }

    pub fn strings(&self) -> &Strings {
        &self.strings
    }

    pub fn find(&self, string: &[u8]) -> Option<u32> {
        let is_match = |position: &u32| self.strings.get(*position as usize) == Some(string);
        self.positions.find(hash(&self.hasher, string), is_match).copied()
    }

    /// How many strings repeat another.
    pub fn duplicates(&self) -> usize {
        self.strings.len() - self.positions.len()
    }
}
