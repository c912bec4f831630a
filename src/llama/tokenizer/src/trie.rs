//! A prefix tree of tokens.

use std::ops::Range;

use crate::Token;
use crate::fallible::{FallibleVec, Result};

/// The index of a node of a [`Trie`].
pub type Node = u32;

#[derive(Clone, Copy)]
struct Links {
    /// The children run up to the next node's first.
    first_child: Node,
    /// Where the tokens that end here are in `tokens`.
    first_token: u32,
    n_tokens: u32,
}

/// Nodes lie breadth first, so that a node's children are neighbours.
pub struct Trie {
    /// The byte that leads to each node.
    bytes: Vec<u8>,
    links: Vec<Links>,
    /// In the order of their keys.
    tokens: Vec<Token>,
    longest_key: usize,
}

impl Trie {
    pub const ROOT: Node = 0;

    /// Builds a trie of tokens by their keys.
    pub fn new<'a>(entries: impl Iterator<Item = (Token, &'a [u8])>) -> Result<Self> {
        /// 0 where the key has ended, else its byte at the current depth plus 1.
        type Digit = u16;
        let mut entries: Vec<(Digit, Token, &[u8])> = Vec::try_from_iter(entries.map(|(token, key)| (0, token, key)))?;
        let mut bytes = vec![0];
        let mut links = Vec::new();
        // The entries below each node of one depth.
        let mut level = vec![Range { start: 0, end: entries.len() }];
        for depth in 0.. {
            let mut deeper = Vec::new();
            for range in level {
                let below = &mut entries[range.clone()];
                for (digit, _, key) in below.iter_mut() {
                    *digit = key.get(depth).map_or(0, |&byte| Digit::from(byte) + 1);
                }
                below.sort_unstable_by_key(|entry| entry.0);
                let n_tokens = below.partition_point(|entry| entry.0 == 0);
                below[..n_tokens].sort_unstable_by_key(|entry| entry.1);
                let first_child = bytes.len() as Node;
                let first_token = range.start as u32;
                links.try_push(Links { first_child, first_token, n_tokens: n_tokens as u32 })?;
                let mut start = range.start + n_tokens;
                for child in below[n_tokens..].chunk_by(|a, b| a.0 == b.0) {
                    bytes.try_push((child[0].0 - 1) as u8)?;
                    deeper.try_push(start..start + child.len())?;
                    start += child.len();
                }
            }
            if deeper.is_empty() {
                break;
            }
            level = deeper;
        }
        links.try_push(Links { first_child: bytes.len() as Node, first_token: 0, n_tokens: 0 })?;
        let longest_key = entries.iter().map(|entry| entry.2.len()).max().unwrap_or(0);
        Ok(Self { bytes, links, tokens: Vec::try_from_iter(entries.iter().map(|entry| entry.1))?, longest_key })
    }

    pub fn longest_key(&self) -> usize {
        self.longest_key
    }

    /// In the order of their bytes.
    #[inline]
    pub fn children(&self, node: Node) -> Range<Node> {
        self.links[node as usize].first_child..self.links[node as usize + 1].first_child
    }

    /// The last byte of the node's key.
    #[inline]
    pub fn byte(&self, node: Node) -> u8 {
        self.bytes[node as usize]
    }

    /// The tokens whose key ends here, in ascending order.
    #[inline]
    pub fn tokens(&self, node: Node) -> &[Token] {
        let links = self.links[node as usize];
        &self.tokens[links.first_token as usize..][..links.n_tokens as usize]
    }

    #[inline]
    pub fn child(&self, node: Node, byte: u8) -> Option<Node> {
        let Range { start, end } = self.children(node);
        self.bytes[start as usize..end as usize].binary_search(&byte).ok().map(|index| start + index as Node)
    }

    /// The nodes along `text`, as far as some key agrees with it.
    pub fn path(&self, text: &[u8]) -> impl Iterator<Item = Node> {
        text.iter().scan(Self::ROOT, |node, &byte| self.child(*node, byte).inspect(|&child| *node = child))
    }

    /// The keys that `text` starts with, shortest first: the length of each, and its last token.
    pub fn prefixes(&self, text: &[u8]) -> impl Iterator<Item = (usize, Token)> {
        self.path(text).zip(1..).filter_map(|(node, len)| Some((len, *self.tokens(node).last()?)))
    }
}
