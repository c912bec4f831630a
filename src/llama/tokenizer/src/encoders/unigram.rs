//! SentencePiece's unigram model: of all the ways to spell a text, the one with the highest sum of scores.

use unicode_normalization::UnicodeNormalization;

use super::charsmap::CharsMap;
use super::{Encoder, Job};
use crate::metadata::Metadata;
use crate::spelling::SPACE_MARK;
use crate::tokens::Tokens;
use crate::unicode::{decode_lossy, first_char_len};
use crate::{Attributes, Error, Token, Trie};

/// How much worse than the rarest token an unknown character scores.
const UNKNOWN_PENALTY: f32 = 10.0;

pub struct Unigram {
    trie: Trie,
    /// Text that starts like one of these tokens is not normalized.
    user_defined: Trie,
    rules: CharsMap,
    unknown_score: f32,
    composes: bool,
    space_prefix: bool,
    collapses_spaces: bool,
}

/// The best spelling of the text up to some byte, by its last step.
#[derive(Clone, Copy)]
struct Path {
    score: f64,
    len: u32,
    token: Token,
}

impl Unigram {
    pub fn load(metadata: Metadata, tokens: &Tokens, space_prefix: bool) -> Result<Self, Error> {
        let trie_of = |attributes| Trie::new(tokens.with(attributes).map(|token| (token, tokens.text(token))));
        let lowest_score = tokens.with(Attributes::NORMAL).map(|token| tokens.score(token)).fold(f32::MAX, f32::min);
        let rules = metadata.read("precompiled_charsmap", "a whole SentencePiece character map", CharsMap::parse)?;
        Ok(Self {
            trie: trie_of(Attributes::NORMAL | Attributes::USER_DEFINED | Attributes::UNUSED),
            user_defined: trie_of(Attributes::USER_DEFINED),
            rules: rules.unwrap_or_default(),
            unknown_score: lowest_score - UNKNOWN_PENALTY,
            composes: metadata.flag("normalizer.nfc", false)?,
            space_prefix,
            collapses_spaces: metadata.flag("remove_extra_whitespaces", false)?,
        })
    }

    /// How many bytes at the start of a text are replaced, and by what.
    fn normalize_start<'a>(&'a self, text: &'a [u8]) -> (usize, &'a [u8]) {
        let protected = self.user_defined.path(text).count();
        if protected > 0 {
            return (protected, &text[..protected]);
        }
        self.rules.longest_rule(text).unwrap_or_else(|| {
            let character = &text[..first_char_len(text)];
            str::from_utf8(character).map_or((1, "\u{FFFD}".as_bytes()), |_| (character.len(), character))
        })
    }

    fn normalize(&self, mut text: &[u8]) -> Vec<u8> {
        let mut normal = Vec::with_capacity(text.len() * 3 / 2);
        let mut owes_mark = self.space_prefix || self.collapses_spaces;
        while !text.is_empty() {
            let (len, replacement) = self.normalize_start(text);
            for &byte in replacement {
                match byte {
                    b' ' if self.collapses_spaces => owes_mark = true,
                    b' ' => normal.extend_from_slice(SPACE_MARK.as_bytes()),
                    _ => {
                        if std::mem::take(&mut owes_mark) {
                            normal.extend_from_slice(SPACE_MARK.as_bytes());
                        }
                        normal.push(byte);
                    }
                }
            }
            text = &text[len..];
        }
        normal
    }
}

impl Encoder for Unigram {
    fn encode(&self, text: &[u8], Job { tokens, unknown, out, .. }: Job) {
        let text = match self.composes {
            true => self.normalize(String::from_iter(decode_lossy(text).nfc()).as_bytes()),
            false => self.normalize(text),
        };
        const NO_TOKEN: Token = -1;
        let unknown = unknown.unwrap_or(NO_TOKEN);
        let mut best = vec![Path { score: 0.0, len: 0, token: unknown }; text.len() + 1];
        let mut at = 0;
        while at < text.len() {
            let (so_far, char_len) = (best[at].score, first_char_len(&text[at..]));
            let mut offer = |len: usize, token, score: f32| {
                let (path, score) = (&mut best[at + len], so_far + f64::from(score));
                if path.len == 0 || score > path.score {
                    *path = Path { score, len: len as u32, token };
                }
            };
            let mut is_known = false;
            for (len, token) in self.trie.prefixes(&text[at..]) {
                let is_free = tokens.attributes(token).contains(Attributes::USER_DEFINED);
                offer(len, token, if is_free { 0.0 } else { tokens.score(token) });
                is_known |= len == char_len;
            }
            if !is_known {
                offer(char_len, unknown, self.unknown_score);
            }
            at += char_len;
        }

        let start = out.len();
        while at > 0 {
            let Path { len, token, .. } = best[at];
            let repeats_unknown = token == unknown && out[start..].last() == Some(&unknown);
            if token != NO_TOKEN && !repeats_unknown {
                out.push(token);
            }
            at -= len as usize;
        }
        out[start..].reverse();
    }
}
