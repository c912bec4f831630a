//! PLaMo's tokenizer: a unigram model with integer scores, which has byte fallback.

use super::score_window::ScoreWindow;
use super::{EncodeState, Encoder};
use crate::fallible::{self, FallibleVec};
use crate::tokens::Tokens;
use crate::unicode::{decode_lossy, space};
use crate::{Attributes, Error, Token, Trie};

const SCORE_SCALE: f64 = 1e4;
const UNKNOWN_SCORE: i64 = -10_000_000;
/// A token that scores this or less is never used.
const UNUSABLE_SCORE: i64 = 2 * UNKNOWN_SCORE;
/// In PLaMo 3 it separates segments, and has no token.
const BOUNDARY: char = '\u{EE00}';
/// In place of a token: the character is encoded as byte tokens.
const BYTE_FALLBACK: Token = -1;

pub struct Plamo {
    trie: Trie,
    byte_tokens: Vec<Token>,
    has_segments: bool,
}

fn score(tokens: &Tokens, token: Token) -> Option<i64> {
    let scaled = (f64::from(tokens.score(token)) * SCORE_SCALE).round();
    scaled.is_finite().then_some((scaled as i32).into()).filter(|&score| score > UNUSABLE_SCORE)
}

impl Plamo {
    pub fn new(tokens: &Tokens, has_segments: bool) -> Result<Self, Error> {
        let byte_tokens = (0..=u8::MAX).map(|byte| tokens.find_byte(byte).ok_or(Error::MissingByte(byte)));
        let is_text = |&(token, text): &(Token, &[u8])| {
            !tokens.attributes(token).contains(Attributes::BYTE) && str::from_utf8(text).is_ok()
        };
        let trie = Trie::new((0..).zip(tokens.texts().iter()).filter(is_text))?;
        Ok(Self { trie, byte_tokens: byte_tokens.collect::<Result<_, _>>()?, has_segments })
    }

    fn encode_segment(&self, text: &str, tokens: &Tokens, out: &mut Vec<Token>) -> fallible::Result<()> {
        let bytes = text.as_bytes();
        // The best segmentation of the text from each character on: its first token, and its score.
        let mut first_tokens = Vec::try_filled(BYTE_FALLBACK, text.len())?;
        let mut scores = ScoreWindow::<i64>::new(self.trie.longest_key(), text.len())?;
        for (at, c) in text.char_indices().rev() {
            let mut best = scores[at + c.len_utf8()] + UNKNOWN_SCORE;
            for (len, token) in self.trie.prefixes(&bytes[at..]) {
                let total = score(tokens, token).map(|score| scores[at + len] + score);
                if let Some(total) = total.filter(|&total| total >= best) {
                    best = total;
                    first_tokens[at] = token;
                }
            }
            scores[at] = best;
        }
        // The bytes inside a character start no token, so they follow its first.
        let mut at = 0;
        while let Some(&token) = first_tokens.get(at) {
            if token == BYTE_FALLBACK {
                out.try_push(self.byte_tokens[usize::from(bytes[at])])?;
                at += 1;
            } else {
                out.try_push(token)?;
                at += tokens.text(token).len();
            }
        }
        Ok(())
    }

    /// Long runs of one character are segments of their own.
    fn encode_runs(&self, text: &str, tokens: &Tokens, out: &mut Vec<Token>) -> fallible::Result<()> {
        let mut start = 0;
        let mut at = 0;
        while let Some(c) = text[at..].chars().next() {
            let end = text.len() - text[at..].trim_start_matches(c).len();
            let shortest = if c == ' ' { 2 } else { 4 };
            if c == BOUNDARY || c != '\n' && end - at >= shortest * c.len_utf8() {
                self.encode_segment(&text[start..at], tokens, out)?;
                if c != BOUNDARY {
                    self.encode_segment(&text[at..end], tokens, out)?;
                }
                start = end;
            }
            at = end;
        }
        self.encode_segment(&text[start..], tokens, out)
    }
}

const TAG_START: &str = "<|plamo:";

/// The length of the `<|plamo:NAME|>` that starts a text, if it is well formed.
fn tag_len(text: &str) -> Option<usize> {
    let in_name = |&c: &char| !(c == '|' || space(c) || ('\x1C'..='\x1F').contains(&c));
    let name = text[TAG_START.len()..].chars().take(64).take_while(in_name);
    let end = TAG_START.len() + name.map(char::len_utf8).sum::<usize>();
    text[end..].starts_with("|>").then_some(end + 2)
}

impl Encoder for Plamo {
    fn encode(&self, text: &[u8], EncodeState { tokens, out, .. }: EncodeState) -> fallible::Result<()> {
        let text = decode_lossy(text)?;
        if !self.has_segments {
            return self.encode_segment(text.strip_prefix('\u{FEFF}').unwrap_or(&text), tokens, out);
        }
        let mut start = 0;
        for (at, _) in text.match_indices(TAG_START) {
            if at >= start
                && let Some(len) = tag_len(&text[at..])
            {
                self.encode_runs(&text[start..at], tokens, out)?;
                self.encode_runs(&text[at..at + len], tokens, out)?;
                start = at + len;
            }
        }
        self.encode_runs(&text[start..], tokens, out)
    }
}
