//! Classes of characters, with a short cut for ASCII.

use std::borrow::Cow;

use unicode_general_category::GeneralCategory as Category;

use crate::fallible::{Result, collect_chars};

/// Kept out of line, so that the short cuts stay small.
#[inline(never)]
fn category(c: char) -> Category {
    unicode_general_category::get_general_category(c)
}

#[inline(always)]
pub fn letter(c: char) -> bool {
    use Category::*;
    if c.is_ascii() {
        return c.is_ascii_alphabetic();
    }
    matches!(category(c), UppercaseLetter | LowercaseLetter | TitlecaseLetter | ModifierLetter | OtherLetter)
}

#[inline(always)]
pub fn mark(c: char) -> bool {
    use Category::*;
    !c.is_ascii() && matches!(category(c), NonspacingMark | SpacingMark | EnclosingMark)
}

pub fn nonspacing_mark(c: char) -> bool {
    !c.is_ascii() && category(c) == Category::NonspacingMark
}

#[inline(always)]
pub fn number(c: char) -> bool {
    use Category::*;
    if c.is_ascii() {
        return c.is_ascii_digit();
    }
    matches!(category(c), DecimalNumber | LetterNumber | OtherNumber)
}

pub fn punctuation(c: char) -> bool {
    use Category::*;
    matches!(
        category(c),
        ConnectorPunctuation
            | DashPunctuation
            | OpenPunctuation
            | ClosePunctuation
            | InitialPunctuation
            | FinalPunctuation
            | OtherPunctuation
    )
}

pub fn symbol(c: char) -> bool {
    use Category::*;
    matches!(category(c), MathSymbol | CurrencySymbol | ModifierSymbol | OtherSymbol)
}

pub fn control(c: char) -> bool {
    matches!(category(c), Category::Control | Category::Format | Category::PrivateUse)
}

#[inline(always)]
pub fn space(c: char) -> bool {
    c.is_whitespace()
}

#[inline(always)]
pub fn line_break(c: char) -> bool {
    c == '\r' || c == '\n'
}

/// The ideographs up to extension F.
pub fn han(c: char) -> bool {
    matches!(
        u32::from(c),
        0x3400..=0x4DBF | 0x4E00..=0x9FFF | 0xF900..=0xFAFF | 0x20000..=0x2A6DF | 0x2A700..=0x2EBEF | 0x2F800..=0x2FA1F
    )
}

/// The simple mapping: always one character.
pub fn lowercase(c: char) -> char {
    c.to_lowercase().next().unwrap_or(c)
}

/// Each byte that is not part of a character becomes U+FFFD.
pub fn chars_lossy(bytes: &[u8]) -> impl Iterator<Item = char> {
    bytes.utf8_chunks().flat_map(|chunk| chunk.valid().chars().chain(chunk.invalid().iter().map(|_| '\u{FFFD}')))
}

/// The text of [`chars_lossy`], which is not copied if it is UTF-8.
pub fn decode_lossy(bytes: &[u8]) -> Result<Cow<'_, str>> {
    str::from_utf8(bytes).map(Cow::Borrowed).or_else(|_| collect_chars(chars_lossy(bytes)).map(Cow::Owned))
}

/// The length of the first character of a text that is not empty, going by its first byte alone.
#[inline(always)]
pub fn first_char_len(text: &[u8]) -> usize {
    match text[0] {
        ..0xC0 => 1,
        first => (first.leading_ones() as usize).min(4).min(text.len()),
    }
}
