//! The encoders that need no search.

use ggml_gguf::Strings;

use super::{Encoder, Job};
use crate::fallible::{FallibleVec, Result};
use crate::{Token, Trie};

/// RWKV's tokenizer: always the longest token that fits.
pub struct Greedy(Trie);

impl Greedy {
    pub fn new(pieces: &Strings) -> Result<Self> {
        Trie::new((0..).zip(pieces.iter())).map(Self)
    }
}

impl Encoder for Greedy {
    fn encode(&self, mut text: &[u8], Job { unknown, out, .. }: Job) -> Result<()> {
        while !text.is_empty() {
            let (len, token) = self.0.prefixes(text).last().map_or((1, unknown), |(len, token)| (len, Some(token)));
            out.try_extend(token)?;
            text = &text[len..];
        }
        Ok(())
    }
}

/// For models of random weights: a token is the hash of five bytes.
pub struct Hashing;

impl Encoder for Hashing {
    fn encode(&self, text: &[u8], Job { tokens, out, .. }: Job) -> Result<()> {
        let hash = |chunk: &[u8]| chunk.iter().fold(0, |hash, &byte| hash * 31 + usize::from(byte));
        out.try_extend(text.chunks(5).filter_map(|chunk| hash(chunk).checked_rem(tokens.len())).map(|id| id as Token))
    }
}
