//! The parts of which pre-tokenizers' regular expressions are made. None backtracks more than once.
//!
//! A rule looks at the start of a text. If it matches at least one character, it returns the rest.

use crate::unicode::{letter, line_break, mark, number, space};

pub type Rest<'a> = Option<&'a str>;

pub trait Class: Fn(char) -> bool + Copy {}
impl<F: Fn(char) -> bool + Copy> Class for F {}

/// `[class]*`
#[inline(always)]
pub fn skip(text: &str, class: impl Class) -> &str {
    match text.bytes().enumerate().find(|&(_, byte)| !byte.is_ascii() || !class(byte.into())) {
        Some((at, ..0x80)) => &text[at..],
        Some((at, _)) => skip_beyond_ascii(&text[at..], class),
        None => &text[text.len()..],
    }
}

#[inline(never)]
fn skip_beyond_ascii(text: &str, class: impl Class) -> &str {
    text.trim_start_matches(class)
}

/// `[class]+`
#[inline(always)]
pub fn run(text: &str, class: impl Class) -> Rest<'_> {
    Some(skip(text, class)).filter(|rest| rest.len() < text.len())
}

/// `[class]{1,most}`
#[inline(always)]
pub fn up_to(text: &str, most: usize, class: impl Class) -> Rest<'_> {
    let len: usize = text.chars().take(most).take_while(|&c| class(c)).map(char::len_utf8).sum();
    (len > 0).then(|| &text[len..])
}

/// `[lead]?body`
#[inline(always)]
pub fn led_by<'a>(text: &'a str, lead: impl Class, body: impl Fn(&'a str) -> Rest<'a>) -> Rest<'a> {
    text.strip_prefix(lead).and_then(&body).or_else(|| body(text))
}

/// ` ?[class]+`
#[inline(always)]
pub fn spaced_run(text: &str, class: impl Class) -> Rest<'_> {
    run(text.strip_prefix(' ').unwrap_or(text), class)
}

/// `[^\r\n\p{L}\p{N}]?body`
#[inline(always)]
pub fn word<'a>(text: &'a str, body: impl Fn(&'a str) -> Rest<'a>) -> Rest<'a> {
    led_by(text, |c| !(letter(c) || number(c) || line_break(c)), body)
}

/// `[^\s\p{L}\p{N}]`
#[inline(always)]
pub fn sign(c: char) -> bool {
    !(letter(c) || space(c) || number(c))
}

/// `[\p{L}\p{M}]`
#[inline(always)]
pub fn letter_or_mark(c: char) -> bool {
    letter(c) || mark(c)
}

/// `[\r\n/]`
pub fn break_or_slash(c: char) -> bool {
    line_break(c) || c == '/'
}

/// ` ?[class]+[tail]*`
#[inline(always)]
pub fn signs(text: &str, class: impl Class, tail: impl Class) -> Rest<'_> {
    spaced_run(text, class).map(|rest| skip(rest, tail))
}

const CONTRACTIONS: [&str; 7] = ["s", "t", "m", "d", "re", "ve", "ll"];

/// `'s|'t|'re|'ve|'m|'ll|'d`
#[inline(always)]
pub fn lowercase_contraction(text: &str) -> Rest<'_> {
    let rest = text.strip_prefix('\'')?;
    CONTRACTIONS.iter().find_map(|ending| rest.strip_prefix(ending))
}

/// `(?i:'s|'t|'re|'ve|'m|'ll|'d)`
#[inline(always)]
pub fn contraction(text: &str) -> Rest<'_> {
    let rest = text.strip_prefix('\'')?;
    CONTRACTIONS.iter().find_map(|ending| {
        rest.split_at_checked(ending.len())
            .filter(|(start, _)| start.eq_ignore_ascii_case(ending))
            .map(|(_, rest)| rest)
    })
}

/// The same, but optional.
pub fn skip_contraction(text: &str) -> &str {
    contraction(text).unwrap_or(text)
}

/// `U*L+|U+L*`, where `U` is a letter or mark but `a-z`, and `L` is one but `A-Z`.
pub fn cased_word(text: &str) -> Rest<'_> {
    let upper = |c: char| letter_or_mark(c) && !c.is_ascii_lowercase();
    let lower = |c: char| letter_or_mark(c) && !c.is_ascii_uppercase();
    let ends_in_lower = |text| {
        let rest = skip(text, upper);
        let caseless = text[..text.len() - rest.len()].trim_end_matches(|c: char| c.is_ascii()).len();
        run(rest, lower).or((caseless > 0).then(|| &text[caseless..]))
    };
    word(text, ends_in_lower).or_else(|| word(text, |text| run(text, upper)))
}

/// `\s+(?!\S)|\s+`: the last space of a run goes with the next word.
#[inline(always)]
pub fn spaces(text: &str) -> Rest<'_> {
    let rest = run(text, space)?;
    let last = text.floor_char_boundary(text.len() - rest.len() - 1);
    Some(if rest.is_empty() || last == 0 { rest } else { &text[last..] })
}

/// `\s*[\r\n]+|\s+(?!\S)|\s+`
#[inline(always)]
pub fn lines_or_spaces(text: &str) -> Rest<'_> {
    let blank = &text.as_bytes()[..text.len() - run(text, space)?.len()];
    blank.iter().rposition(|&byte| line_break(byte.into())).map(|last| &text[last + 1..]).or_else(|| spaces(text))
}
