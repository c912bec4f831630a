//! The encoders that need no search.

use ggml_gguf::Strings;

use super::{Encoder, Job};
use crate::{Token, Trie};

/// RWKV's tokenizer: always the longest token that fits.
pub struct Greedy(Trie);

impl Greedy {
    pub fn new(pieces: &Strings) -> Self {
        Self(Trie::new((0..).zip(pieces.iter())))
    }
}

impl Encoder for Greedy {
    fn encode(&self, mut text: &[u8], Job { unknown, out, .. }: Job) {
        while !text.is_empty() {
            let (len, token) = self.0.prefixes(text).last().map_or((1, unknown), |(len, token)| (len, Some(token)));
            out.extend(token);
            text = &text[len..];
        }
    }
}

/// For models of random weights: a token is the hash of five bytes.
pub struct Hashing;

impl Encoder for Hashing {
    fn encode(&self, text: &[u8], Job { tokens, out, .. }: Job) {
        let hash = |chunk: &[u8]| chunk.iter().fold(0, |hash, &byte| hash * 31 + usize::from(byte));
        out.extend(text.chunks(5).filter_map(|chunk| hash(chunk).checked_rem(tokens.len())).map(|id| id as Token));
    }
}
