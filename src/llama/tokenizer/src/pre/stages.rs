//! The steps that split text into words. Each passes on all of its text, in order.
//!
//! Where a model's regular expression tells Unicode's cases apart, llama.cpp does so for ASCII at most. Models have
//! been quantized and tuned with that, so it is kept.

use super::rules::*;
use super::scripts;
use crate::escape::ESCAPED_SPACE;
use crate::unicode::{han, letter, line_break, mark, number, punctuation, space, symbol};

pub type Emit<'e, 'a> = &'e mut dyn FnMut(&'a str);
pub type Stage = for<'a> fn(&'a str, Emit<'_, 'a>);

/// Emits each match of a rule, and each gap between matches.
#[inline(always)]
fn isolate<'a>(text: &'a str, emit: Emit<'_, 'a>, rule: impl Fn(&'a str) -> Rest<'a>) {
    let mut gap = text;
    let mut at = text;
    while let Some(first) = at.chars().next() {
        let Some(rest) = rule(at) else {
            at = &at[first.len_utf8()..];
            continue;
        };
        if gap.len() > at.len() {
            emit(&gap[..gap.len() - at.len()]);
        }
        emit(&at[..at.len() - rest.len()]);
        gap = rest;
        at = rest;
    }
    if !gap.is_empty() {
        emit(gap);
    }
}

/// Defines stages by their alternatives, of which the first that matches counts.
macro_rules! stages {
    ($($(#[$doc:meta])* $name:ident($text:ident) = $first:expr $(, $more:expr)*;)+) => {$(
        $(#[$doc])*
        pub fn $name<'a>(text: &'a str, emit: Emit<'_, 'a>) {
            isolate(text, emit, |$text| $first$(.or_else(|| $more))*);
        }
    )+};
}

#[inline(always)]
fn letters(text: &str, class: impl Class) -> Rest<'_> {
    word(text, |text| run(text, class))
}

/// `\p{N}{1,digits}| ?[^\s\p{L}\p{N}]+[tail]*|\s*[\r\n]+|\s+(?!\S)|\s+`: how most expressions end.
#[inline(always)]
fn non_word(text: &str, digits: usize, tail: impl Class) -> Rest<'_> {
    up_to(text, digits, number).or_else(|| signs(text, sign, tail)).or_else(|| lines_or_spaces(text))
}

/// Letters with their marks, and single spaces between them.
fn phrase(text: &str) -> Rest<'_> {
    let mut rest = text.strip_prefix(letter)?;
    loop {
        rest = skip(rest, letter_or_mark);
        match rest.strip_prefix(' ').and_then(|next| next.strip_prefix(letter)) {
            Some(more) => rest = more,
            None => return Some(rest),
        }
    }
}

fn punctuation_or_symbol(c: char) -> bool {
    punctuation(c) || symbol(c)
}

fn deepseek_word(text: &str) -> Rest<'_> {
    let after_sign = text.strip_prefix(|c: char| c.is_ascii_punctuation());
    let lead = |c| !(letter(c) || line_break(c) || punctuation_or_symbol(c));
    after_sign
        .and_then(|rest| run(rest, |c: char| c.is_ascii_alphabetic()))
        .or_else(|| led_by(text, lead, |text| run(text, letter_or_mark)))
}

/// ` +(?!\S)`
fn blanks_before_space(text: &str) -> Rest<'_> {
    let rest = run(text, |c| c == ' ')?;
    let len = text.len() - rest.len() - usize::from(rest.starts_with(|c| !space(c)));
    (len > 0).then(|| &text[len..])
}

fn ascii_digit(c: char) -> bool {
    c.is_ascii_digit()
}

