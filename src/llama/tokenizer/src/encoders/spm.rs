//! SPM, SentencePiece's BPE model: any two neighbours that form a token merge, in the order of the tokens' scores.

use super::merge::{MergeablePairs, Merger};
use super::{EncodeState, Encoder};
use crate::escape::{ESCAPED_SPACE, escape_whitespace};
use crate::fallible::{FallibleVec, Result};
use crate::tokens::Tokens;

pub struct Spm {
    mergeable: MergeablePairs,
    add_space_prefix: bool,
}

impl Spm {
    pub fn new(tokens: &Tokens, add_space_prefix: bool) -> Self {
        Self { mergeable: MergeablePairs::within(tokens.texts().iter()), add_space_prefix }
    }
}

/// Maps higher scores to lower ranks.
fn rank_of(score: f32) -> u32 {
    // Adding zero makes -0 equal to 0.
    let bits = (score + 0.0).to_bits();
    if bits >> 31 == 1 { bits } else { bits ^ (u32::MAX >> 1) }
}

impl Encoder for Spm {
    fn encode(&self, text: &[u8], EncodeState { tokens, unknown, cache, out, .. }: EncodeState) -> Result<()> {
        let mut escaped = Vec::from(if self.add_space_prefix { ESCAPED_SPACE } else { "" });
        escape_whitespace(text, &mut escaped)?;
        let mut merger = Merger::default();
        let byte_token = |&byte: &u8| tokens.find_byte(byte).or_else(|| tokens.find([byte])).or(unknown);
        let mut words = cache.batch(out, |word, out| {
            for part in merger.merge(word, |pair, _| tokens.find(pair).map(|token| rank_of(tokens.score(token))))? {
                match tokens.find(part) {
                    Some(token) => out.try_push(token)?,
                    None => out.try_extend(part.iter().filter_map(byte_token))?,
                }
            }
            Ok(())
        });
        self.mergeable.split(&escaped, |word| words.push(word));
        words.finish()
    }
}
