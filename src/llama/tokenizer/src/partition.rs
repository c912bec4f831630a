//! Partitions a text at its special tokens.

use std::cmp::Reverse;
use std::collections::BinaryHeap;

use crate::fallible::{FallibleVec, Result};
use crate::tokens::Tokens;
use crate::{Attributes, Token, Trie};

/// A special token, and the bytes that it stands for, with the white space that it strips.
pub struct Found {
    pub token: Token,
    pub start: u32,
    pub end: u32,
}

/// A token that may start somewhere. Candidates are settled in this order.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Candidate {
    /// An index into [`SpecialFinder::by_priority`].
    priority: u32,
    start: u32,
}

pub struct SpecialFinder {
    /// The longest first, and of equals the lowest.
    by_priority: Vec<Token>,
    /// It holds indices into `by_priority`.
    trie: Trie,
    first_bytes: Vec<u8>,
}

impl SpecialFinder {
    /// Finds the tokens that are special and have none of the `excluded` attributes.
    pub fn new(tokens: &Tokens, excluded: Attributes) -> Result<Self> {
        let wanted = tokens.with(Attributes::SPECIAL).filter(|&token| !tokens.attributes(token).intersects(excluded));
        let mut by_priority = Vec::try_from_iter(wanted)?;
        by_priority.sort_unstable_by_key(|&token| (Reverse(tokens.text(token).len()), token));
        let trie = Trie::new((0..).zip(by_priority.iter().map(|&token| tokens.text(token))))?;
        Ok(Self { by_priority, first_bytes: trie.children(Trie::ROOT).map(|node| trie.byte(node)).collect(), trie })
    }

    /// The longest token that starts at `start` and lies within `text`.
    fn longest_at(&self, text: &[u8], start: usize) -> Option<Reverse<Candidate>> {
        let (_, priority) = self.trie.prefixes(&text[start..]).last()?;
        Some(Reverse(Candidate { priority: priority as u32, start: start as u32 }))
    }

    /// Only the longest token at each position: a vocabulary may have one for every length of a run of spaces.
    fn candidates(&self, text: &[u8]) -> Result<Vec<Reverse<Candidate>>> {
        let longest_at = |start| self.longest_at(text, start);
        match *self.first_bytes {
            [] => Ok(Vec::new()),
            [a] => Vec::try_from_iter(memchr::memchr_iter(a, text).filter_map(longest_at)),
            [a, b] => Vec::try_from_iter(memchr::memchr2_iter(a, b, text).filter_map(longest_at)),
            [a, b, c] => Vec::try_from_iter(memchr::memchr3_iter(a, b, c, text).filter_map(longest_at)),
            _ => Vec::try_from_iter((0..text.len()).filter_map(longest_at)),
        }
    }

    /// The special tokens in order. Of two that overlap the longer wins, wherever it starts.
    pub fn find(&self, tokens: &Tokens, text: &[u8]) -> Result<Vec<Found>> {
        let mut found = Vec::new();
        let mut candidates = BinaryHeap::from(self.candidates(text)?);
        if candidates.is_empty() {
            return Ok(found);
        }
        let mut taken = Vec::try_filled(false, text.len())?;
        while let Some(Reverse(candidate)) = candidates.pop() {
            let token = self.by_priority[candidate.priority as usize];
            let mut start = candidate.start as usize;
            let mut end = start + tokens.text(token).len();
            if let Some(n_free) = taken[start..end].iter().position(|&is_taken| is_taken) {
                // A shorter token may still fit. It takes this one's room in the heap.
                candidates.extend(self.longest_at(&text[..start + n_free], start));
                continue;
            }
            let is_free_space = |&at: &usize| !taken[at] && matches!(text[at], b' ' | b'\t'..=b'\r');
            let attributes = tokens.attributes(token);
            if attributes.contains(Attributes::LSTRIP) {
                start -= (0..start).rev().take_while(is_free_space).count();
            }
            if attributes.contains(Attributes::RSTRIP) {
                end += (end..text.len()).take_while(is_free_space).count();
            }
            taken[start..end].fill(true);
            found.try_push(Found { token, start: start as u32, end: end as u32 })?;
        }
        found.sort_unstable_by_key(|found| found.start);
        Ok(found)
    }
}
