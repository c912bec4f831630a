//! UGM, SentencePiece's unigram model: of all segmentations of a text, the one with the highest sum of scores.

use super::charsmap::CharsMap;
use super::score_window::ScoreWindow;
use super::{EncodeState, Encoder};
use crate::escape::ESCAPED_SPACE;
use crate::fallible::{self, FallibleVec};
use crate::metadata::Metadata;
use crate::normalize::to_nfc;
use crate::tokens::Tokens;
use crate::unicode::{decode_lossy, first_char_len};
use crate::{Attributes, Error, Token, Trie};

/// How much worse than the rarest token an unknown character scores.
const UNKNOWN_PENALTY: f32 = 10.0;

pub struct Ugm {
    trie: Trie,
    /// Text that starts like one of these tokens is not normalized.
    user_defined: Trie,
    charsmap: CharsMap,
    unknown_score: f32,
    /// An unknown character is encoded as these if it can be, which is SentencePiece's byte fallback.
    byte_tokens: Vec<Option<Token>>,
    applies_nfc: bool,
    add_space_prefix: bool,
    remove_extra_whitespaces: bool,
}

/// The last step of the best segmentation of a text's prefix, in four bytes: a token, or minus the length of an unknown
/// character.
type Step = Token;

const UNREACHED: Step = Step::MIN;

impl Ugm {
    pub fn load(metadata: Metadata, tokens: &Tokens, add_space_prefix: bool) -> Result<Self, Error> {
        let trie_of = |attributes| Trie::new(tokens.with(attributes).map(|token| (token, tokens.text(token))));
        let lowest_score = tokens.with(Attributes::NORMAL).map(|token| tokens.score(token)).fold(f32::MAX, f32::min);
        let charsmap = metadata.read("precompiled_charsmap", "a whole SentencePiece character map", CharsMap::parse)?;
        let is_byte = |&token: &Token| tokens.attributes(token).contains(Attributes::BYTE);
        Ok(Self {
            trie: trie_of(Attributes::NORMAL | Attributes::USER_DEFINED | Attributes::UNUSED)?,
            user_defined: trie_of(Attributes::USER_DEFINED)?,
            charsmap: charsmap.unwrap_or_default(),
            unknown_score: lowest_score - UNKNOWN_PENALTY,
            byte_tokens: (0..=u8::MAX).map(|byte| tokens.find_byte(byte).filter(is_byte)).collect(),
            applies_nfc: metadata.flag("normalizer.nfc", false)?,
            add_space_prefix,
            remove_extra_whitespaces: metadata.flag("remove_extra_whitespaces", false)?,
        })
    }

    /// How many bytes at the start of a text are replaced, and by what.
    fn normalize_start<'a>(&'a self, text: &'a [u8]) -> (usize, &'a [u8]) {
        let protected = self.user_defined.path(text).count();
        if protected > 0 {
            return (protected, &text[..protected]);
        }
        self.charsmap.longest_rule(text).unwrap_or_else(|| {
            let character = &text[..first_char_len(text)];
            str::from_utf8(character).map_or((1, "\u{FFFD}".as_bytes()), |_| (character.len(), character))
        })
    }

    fn normalize(&self, mut text: &[u8]) -> fallible::Result<Vec<u8>> {
        let mut normal = Vec::new();
        normal.try_reserve(text.len() * 3 / 2)?;
        let mut is_space_pending = self.add_space_prefix || self.remove_extra_whitespaces;
        while !text.is_empty() {
            let (len, replacement) = self.normalize_start(text);
            for &byte in replacement {
                match byte {
                    b' ' if self.remove_extra_whitespaces => is_space_pending = true,
                    b' ' => normal.try_extend_from_slice(ESCAPED_SPACE.as_bytes())?,
                    _ => {
                        if std::mem::take(&mut is_space_pending) {
                            normal.try_extend_from_slice(ESCAPED_SPACE.as_bytes())?;
                        }
                        normal.try_push(byte)?;
                    }
                }
            }
            text = &text[len..];
        }
        Ok(normal)
    }

    /// Viterbi's algorithm. The result has a step for each position at which a character ends.
    fn viterbi(&self, text: &[u8], tokens: &Tokens) -> fallible::Result<Vec<Step>> {
        let mut steps = Vec::try_filled(UNREACHED, text.len() + 1)?;
        let mut scores = ScoreWindow::<f64>::new(self.trie.longest_key(), text.len())?;
        let mut at = 0;
        while at < text.len() {
            let so_far = scores[at];
            let char_len = first_char_len(&text[at..]);
            let mut offer = |len: usize, step: Step, score: f32| {
                let score = so_far + f64::from(score);
                if steps[at + len] == UNREACHED || score > scores[at + len] {
                    steps[at + len] = step;
                    scores[at + len] = score;
                }
            };
            let mut is_known = false;
            for (len, token) in self.trie.prefixes(&text[at..]) {
                let is_free = tokens.attributes(token).contains(Attributes::USER_DEFINED);
                offer(len, token, if is_free { 0.0 } else { tokens.score(token) });
                is_known |= len == char_len;
            }
            if !is_known {
                offer(char_len, -(char_len as Step), self.unknown_score);
            }
            at += char_len;
        }
        Ok(steps)
    }
}

impl Encoder for Ugm {
    fn encode(&self, text: &[u8], EncodeState { tokens, unknown, out, .. }: EncodeState) -> fallible::Result<()> {
        let text = if self.applies_nfc {
            self.normalize(to_nfc(&decode_lossy(text)?)?.as_bytes())
        } else {
            self.normalize(text)
        }?;
        let steps = self.viterbi(&text, tokens)?;
        let start = out.len();
        let mut end = text.len();
        while end > 0 {
            let step = steps[end];
            let len = if step < 0 { step.unsigned_abs() as usize } else { tokens.text(step).len() };
            let as_bytes = text[end - len..end].iter().rev().map(|&byte| self.byte_tokens[usize::from(byte)]);
            if step < 0 && as_bytes.clone().all(|token| token.is_some()) {
                out.try_extend(as_bytes.flatten())?;
            } else {
                let token = if step < 0 { unknown } else { Some(step) };
                if token != unknown || out[start..].last() != unknown.as_ref() {
                    out.try_extend(token)?;
                }
            }
            end -= len;
        }
        out[start..].reverse();
        Ok(())
    }
}
