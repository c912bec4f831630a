//! SentencePiece's byte-pair model: any two neighbours that spell a token merge, in the order of the tokens' scores.

use super::merge::{Joints, Merger};
use super::{Encoder, Job};
use crate::fallible::{FallibleVec, Result};
use crate::spelling::{SPACE_MARK, mark_spaces};
use crate::tokens::Tokens;

pub struct SentencePiece {
    joints: Joints,
    space_prefix: bool,
}

impl SentencePiece {
    pub fn new(tokens: &Tokens, space_prefix: bool) -> Self {
        Self { joints: Joints::within(tokens.texts().iter()), space_prefix }
    }
}

/// Maps higher scores to lower ranks.
fn rank_of(score: f32) -> u32 {
    // Adding zero makes -0 equal to 0.
    let bits = (score + 0.0).to_bits();
    if bits >> 31 == 1 { bits } else { bits ^ (u32::MAX >> 1) }
}

impl Encoder for SentencePiece {
    fn encode(&self, text: &[u8], Job { tokens, unknown, cache, out, .. }: Job) -> Result<()> {
        let mut marked = Vec::from(if self.space_prefix { SPACE_MARK } else { "" });
        mark_spaces(text, &mut marked)?;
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
        self.joints.split(&marked, |word| words.push(word));
        words.finish()
    }
}
