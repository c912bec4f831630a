//! RWKV's tokenizer, which always takes the longest token that fits.

use ggml_gguf::Strings;

use super::{EncodeState, Encoder};
use crate::Trie;
use crate::fallible::{FallibleVec, Result};

pub struct Rwkv(Trie);

impl Rwkv {
    pub fn new(pieces: &Strings) -> Result<Self> {
        Trie::new((0..).zip(pieces.iter())).map(Self)
    }
}

impl Encoder for Rwkv {
    fn encode(&self, mut text: &[u8], EncodeState { unknown, out, .. }: EncodeState) -> Result<()> {
        while !text.is_empty() {
            let (len, token) = self.0.prefixes(text).last().map_or((1, unknown), |(len, token)| (len, Some(token)));
            out.try_extend(token)?;
            text = &text[len..];
        }
        Ok(())
    }
}