stages! {
    gpt2(t) = lowercase_contraction(t), spaced_run(t, letter), spaced_run(t, number), spaced_run(t, sign), spaces(t);
    llama3(t) = contraction(t), letters(t, letter), non_word(t, 3, line_break);
    qwen2(t) = contraction(t), letters(t, letter), non_word(t, 1, line_break);
    qwen35(t) = contraction(t), letters(t, letter_or_mark), signs(t, |c| sign(c) && !mark(c), line_break),
        non_word(t, 1, line_break);
    seed_coder(t) = contraction(t), letters(t, letter), non_word(t, 1, |_| false);
    ufakzeka(t) = letters(t, letter), non_word(t, 1, line_break);
    k2_horizon(t) = contraction(t), t.strip_prefix("'\u{17F}"),
        letters(t, |c| letter_or_mark(c) || c == '\u{200C}' || c == '\u{200D}'), non_word(t, 3, line_break);
    kimi_k2(t) = run(t, han), letters(t, |c| letter(c) && !han(c)).map(skip_contraction), non_word(t, 3, line_break);
    exaone_moe(t) = contraction(t), word(t, phrase),
        spaced_run(t, sign).map(|rest| rest.strip_prefix(break_or_slash).unwrap_or(rest)), non_word(t, 1, line_break);

    tekken(t) = cased_word(t), non_word(t, 1, break_or_slash);
    tekken_whole_numbers(t) = cased_word(t), non_word(t, usize::MAX, break_or_slash);
    gpt4o(t) = cased_word(t).map(skip_contraction), non_word(t, 3, break_or_slash);
    youtu(t) = letters(t, letter_or_mark).map(skip_contraction), non_word(t, 1, break_or_slash);
    aya(t) = letters(t, letter_or_mark).map(skip_contraction), non_word(t, 3, break_or_slash);
    flint(t) = letters(t, letter_or_mark).map(skip_contraction), signs(t, punctuation_or_symbol, line_break),
        lines_or_spaces(t);

    deepseek3(t) = deepseek_word(t), signs(t, punctuation_or_symbol, line_break), lines_or_spaces(t);
    spark(t) = deepseek_word(t), spaced_run(t, punctuation_or_symbol), t.strip_prefix(line_break), spaces(t);
    deepseek_letters(t) = led_by(t, space, |t| run(t, scripts::cased_letter));
    deepseek_signs(t) = led_by(t, space, |t| run(t, scripts::deepseek_sign));
    spaced_letters(t) = led_by(t, space, |t| run(t, letter));
    spaced_punctuation(t) = led_by(t, space, |t| run(t, punctuation));

    bloom(t) = spaced_run(t, |c| !(space(c) || "(|.,!?…。，、।۔،)".contains(c)));
    soprano(t) = run(t, space), run(t, |c| letter(c) || number(c) || c == '_'), run(t, |c| sign(c) && c != '_');
    zonos(t) = up_to(t, 3, number),
        t.strip_prefix(' ').unwrap_or(t).strip_prefix(sign).and_then(|t| run(t, sign)).map(|t| skip(t, break_or_slash)),
        blanks_before_space(t);
    chameleon_sentinels(t) = t.strip_prefix("<sentinel:").and_then(|t| run(t, ascii_digit)?.strip_prefix('>'));
    chameleon_images(t) = t.strip_prefix("IMGIMG").and_then(|t| up_to(t, 4, |c| matches!(c, 'A'..='I'))?.strip_prefix('Z'));
    indentation(t) = t.strip_prefix(['\t', '\n']), t.strip_prefix("    "), t.strip_prefix("  ");

    each_number(t) = t.strip_prefix(number);
    three_numbers(t) = up_to(t, 3, number);
    numbers(t) = run(t, number);
    three_digits(t) = up_to(t, 3, ascii_digit).filter(|rest| rest.len() + 3 == t.len());
    each_line_break(t) = t.strip_prefix(line_break);
    newlines(t) = run(t, |c| c == '\n');
    white_space(t) = run(t, space);
    each_punctuation(t) = t.strip_prefix(|c: char| punctuation(c) || c.is_ascii_punctuation());
    punctuation_runs(t) = run(t, |c| punctuation(c) || c.is_ascii_punctuation());
    punctuation_runs_but_backtick(t) = run(t, |c| punctuation(c) || c.is_ascii_punctuation() && c != '`');
    han_and_kana(t) = run(t, scripts::han_or_kana);
    deepseek_scripts(t) = run(t, scripts::deepseek_script);
    asian_scripts(t) = run(t, scripts::asian);
    youtu_scripts(t) = run(t, scripts::hangul), run(t, scripts::wide_punctuation), run(t, scripts::bopomofo),
        run(t, scripts::han_or_kana);
}

/// Emits the stretches between `cuts`, which ascend.
fn cut_at<'a>(text: &'a str, emit: Emit<'_, 'a>, cuts: impl IntoIterator<Item = usize>) {
    let mut start = 0;
    for cut in cuts.into_iter().chain([text.len()]) {
        if cut > start {
            emit(&text[start..cut]);
            start = cut;
        }
    }
}

pub fn trailing_space<'a>(text: &'a str, emit: Emit<'_, 'a>) {
    cut_at(text, emit, [text.trim_end_matches(space).len()]);
}

/// Where each character of a class starts and ends, if those after it in its run number `following`, modulo 3.
fn thousands(text: &str, class: impl Class, following: usize) -> impl Iterator<Item = (usize, usize)> {
    let mut left = 0;
    text.char_indices().filter(move |&(_, c)| class(c)).filter_map(move |(at, c)| {
        if left == 0 {
            left = text[at..].chars().take_while(|&c| class(c)).count();
        }
        left -= 1;
        (left % 3 == following).then_some((at, at + c.len_utf8()))
    })
}

/// Cuts after each group of a number, as in 1,234,567.
pub fn after_thousands<'a>(text: &'a str, emit: Emit<'_, 'a>) {
    cut_at(text, emit, thousands(text, number, 0).map(|(_, end)| end));
}

/// Cuts before each full group of ASCII digits.
pub fn before_thousands<'a>(text: &'a str, emit: Emit<'_, 'a>) {
    cut_at(text, emit, thousands(text, ascii_digit, 2).map(|(start, _)| start));
}

/// Cuts a word of white space into powers of two.
pub fn halving_spaces<'a>(mut text: &'a str, emit: Emit<'_, 'a>) {
    if !text.chars().all(|c| space(c) && !line_break(c)) {
        return emit(text);
    }
    while let Some(rest) = up_to(text, 1 << text.chars().take(512).count().max(1).ilog2(), space) {
        emit(&text[..text.len() - rest.len()]);
        text = rest;
    }
}

pub fn before_escaped_spaces<'a>(text: &'a str, emit: Emit<'_, 'a>) {
    cut_at(text, emit, text.match_indices(ESCAPED_SPACE).map(|(at, _)| at));
}
