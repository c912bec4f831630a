//! Byte-pair encoding: a pre-tokenizer makes words, and a ranked list of merges joins their characters.

use std::borrow::Cow;

use ggml_gguf::Strings;

use super::merge::{Joints, Merger};
use super::{Encoder, Job};
use crate::fallible::{self, FallibleVec, collect_chars, concat, push_char, replace};
use crate::index::{Index, Prefer};
use crate::metadata::{Metadata, missing};
use crate::pre::{Alphabet, PreTokenizer, Trait};
use crate::spelling::{SPACE_MARK, spell_bytes};
use crate::tokens::Tokens;
use crate::unicode::{decode_lossy, lowercase, space};
use crate::{Error, Token};

pub struct BytePair {
    pre: &'static PreTokenizer,
    /// The two halves of each merge, with a space between them.
    merges: Index,
    marks_start: bool,
    /// Set if white space only separates words: whether they are made lowercase.
    bare_words: Option<bool>,
    /// For the vocabularies whose words are whole lines.
    joints: Option<Joints>,
}

#[derive(Default)]
struct Scratch {
    merger: Merger,
    spelled: String,
    merge: Vec<u8>,
}

impl BytePair {
    pub fn load(metadata: Metadata, model: &str, pre: &'static PreTokenizer, marks_start: bool) -> Result<Self, Error> {
        let merges = match metadata.strings("merges")? {
            Some(merges) => merges,
            None if metadata.string("pre")? == Some("kimi-k2") => &Strings::default(),
            None => return Err(missing("merges")),
        };
        let lowercase = metadata.flag("normalizer.lowercase", !pre.traits.contains(Trait::KEEPS_CASE))?;
        let bare_words = (model == "whitespace").then_some(lowercase);
        let joints = (pre.alphabet == Alphabet::MarkedSpaces).then(|| Joints::of_merges(merges.iter()));
        Ok(Self { pre, merges: Index::new(merges, Prefer::First)?, marks_start, bare_words, joints })
    }

    fn normalize<'a>(&self, mut text: Cow<'a, str>, starts_text: bool) -> fallible::Result<Cow<'a, str>> {
        if self.pre.alphabet == Alphabet::MarkedSpaces {
            text = replace(&text, " ", SPACE_MARK)?.into();
        }
        if self.marks_start && starts_text && !text.starts_with(SPACE_MARK) {
            text = concat([SPACE_MARK, &text])?.into();
        }
        if self.pre.traits.contains(Trait::MARKED_LINES) {
            let mark = |line: &str| if line.starts_with(['\n', '\u{2581}']) { "" } else { SPACE_MARK };
            text = concat(text.split_inclusive('\n').flat_map(|line| [mark(line), line]))?.into();
        }
        if self.bare_words == Some(true) {
            text = collect_chars(text.chars().map(lowercase))?.into();
        }
        if self.pre.traits.contains(Trait::ESCAPED_BRACKETS) {
            text = replace(&replace(&text, "[\u{200C}", "[")?, "<\u{200C}", "<")?.into();
        }
        if self.pre.alphabet == Alphabet::Folded {
            let mut folded = String::new();
            for c in text.chars() {
                match space(c) {
                    true if folded.ends_with(' ') => {}
                    true => push_char(&mut folded, ' ')?,
                    false => c.to_lowercase().try_for_each(|c| push_char(&mut folded, c))?,
                }
            }
            text = folded.into();
        }
        Ok(text)
    }

    pub(super) fn encode_text(&self, text: &[u8], job: &mut Job) -> fallible::Result<()> {
        let text = self.normalize(decode_lossy(text)?, job.starts_text)?;
        let mut scratch = Scratch::default();
        let Job { tokens, unknown, cache, out, .. } = job;
        let mut words = cache.batch(out, |word, out| self.merge_word(word, tokens, *unknown, &mut scratch, out));
        let mut split = |text| match &self.joints {
            Some(joints) => self.pre.split(text, &mut |line| match line.starts_with('\n') {
                true => words.push(line.as_bytes()),
                false => joints.split(line.as_bytes(), |word| words.push(word)),
            }),
            None => self.pre.split(text, &mut |word| words.push(word.as_bytes())),
        };
        match self.bare_words {
            None => split(&text),
            Some(_) => text.split_whitespace().for_each(split),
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
        let Scratch { merger, spelled, merge } = scratch;
        let word = if self.pre.alphabet == Alphabet::Bytes {
            spelled.clear();
            // No byte takes more than two to spell.
            spelled.try_reserve(2 * word.len())?;
            spelled.extend(spell_bytes(word));
            spelled.as_bytes()
        } else {
            word
        };
        let traits = self.pre.traits;
        let may_be_whole =
            traits.contains(Trait::WHOLE_WORDS) || traits.contains(Trait::WHOLE_NEWLINES) && word[0] == b'\n';
        if let Some(token) = may_be_whole.then(|| tokens.find(word)).flatten() {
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

impl Encoder for BytePair {
    fn encode(&self, text: &[u8], mut job: Job) -> fallible::Result<()> {
        self.encode_text(text, &mut job)
    }
}
