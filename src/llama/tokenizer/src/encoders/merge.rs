//! Joins neighbouring parts of a word, best pair first: the heart of both byte-pair encoding and SentencePiece.

use std::cmp::Reverse;
use std::collections::BinaryHeap;

use crate::unicode::first_char_len;

/// The `end` of a part that has been joined to the one before it.
const GONE: u32 = u32::MAX;

#[derive(Clone, Copy, Default)]
struct Part {
    previous: u32,
    end: u32,
}

/// Working memory, kept from word to word.
#[derive(Default)]
pub struct Merger {
    /// Indexed by the byte at which a part starts.
    parts: Vec<Part>,
    /// Rank and start in one number, and then the end.
    pairs: BinaryHeap<Reverse<(u64, u32)>>,
}

impl Merger {
    /// Starts from characters, and returns the parts that are left when no pair has a rank.
    ///
    /// `rank` sees a pair's text and the length of its first half. The lowest wins, and of equals the leftmost.
    pub fn merge<'a>(
        &'a mut self,
        word: &'a [u8],
        mut rank: impl FnMut(&[u8], usize) -> Option<u32>,
    ) -> impl Iterator<Item = &'a [u8]> {
        let Self { parts, pairs } = self;
        let mut offer = |pairs: &mut BinaryHeap<_>, start: u32, middle: u32, end: u32| {
            if let Some(rank) = rank(&word[start as usize..end as usize], (middle - start) as usize) {
                pairs.push(Reverse((u64::from(rank) << 32 | u64::from(start), end)));
            }
        };
        let len = word.len() as u32;
        parts.resize(word.len(), Part::default());
        let (mut previous, mut start) = (0, 0);
        while start < len {
            let end = start + first_char_len(&word[start as usize..]) as u32;
            parts[start as usize] = Part { previous, end };
            if start > 0 {
                offer(pairs, previous, start, end);
            }
            (previous, start) = (start, end);
        }

        while let Some(Reverse((key, end))) = pairs.pop() {
            let start = key as u32;
            let Part { previous, end: middle } = parts[start as usize];
            // Either half may have been joined to another since the pair was offered.
            if middle >= end || parts[middle as usize].end != end {
                continue;
            }
            (parts[start as usize].end, parts[middle as usize].end) = (end, GONE);
            if start > 0 {
                offer(pairs, previous, start, end);
            }
            if end < len {
                parts[end as usize].previous = start;
                offer(pairs, start, end, parts[end as usize].end);
            }
        }

        let mut start = 0;
        std::iter::from_fn(move || {
            let end = parts.get(start)?.end as usize;
            Some(&word[std::mem::replace(&mut start, end)..end])
        })
    }
}

/// The pairs of characters that a merge may join.
///
/// Between any others a text can be cut without changing its tokens. That gives words, which are quick to merge and
/// can be cached, to the vocabularies that have no pre-tokenizer. Characters beyond ASCII share their bits, which
/// only costs a few cuts.
pub struct Joints(Box<[[u64; 4]; 256]>);

/// A byte for each character of a text, with where the character starts.
fn buckets(text: &[u8]) -> impl Iterator<Item = (usize, u8)> {
    let mut at = 0;
    std::iter::from_fn(move || {
        let rest = text.get(at..).filter(|rest| !rest.is_empty())?;
        let (start, character) = (at, &rest[..first_char_len(rest)]);
        at += character.len();
        Some(match character {
            [single] => (start, *single),
            // The space mark is in so many tokens that it needs a bucket of its own.
            [0xE2, 0x96, 0x81] => (start, b' '),
            _ => (start, character.iter().fold(0u8, |sum, &byte| sum.wrapping_mul(67).wrapping_add(byte)) | 0x80),
        })
    })
}

impl Joints {
    fn new(pairs: impl Iterator<Item = (u8, u8)>) -> Self {
        let mut bits = Box::new([[0; 4]; 256]);
        pairs.for_each(|(left, right)| bits[usize::from(left)][usize::from(right / 64)] |= 1 << (right % 64));
        Self(bits)
    }

    /// From the tokens that merges can make.
    pub fn within<'a>(tokens: impl Iterator<Item = &'a [u8]>) -> Self {
        let buckets = |token| buckets(token).map(|(_, bucket)| bucket);
        Self::new(tokens.flat_map(|token| buckets(token).zip(buckets(token).skip(1))))
    }

    /// From pairs with a space between their halves.
    pub fn of_merges<'a>(merges: impl Iterator<Item = &'a [u8]>) -> Self {
        Self::new(merges.filter_map(|merge| {
            let space = merge.iter().position(|&byte| byte == b' ')?;
            Some((buckets(&merge[..space]).last()?.1, buckets(&merge[space + 1..]).next()?.1))
        }))
    }

    pub fn split<'a>(&self, text: &'a [u8], mut emit: impl FnMut(&'a [u8])) {
        let (mut start, mut left) = (0, 0);
        for (at, right) in buckets(text) {
            if at > 0 && self.0[usize::from(left)][usize::from(right / 64)] >> (right % 64) & 1 == 0 {
                emit(&text[start..at]);
                start = at;
            }
            left = right;
        }
        emit(&text[start..]);
    }
}
