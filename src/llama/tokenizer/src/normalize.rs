//! Normalizers of Hugging Face's Tokenizers that llama.cpp has no key for. `guanaco convert` writes their keys.

use std::borrow::Cow;

use unicode_normalization::UnicodeNormalization;

use crate::Error;
use crate::fallible::{self, collect_chars, concat};
use crate::metadata::Metadata;
use crate::unicode::{decode_lossy, mark, nonspacing_mark};

#[derive(Clone, Copy, PartialEq)]
enum Step {
    Nfc,
    Nfkc,
    Lowercase,
    /// BERT's: NFD without the nonspacing marks. llama.cpp's own also drops vowel signs, and most of a Hangul syllable.
    StripAccents,
    /// ByteLevel's `add_prefix_space`, and Metaspace's: a space is put before a text that starts without one.
    PrefixSpace,
    /// The same, but not after a special token.
    FirstPrefixSpace,
}

/// What is done to each stretch of text between special tokens, before it is encoded.
#[derive(Default)]
pub struct Normalizer(Vec<Step>);

/// More steps than this are of no use, and would only multiply the time that tokenizing takes.
const MAX_STEPS: usize = 8;

impl Normalizer {
    pub fn load(metadata: Metadata) -> Result<Self, Error> {
        let step = |name: &[u8]| match name {
            b"NFC" => Some(Step::Nfc),
            b"NFKC" => Some(Step::Nfkc),
            b"Lowercase" => Some(Step::Lowercase),
            b"StripAccents" => Some(Step::StripAccents),
            b"PrefixSpace" => Some(Step::PrefixSpace),
            b"FirstPrefixSpace" => Some(Step::FirstPrefixSpace),
            _ => None,
        };
        let expected = "a short list of NFC, NFKC, Lowercase, StripAccents, PrefixSpace and FirstPrefixSpace";
        let steps = metadata.read("guanaco.normalizers", expected, |value| {
            value.as_strings().filter(|names| names.len() <= MAX_STEPS)?.iter().map(step).collect()
        })?;
        Ok(Self(steps.unwrap_or_default()))
    }

    pub fn strips_accents(&self) -> bool {
        self.0.contains(&Step::StripAccents)
    }

    pub fn adds_space_prefix(&self) -> bool {
        self.0.iter().any(|step| matches!(step, Step::PrefixSpace | Step::FirstPrefixSpace))
    }

    pub fn apply<'a>(&self, text: &'a [u8], starts_text: bool) -> fallible::Result<Cow<'a, [u8]>> {
        if self.0.is_empty() {
            return Ok(text.into());
        }
        let mut text = decode_lossy(text)?;
        for step in &self.0 {
            text = match step {
                Step::Nfc | Step::Nfkc | Step::StripAccents if text.is_ascii() => text,
                Step::Nfc => to_nfc(&text)?.into(),
                Step::Nfkc => {
                    check_room_for_marks(&text)?;
                    collect_chars(text.nfkc())?.into()
                }
                Step::StripAccents => {
                    check_room_for_marks(&text)?;
                    collect_chars(text.nfd().filter(|&c| !nonspacing_mark(c)))?.into()
                }
                Step::Lowercase => collect_chars(text.chars().flat_map(char::to_lowercase))?.into(),
                Step::FirstPrefixSpace if !starts_text => text,
                Step::PrefixSpace | Step::FirstPrefixSpace if text.starts_with(' ') => text,
                Step::PrefixSpace | Step::FirstPrefixSpace => concat([" ", &text])?.into(),
            };
        }
        Ok(match text {
            Cow::Borrowed(text) => text.as_bytes().into(),
            Cow::Owned(text) => text.into_bytes().into(),
        })
    }
}

/// Unicode normalization buffers a run of marks, and cannot be told to fail.
fn check_room_for_marks(text: &str) -> fallible::Result<()> {
    /// The most that it takes for each.
    const BYTES_PER_MARK: usize = 96;
    // NFKC turns the half-width voicing signs of katakana into marks.
    let is_mark = |c| mark(c) || matches!(c, '\u{FF9E}' | '\u{FF9F}');
    let longest_run = text.split(|c| !is_mark(c)).map(str::len).max().unwrap_or(0) / 2;
    let mut trial = Vec::<u8>::new();
    trial.try_reserve_exact(longest_run.saturating_mul(BYTES_PER_MARK))?;
    drop(std::hint::black_box(trial));
    Ok(())
}

pub fn to_nfc(text: &str) -> fallible::Result<String> {
    check_room_for_marks(text)?;
    collect_chars(text.nfc())
}
