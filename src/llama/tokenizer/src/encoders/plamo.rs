//! PLaMo's tokenizer: a unigram model with integer scores, which spells unknown characters in bytes.

use super::{Encoder, Job};
use crate::tokens::Tokens;
use crate::unicode::{decode_lossy, space};
use crate::{Attributes, Error, Token, Trie};

const SCORE_SCALE: f64 = 1e4;
const UNKNOWN_SCORE: i64 = -10_000_000;
/// A token that scores this or less is never used.
const UNUSABLE_SCORE: i64 = 2 * UNKNOWN_SCORE;
/// In PLaMo 3 it separates segments, and has no token.
const BOUNDARY: char = '\u{EE00}';

pub struct Plamo {
    trie: Trie,
    byte_tokens: Vec<Token>,
    has_segments: bool,
}

/// The best spelling of the text from some byte on, by its first step. A step without a token is spelled in bytes.
#[derive(Clone, Copy, Default)]
struct Path {
    score: i64,
    len: usize,
    token: Option<Token>,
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
        let trie = Trie::new((0..).zip(tokens.texts().iter()).filter(is_text));
        Ok(Self { trie, byte_tokens: byte_tokens.collect::<Result<_, _>>()?, has_segments })
    }

    fn encode_segment(&self, text: &str, tokens: &Tokens, out: &mut Vec<Token>) {
        let bytes = text.as_bytes();
        let mut best = vec![Path::default(); text.len() + 1];
        for (at, c) in text.char_indices().rev() {
            let mut path =
                Path { score: best[at + c.len_utf8()].score + UNKNOWN_SCORE, len: c.len_utf8(), token: None };
            for (len, token) in self.trie.prefixes(&bytes[at..]) {
                let total = score(tokens, token).map(|score| best[at + len].score + score);
                if let Some(score) = total.filter(|&total| total >= path.score) {
                    path = Path { score, len, token: Some(token) };
                }
            }
            best[at] = path;
        }
        let mut at = 0;
        while at < text.len() {
            let Path { len, token, .. } = best[at];
            match token {
                Some(token) => out.push(token),
                None => out.extend(bytes[at..at + len].iter().map(|&byte| self.byte_tokens[usize::from(byte)])),
            }
            at += len;
        }
    }

    /// Long runs of one character are segments of their own.
    fn encode_runs(&self, text: &str, tokens: &Tokens, out: &mut Vec<Token>) {
        let (mut start, mut at) = (0, 0);
        while let Some(c) = text[at..].chars().next() {
            let end = text.len() - text[at..].trim_start_matches(c).len();
            let shortest = if c == ' ' { 2 } else { 4 };
            if c == BOUNDARY || c != '\n' && end - at >= shortest * c.len_utf8() {
                self.encode_segment(&text[start..at], tokens, out);
                if c != BOUNDARY {
                    self.encode_segment(&text[at..end], tokens, out);
                }
                start = end;
            }
            at = end;
        }
        self.encode_segment(&text[start..], tokens, out);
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
    fn encode(&self, text: &[u8], Job { tokens, out, .. }: Job) {
        let text = decode_lossy(text);
        if !self.has_segments {
            return self.encode_segment(text.strip_prefix('\u{FEFF}').unwrap_or(&text), tokens, out);
        }
        let mut start = 0;
        for (at, _) in text.match_indices(TAG_START) {
            if let Some(len) = tag_len(&text[at..]).filter(|_| at >= start) {
                self.encode_runs(&text[start..at], tokens, out);
                self.encode_runs(&text[at..at + len], tokens, out);
                start = at + len;
            }
        }
        self.encode_runs(&text[start..], tokens, out);
    }
}
