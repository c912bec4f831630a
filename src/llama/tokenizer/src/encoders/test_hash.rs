//! The `test` tokenizer, for models of random weights: a token is the hash of five bytes.

use super::{EncodeState, Encoder};
use crate::Token;
use crate::fallible::{FallibleVec, Result};

pub struct TestHash;

impl Encoder for TestHash {
    fn encode(&self, text: &[u8], EncodeState { tokens, out, .. }: EncodeState) -> Result<()> {
        let hash = |chunk: &[u8]| chunk.iter().fold(0, |hash, &byte| hash * 31 + usize::from(byte));
        out.try_extend(text.chunks(5).filter_map(|chunk| hash(chunk).checked_rem(tokens.len())).map(|id| id as Token))
    }
}
