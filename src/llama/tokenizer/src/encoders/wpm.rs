//! WPM, BERT's WordPiece: text is split at spaces and punctuation, and each word is covered by the longest tokens that
//! fit.

use unicode_normalization::char::decompose_canonical;

use super::{EncodeState, Encoder};
use crate::escape::ESCAPED_SPACE;
use crate::fallible::{self, FallibleVec, push_char};
use crate::metadata::Metadata;
use crate::normalize::Normalizer;
use crate::tokens::Tokens;
use crate::unicode::{control, decode_lossy, han, lowercase, mark, punctuation, space};
use crate::{Error, Token, Trie};

pub struct Wpm {
    trie: Trie,
    lowercase: bool,
    strip_accents: bool,
}

impl Wpm {
    pub fn load(metadata: Metadata, tokens: &Tokens, normalizer: &Normalizer) -> Result<Self, Error> {
        let lowercase = metadata.flag("normalizer.lowercase", true)?;
        let strip_accents = metadata.flag("normalizer.strip_accents", lowercase)? && !normalizer.strips_accents();
        Ok(Self { trie: Trie::new((0..).zip(tokens.texts().iter()))?, lowercase, strip_accents })
    }

    fn normalize(&self, c: char) -> Option<char> {
        let mut base = None;
        if self.strip_accents && !c.is_ascii() {
            decompose_canonical(c, |part| base = base.or(Some(part)));
        }
        let c = base.unwrap_or(c);
        let is_dropped = c == '\u{FFFD}' || control(c) && !space(c) || self.strip_accents && mark(c);
        (!is_dropped).then(|| if self.lowercase { lowercase(c) } else { c })
    }

    /// A word that tokens cannot cover to its end becomes one UNK token.
    fn encode_word(&self, mut word: &[u8], unknown: Option<Token>, out: &mut Vec<Token>) -> fallible::Result<()> {
        let start = out.len();
        while let Some((len, token)) = self.trie.prefixes(word).last() {
            out.try_push(token)?;
            word = &word[len..];
        }
        if !word.is_empty() {
            out.truncate(start);
            out.try_extend(unknown)?;
        }
        Ok(())
    }
}

fn stands_alone(c: char) -> bool {
    // Hugging Face's list of ideographs stops at extension E, and lacks the start of it.
    let is_ideograph = han(c) && !matches!(u32::from(c), 0x2B820..0x2B920 | 0x2CEB0..=0x2EBEF);
    c.is_ascii_punctuation() || punctuation(c) || is_ideograph
}

impl Encoder for Wpm {
    fn encode(&self, text: &[u8], EncodeState { unknown, out, .. }: EncodeState) -> fallible::Result<()> {
        let mut word = String::from(ESCAPED_SPACE);
        let mut finish = |word: &mut String| -> fallible::Result<()> {
            if word.len() > ESCAPED_SPACE.len() {
                self.encode_word(word.as_bytes(), unknown, out)?;
                word.truncate(ESCAPED_SPACE.len());
            }
            Ok(())
        };
        for c in decode_lossy(text)?.chars().filter_map(|c| self.normalize(c)) {
            if space(c) {
                finish(&mut word)?;
            } else if stands_alone(c) {
                finish(&mut word)?;
                push_char(&mut word, c)?;
                finish(&mut word)?;
            } else {
                push_char(&mut word, c)?;
            }
        }
        finish(&mut word)
    }
}
