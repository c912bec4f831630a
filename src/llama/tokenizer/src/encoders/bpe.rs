//! BPE, byte-pair encoding: a pre-tokenizer splits text into words, and a ranked list of merges joins their characters.

use std::borrow::Cow;

use ggml_gguf::Strings;

use super::merge::{MergeablePairs, Merger};
use super::{EncodeState, Encoder};
use crate::escape::{ESCAPED_SPACE, bytes_to_unicode};
use crate::fallible::{self, FallibleVec, collect_chars, concat, push_char, replace};
use crate::index::{Index, Prefer};
use crate::metadata::{Metadata, missing};
use crate::pre::{Alphabet, PreFlags, PreTokenizer};
use crate::tokens::Tokens;
use crate::unicode::{decode_lossy, lowercase, space};
use crate::{Error, Token};

pub struct Bpe {
    pre: &'static PreTokenizer,
    /// The two halves of each merge, with a space between them.
    merges: Index,
    prepend_first: bool,
    /// Set if white space only separates words: whether they are made lowercase.
    bare_words: Option<bool>,
    /// For the vocabularies whose words are whole lines.
    mergeable: Option<MergeablePairs>,
}

#[derive(Default)]
struct Scratch {
    merger: Merger,
    byte_level: String,
    merge: Vec<u8>,
}

impl Bpe {
    pub fn load(
        metadata: Metadata,
        model: &str,
        pre: &'static PreTokenizer,
        prepend_first: bool,
    ) -> Result<Self, Error> {
        let merges = match metadata.strings("merges")? {
            Some(merges) => merges,
            None if metadata.string("pre")? == Some("kimi-k2") => &Strings::default(),
            None => return Err(missing("merges")),
        };
        let lowercase = metadata.flag("normalizer.lowercase", !pre.flags.contains(PreFlags::KEEPS_CASE))?;
        let bare_words = (model == "whitespace").then_some(lowercase);
        let mergeable = (pre.alphabet == Alphabet::EscapedSpaces).then(|| MergeablePairs::of_merges(merges.iter()));
        Ok(Self { pre, merges: Index::new(merges, Prefer::First)?, prepend_first, bare_words, mergeable })
    }

    fn normalize<'a>(&self, mut text: Cow<'a, str>, starts_text: bool) -> fallible::Result<Cow<'a, str>> {
        if self.pre.alphabet == Alphabet::EscapedSpaces {
            text = replace(&text, " ", ESCAPED_SPACE)?.into();
        }
        if self.prepend_first && starts_text && !text.starts_with(ESCAPED_SPACE) {
            text = concat([ESCAPED_SPACE, &text])?.into();
        }
        if self.pre.flags.contains(PreFlags::MARKED_LINES) {
            let mark = |line: &str| if line.starts_with(['\n', '\u{2581}']) { "" } else { ESCAPED_SPACE };
            text = concat(text.split_inclusive('\n').flat_map(|line| [mark(line), line]))?.into();
        }
        if self.bare_words == Some(true) {
            text = collect_chars(text.chars().map(lowercase))?.into();
        }
        if self.pre.flags.contains(PreFlags::ESCAPED_BRACKETS) {
            text = replace(&replace(&text, "[\u{200C}", "[")?, "<\u{200C}", "<")?.into();
        }
        if self.pre.alphabet == Alphabet::Folded {
            let mut folded = String::new();
            for c in text.chars() {
                if !space(c) {
                    for lower in c.to_lowercase() {
                        push_char(&mut folded, lower)?;
                    }
                } else if !folded.ends_with(' ') {
                    push_char(&mut folded, ' ')?;
                }
            }
            text = folded.into();
        }
        Ok(text)
    }

    pub(super) fn encode_text(&self, text: &[u8], state: &mut EncodeState) -> fallible::Result<()> {
        let text = self.normalize(decode_lossy(text)?, state.starts_text)?;
        let mut scratch = Scratch::default();
        let EncodeState { tokens, unknown, cache, out, .. } = state;
        let mut words = cache.batch(out, |word, out| self.merge_word(word, tokens, *unknown, &mut scratch, out));
        let mut split = |text| match &self.mergeable {
            Some(mergeable) => self.pre.split(text, &mut |line| {
                if line.starts_with('\n') {
                    words.push(line.as_bytes())
                } else {
                    mergeable.split(line.as_bytes(), |word| words.push(word))
                }
            }),
            None => self.pre.split(text, &mut |word| words.push(word.as_bytes())),
        };
        match self.bare_words {
            None => split(&text),
            Some(_) => {
                for word in text.split_whitespace() {
                    split(word);
                }
            }
        }
        words.finish()
    }

    #[inline(never)]
    fn merge_word(
        &self,
        word: &[u8],
        tokens: &Tokens,
        unknown: Option<Token>,
        scratch: &mut Scratch,
        out: &mut Vec<Token>,
    ) -> fallible::Result<()> {
        let Scratch { merger, byte_level, merge } = scratch;
        let word = if self.pre.alphabet == Alphabet::Bytes {
            byte_level.clear();
            // In the byte-level alphabet, no byte takes more than two.
            byte_level.try_reserve(2 * word.len())?;
            byte_level.extend(bytes_to_unicode(word));
            byte_level.as_bytes()
        } else {
            word
        };
        let flags = self.pre.flags;
        let may_be_whole = flags.contains(PreFlags::IGNORE_MERGES)
            || flags.contains(PreFlags::IGNORE_MERGES_OF_NEWLINES) && word[0] == b'\n';
        if may_be_whole && let Some(token) = tokens.find(word) {
            return out.try_push(token);
        }
        let rank = |pair: &[u8], middle: usize| {
            merge.clear();
            merge.extend_from_slice(&pair[..middle]);
            merge.push(b' ');
            merge.extend_from_slice(&pair[middle..]);
            self.merges.find(merge)
        };
        for part in merger.merge(word, rank)? {
            match (tokens.find(part), self.pre.alphabet) {
                (Some(token), _) => out.try_push(token)?,
                (None, Alphabet::Folded) => out.try_extend(unknown)?,
                (None, Alphabet::Bytes) => out.try_extend(part.iter().filter_map(|&byte| tokens.find([byte])))?,
                (None, _) => out.try_extend(part.iter().filter_map(|&byte| tokens.find_byte(byte)))?,
            }
        }
        Ok(())
    }
}

impl Encoder for Bpe {
    fn encode(&self, text: &[u8], mut state: EncodeState) -> fallible::Result<()> {
        self.encode_text(text, &mut state)
    }
}
