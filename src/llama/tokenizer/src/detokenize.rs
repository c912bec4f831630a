//! Detokenizing: from tokens to their pieces, and to text.

use ggml_gguf::Strings;

use crate::escape::{parse_byte_token, unescape_python, unescape_whitespace, unicode_to_bytes};
use crate::fallible::{self, get_or_build};
use crate::unicode::chars_lossy;
use crate::{Attributes, Error, Specials, Token, Trie, Vocab, VocabType};

/// How the text of a normal token is escaped in the GGUF file.
#[derive(Clone, Copy, Default, PartialEq)]
pub enum Escaping {
    #[default]
    Literal,
    EscapedSpaces,
    Gpt2,
    Python,
    /// It is shown as its id.
    Number,
}

#[derive(Default)]
pub struct TextOptions {
    pub escaping: Escaping,
    /// A space is put before each stretch of text.
    pub add_space_prefix: bool,
    /// Metaspace's prepend scheme `first`: an escaped space is put before the whole text, unless it has one.
    pub prepend_first: bool,
    /// Spaces before punctuation are removed from decoded text.
    pub clean_spaces: bool,
}

impl Vocab {
    /// The bytes that a token stands for. A control token has none unless `show_control`.
    ///
    /// `None` if there is no such token, or no room for the [`pieces`](Self::pieces).
    pub fn piece(&self, token: Token, show_control: bool) -> Option<&[u8]> {
        let piece = self.pieces().ok()?.get(token as usize)?;
        Some(if show_control || !self.attributes(token).intersects(Attributes::HIDDEN) { piece } else { &[] })
    }

    /// Every token's bytes, control tokens' too.
    pub fn pieces(&self) -> fallible::Result<&Strings> {
        get_or_build(&self.lazy.pieces, || {
            let mut pieces = Strings::default();
            let mut piece = Vec::new();
            for (token, text) in (0..).zip(self.texts().iter()) {
                piece.clear();
                self.write_piece(token, text, &mut piece);
                pieces.try_push(&piece)?;
            }
            Ok(pieces)
        })
    }

    /// All tokens, by their [`pieces`](Self::pieces).
    pub fn piece_trie(&self) -> fallible::Result<&Trie> {
        get_or_build(&self.lazy.piece_trie, || Trie::new((0..).zip(self.pieces()?.iter())))
    }

    fn write_piece(&self, token: Token, text: &[u8], out: &mut Vec<u8>) {
        let is = |attributes| self.attributes(token).intersects(attributes);
        match self.text_options.escaping {
            Escaping::Number => out.extend(format!("{token:x}").bytes()),
            Escaping::Python => unescape_python(text, out),
            _ if is(Attributes::SPECIAL) => out.extend(text),
            _ if is(Attributes::BYTE) => out.extend(parse_byte_token(text)),
            Escaping::Literal => out.extend(text),
            _ if !is(Attributes::NORMAL) => {}
            Escaping::EscapedSpaces => unescape_whitespace(text, out),
            Escaping::Gpt2 => unicode_to_bytes(chars_lossy(text), out),
        }
    }

    pub fn detokenize(&self, mut tokens: &[Token], specials: Specials) -> Result<Vec<u8>, Error> {
        let mut text = Vec::new();
        if self.vocab_type == VocabType::None {
            return Ok(text);
        }
        self.pieces()?;
        let mut strip_space = self.text_options.add_space_prefix;
        let mut strip_mark = self.text_options.prepend_first;
        if specials.add_special && self.add_bos && !tokens.is_empty() && tokens.first().copied() == self.special.bos {
            tokens = &tokens[1..];
            strip_space = false;
        }
        if specials.add_special && self.add_eos && !tokens.is_empty() && tokens.last().copied() == self.special.eos {
            tokens = &tokens[..tokens.len() - 1];
        }
        for &token in tokens {
            let mut piece = self.piece(token, specials.parse_special).ok_or(Error::NoSuchToken(token))?;
            if strip_space || strip_mark {
                piece = piece.strip_prefix(b" ").unwrap_or(piece);
            }
            strip_space = false;
            strip_mark = strip_mark && self.piece(token, specials.parse_special) == Some(&[]);
            text.try_reserve(piece.len())?;
            text.extend_from_slice(piece);
        }
        if self.text_options.clean_spaces {
            clean_spaces(&mut text);
        }
        Ok(text)
    }
}

/// Undoes the spaces that splitting at punctuation leaves, as Transformers' `clean_up_tokenization_spaces` does.
fn clean_spaces(text: &mut Vec<u8>) {
    // A rule sees what follows a space. If that space goes, it says whether the second byte after it goes too.
    type Rule = fn(&[u8]) -> Option<bool>;
    let rules: [Rule; _] = [
        |after| matches!(after, [b'?' | b'!' | b'.' | b',', ..]).then_some(false),
        |after| after.starts_with(b"' ").then_some(true),
        |after| matches!(after, [b'\'', b's' | b'm', ..] | [b'\'', b'r' | b'v', b'e', ..]).then_some(false),
    ];
    for rule in rules {
        let mut read = 0;
        let mut written = 0;
        while read < text.len() {
            let (kept, step) = match (text[read] == b' ').then(|| rule(&text[read + 1..])).flatten() {
                Some(and_next) => (read + 1, 2 + usize::from(and_next)),
                None => (read, 1),
            };
            text[written] = text[kept];
            read += step;
            written += 1;
        }
        text.truncate(written);
    }
}
