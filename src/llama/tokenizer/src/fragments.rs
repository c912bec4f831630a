//! Cuts special tokens out of a text.

use std::cmp::Reverse;
use std::ops::Range;

use crate::tokens::Tokens;
use crate::{Attributes, Token, Trie};

pub enum Fragment<'a> {
    /// Never empty.
    Text(&'a [u8]),
    Special(Token),
}

pub struct Finder {
    trie: Trie,
    first_bytes: Vec<u8>,
}

impl Finder {
    /// Finds the tokens that are special and have none of the `excluded` attributes.
    pub fn new(tokens: &Tokens, excluded: Attributes) -> Self {
        let wanted = tokens.with(Attributes::SPECIAL).filter(|&token| !tokens.attributes(token).intersects(excluded));
        let trie = Trie::new(wanted.map(|token| (token, tokens.text(token))));
        Self { first_bytes: trie.children(Trie::ROOT).map(|node| trie.byte(node)).collect(), trie }
    }

    /// Every occurrence, overlapping ones too.
    fn occurrences(&self, text: &[u8]) -> Vec<(Token, Range<usize>)> {
        let mut found = Vec::new();
        let try_at =
            |at: usize| found.extend(self.trie.prefixes(&text[at..]).map(|(len, token)| (token, at..at + len)));
        match *self.first_bytes {
            [] => {}
            [a] => memchr::memchr_iter(a, text).for_each(try_at),
            [a, b] => memchr::memchr2_iter(a, b, text).for_each(try_at),
            [a, b, c] => memchr::memchr3_iter(a, b, c, text).for_each(try_at),
            _ => (0..text.len()).for_each(try_at),
        }
        found
    }

    pub fn split<'a>(&self, tokens: &Tokens, text: &'a [u8]) -> Vec<Fragment<'a>> {
        let mut fragments = Vec::new();
        let mut at = 0;
        for (token, range) in settle_overlaps(tokens, text, self.occurrences(text)) {
            fragments.extend((at < range.start).then(|| Fragment::Text(&text[at..range.start])));
            fragments.push(Fragment::Special(token));
            at = range.end;
        }
        fragments.extend((at < text.len()).then(|| Fragment::Text(&text[at..])));
        fragments
    }
}

/// The longer token wins, wherever it starts. The winners come in order, with the white space that they swallow.
fn settle_overlaps(tokens: &Tokens, text: &[u8], mut found: Vec<(Token, Range<usize>)>) -> Vec<(Token, Range<usize>)> {
    if found.is_empty() {
        return found;
    }
    let mut taken = vec![false; text.len()];
    found.sort_unstable_by_key(|(token, range)| (Reverse(range.len()), *token, range.start));
    found.retain_mut(|(token, range)| {
        // What was taken earlier is no shorter, so it cannot lie strictly inside.
        if taken[range.start] || taken[range.end - 1] {
            return false;
        }
        let is_free_space = |&at: &usize| !taken[at] && matches!(text[at], b' ' | b'\t'..=b'\r');
        let attributes = tokens.attributes(*token);
        if attributes.contains(Attributes::STRIP_LEFT) {
            range.start -= (0..range.start).rev().take_while(is_free_space).count();
        }
        if attributes.contains(Attributes::STRIP_RIGHT) {
            range.end += (range.end..text.len()).take_while(is_free_space).count();
        }
        taken[range.clone()].fill(true);
        true
    });
    found.sort_unstable_by_key(|(_, range)| range.start);
    found
}
