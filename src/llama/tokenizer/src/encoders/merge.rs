//! The merge loop that BPE and SPM share: it joins neighbouring symbols of a word, best pair first.

use crate::fallible::Result;
use crate::unicode::first_char_len;

/// In place of a rank: no part starts at this byte, or it does not merge with the next.
const UNRANKED: u32 = u32::MAX;
/// So many ranks are searched one by one.
const BLOCK_LEN: usize = 16;

/// Working memory, kept from word to word: about five bytes for each of the word's.
#[derive(Default)]
pub struct Merger {
    /// A bit for each byte at which a part starts, and one for the word's end.
    starts: Vec<u64>,
    /// At the byte where a part starts, the rank of that part and the next as a pair. It is padded to whole blocks.
    ranks: Vec<u32>,
    /// A tournament tree with its root at 1 and a leaf for each block. A node holds the lowest rank below it in its
    /// high half, and where that is in its low half.
    best: Vec<u64>,
}

impl Merger {
    /// Starts from characters, and returns the parts that are left when no pair has a rank.
    ///
    /// `rank` sees a pair's text and the length of its first half. The lowest wins, and of equals the leftmost.
    pub fn merge<'a>(
        &'a mut self,
        word: &'a [u8],
        mut rank: impl FnMut(&[u8], usize) -> Option<u32>,
    ) -> Result<impl Iterator<Item = &'a [u8]>> {
        let mut rank_of = |start: usize, middle: usize, end: usize| {
            rank(&word[start..end], middle - start).map_or(UNRANKED, |rank| rank.min(UNRANKED - 1))
        };
        self.clear(word.len())?;
        let mut previous = 0;
        let mut start = 0;
        while start < word.len() {
            let end = start + first_char_len(&word[start..]);
            self.starts[end / 64] |= 1 << (end % 64);
            if start > 0 {
                self.ranks[previous] = rank_of(previous, start, end);
            }
            previous = start;
            start = end;
        }
        self.build_tree();

        while let Some(start) = self.best_pair() {
            let middle = self.end_of(start);
            let end = self.end_of(middle);
            self.starts[middle / 64] &= !(1 << (middle % 64));
            self.ranks[middle] = UNRANKED;
            self.ranks[start] = if end < word.len() { rank_of(start, end, self.end_of(end)) } else { UNRANKED };
            let previous = self.start_of(start.saturating_sub(1));
            if start > 0 {
                self.ranks[previous] = rank_of(previous, start, end);
            }
            for block in previous / BLOCK_LEN..=middle / BLOCK_LEN {
                self.update_tree(block);
            }
        }

        let mut start = 0;
        Ok(std::iter::from_fn(move || {
            let end = (start < word.len()).then(|| self.end_of(start))?;
            Some(&word[std::mem::replace(&mut start, end)..end])
        }))
    }

    fn clear(&mut self, len: usize) -> Result<()> {
        fn refill<T: Clone>(values: &mut Vec<T>, len: usize, value: T) -> Result<()> {
            values.clear();
            values.try_reserve(len)?;
            values.resize(len, value);
            Ok(())
        }
        let n_blocks = len.div_ceil(BLOCK_LEN);
        refill(&mut self.ranks, n_blocks * BLOCK_LEN, UNRANKED)?;
        refill(&mut self.best, 2 * n_blocks, 0)?;
        refill(&mut self.starts, len / 64 + 1, 0)?;
        self.starts[0] = 1;
        Ok(())
    }

    /// The end of the part that holds a byte.
    #[inline]
    fn end_of(&self, byte: usize) -> usize {
        let mut at = byte + 1;
        loop {
            match self.starts[at / 64] >> (at % 64) {
                0 => at = (at | 63) + 1,
                later => return at + later.trailing_zeros() as usize,
            }
        }
    }

    /// The start of the part that holds a byte.
    #[inline]
    fn start_of(&self, mut byte: usize) -> usize {
        loop {
            match self.starts[byte / 64] << (63 - byte % 64) {
                0 => byte = (byte & !63) - 1,
                earlier => return byte - earlier.leading_zeros() as usize,
            }
        }
    }

    #[inline]
    fn best_pair(&self) -> Option<usize> {
        self.best.get(1).filter(|&&best| best >> 32 < UNRANKED.into()).map(|&best| best as u32 as usize)
    }

    #[inline]
    fn best_in_block(&self, block: usize) -> u64 {
        let start = block * BLOCK_LEN;
        let ranks: &[u32; BLOCK_LEN] = &self.ranks.as_chunks().0[block];
        let key = |index: usize| u64::from(ranks[index]) << 32 | index as u64;
        // In fours, so that the comparisons do not wait for each other.
        let best_of_four = |first: usize| key(first).min(key(first + 1)).min(key(first + 2).min(key(first + 3)));
        (0..BLOCK_LEN / 4).map(|quarter| best_of_four(4 * quarter)).fold(u64::MAX, u64::min) + start as u64
    }

    fn build_tree(&mut self) {
        let n_blocks = self.best.len() / 2;
        for block in 0..n_blocks {
            self.best[n_blocks + block] = self.best_in_block(block);
        }
        for node in (1..n_blocks).rev() {
            self.best[node] = self.best[2 * node].min(self.best[2 * node + 1]);
        }
    }

    #[inline]
    fn update_tree(&mut self, block: usize) {
        let mut node = self.best.len() / 2 + block;
        let mut best = self.best_in_block(block);
        while std::mem::replace(&mut self.best[node], best) != best && node > 1 {
            best = best.min(self.best[node ^ 1]);
            node /= 2;
        }
    }
}

/// The pairs of characters that a merge may join.
///
/// Between any others a text can be cut without changing its tokens. That gives words, which are quick to merge and
/// can be cached, to the vocabularies that have no pre-tokenizer. Characters beyond ASCII share their bits, which
/// only costs a few cuts.
pub struct MergeablePairs(Box<[[u64; 4]; 256]>);

/// A byte for each character of a text, with where the character starts.
fn buckets(text: &[u8]) -> impl Iterator<Item = (usize, u8)> {
    let mut at = 0;
    std::iter::from_fn(move || {
        let rest = text.get(at..).filter(|rest| !rest.is_empty())?;
        let start = at;
        let character = &rest[..first_char_len(rest)];
        at += character.len();
        Some(match character {
            [single] => (start, *single),
            // The escaped space is in so many tokens that it needs a bucket of its own.
            [0xE2, 0x96, 0x81] => (start, b' '),
            _ => (start, character.iter().fold(0u8, |sum, &byte| sum.wrapping_mul(67).wrapping_add(byte)) | 0x80),
        })
    })
}

impl MergeablePairs {
    fn new(pairs: impl Iterator<Item = (u8, u8)>) -> Self {
        let mut bits = Box::new([[0; 4]; 256]);
        for (left, right) in pairs {
            bits[usize::from(left)][usize::from(right / 64)] |= 1 << (right % 64);
        }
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
        let mut start = 0;
        let mut left = 0;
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
