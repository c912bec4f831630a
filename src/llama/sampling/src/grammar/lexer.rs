//! The lexer of GBNF.

use std::ops::RangeInclusive;

use llama_tokenizer::fallible::FallibleVec;
use llama_tokenizer::{Error, Specials, Vocab};

use super::program::Set;
use super::{GrammarError, excerpt};

type Result<T> = std::result::Result<T, GrammarError>;

pub struct Lexer<'a> {
    source: &'a str,
    rest: &'a str,
}

impl<'a> Lexer<'a> {
    pub fn new(source: &'a str) -> Self {
        let source = source.strip_prefix('\u{FEFF}').unwrap_or(source);
        Self { source, rest: source }
    }

    pub fn peek(&self) -> Option<char> {
        self.rest.chars().next()
    }

    pub fn eat(&mut self, text: &str) -> bool {
        self.rest.strip_prefix(text).inspect(|rest| self.rest = rest).is_some()
    }

    pub fn expect(&mut self, text: &str) -> Result<()> {
        if self.eat(text) { Ok(()) } else { Err(self.expected(&format!("'{text}'"))) }
    }

    pub fn expected(&self, what: &str) -> GrammarError {
        let before = &self.source[..self.source.len() - self.rest.len()];
        GrammarError::Syntax {
            line: before.split('\n').count(),
            column: before.chars().rev().take_while(|&c| c != '\n').count() + 1,
            expected: what.into(),
            found: self.peek().map_or("the end".into(), |c| format!("{c:?}")),
        }
    }

    fn take_while(&mut self, class: impl Fn(char) -> bool) -> &'a str {
        let taken;
        (taken, self.rest) = self.rest.split_at(self.rest.find(|c| !class(c)).unwrap_or(self.rest.len()));
        taken
    }

    /// Skips blanks and comments.
    pub fn skip_space(&mut self, across_lines: bool) {
        loop {
            self.take_while(|c| matches!(c, ' ' | '\t') || across_lines && matches!(c, '\r' | '\n'));
            if !self.eat("#") {
                return;
            }
            self.take_while(|c| !matches!(c, '\r' | '\n'));
        }
    }

    pub fn name(&mut self) -> Option<&'a str> {
        Some(self.take_while(|c| c.is_ascii_alphanumeric() || c == '-')).filter(|name| !name.is_empty())
    }

    /// No text is long enough to tell the largest numbers apart, so they saturate.
    fn number(&mut self) -> Result<u32> {
        match self.take_while(|c| c.is_ascii_digit()) {
            "" => Err(self.expected("a number")),
            digits => Ok(digits.parse().unwrap_or(u32::MAX)),
        }
    }

    fn next_char(&mut self, what: &str) -> Result<char> {
        let c = self.peek().ok_or_else(|| self.expected(what))?;
        self.rest = &self.rest[c.len_utf8()..];
        Ok(c)
    }

    /// A character or an escape, before the `closing` mark.
    fn code_point(&mut self, closing: &str) -> Result<u32> {
        if !self.eat("\\") {
            return self.next_char(closing).map(u32::from);
        }
        for (escape, c) in [("t", '\t'), ("r", '\r'), ("n", '\n')] {
            if self.eat(escape) {
                return Ok(c.into());
            }
        }
        for (escape, n_digits) in [("x", 2), ("u", 4), ("U", 8)] {
            if self.eat(escape) {
                let digits = self.rest.get(..n_digits).filter(|digits| !digits.starts_with('+'));
                let value = digits.and_then(|digits| u32::from_str_radix(digits, 16).ok());
                let value = value.ok_or_else(|| self.expected(&format!("{n_digits} hexadecimal digits")))?;
                self.rest = &self.rest[n_digits..];
                return Ok(value);
            }
        }
        match self.peek() {
            Some('\\' | '"' | '[' | ']' | '-') => self.next_char(closing).map(u32::from),
            _ => Err(self.expected(r#"one of t r n x u U \ " [ ] - after a backslash"#)),
        }
    }

    /// The next character of a literal, or `None` at its closing `"`.
    pub fn literal_char(&mut self) -> Result<Option<u32>> {
        (!self.eat("\"")).then(|| self.code_point("'\"'")).transpose()
    }

    /// What follows `[`. A class that lists nothing stands for nothing.
    pub fn class(&mut self) -> Result<Option<Set>> {
        let is_negated = self.eat("^");
        let mut ranges = Vec::new();
        while !self.eat("]") {
            let low = self.code_point("']'")?;
            let is_range = !self.rest.starts_with("-]") && self.eat("-");
            ranges.try_push(low..=if is_range { self.code_point("']'")? } else { low })?;
        }
        Ok((!ranges.is_empty()).then(|| Set::new(ranges, is_negated)))
    }

    /// `<[1,5-9]>` or `<name>`, perhaps after `!`.
    pub fn tokens(&mut self, vocab: &Vocab) -> Result<Set> {
        let is_negated = self.eat("!");
        let start = self.rest;
        self.expect("<")?;
        if self.eat("[") {
            let mut ranges = Vec::try_from_iter([self.token_range()?])?;
            while self.eat(",") {
                ranges.try_push(self.token_range()?)?;
            }
            return self.expect("]>").map(|()| Set::new(ranges, is_negated));
        }
        self.take_while(|c| c != '>');
        self.expect(">")?;
        let text = &start[..start.len() - self.rest.len()];
        match vocab.tokenize(text.as_bytes(), Specials { add_special: false, parse_special: true }).as_deref() {
            Ok(&[token]) => Ok(Set::of_one(token as u32, is_negated)?),
            Err(Error::OutOfMemory) => Err(GrammarError::OutOfMemory),
            _ => Err(GrammarError::NotOneToken(excerpt(text.as_bytes()))),
        }
    }

    fn token_range(&mut self) -> Result<RangeInclusive<u32>> {
        let low = self.number()?;
        let high = if self.eat("-") { self.number()? } else { low };
        if high < low { Err(self.expected("a range that ascends")) } else { Ok(low..=high) }
    }

    /// `*`, `+`, `?` or `{min,max}`, as bounds.
    pub fn repetition(&mut self, across_lines: bool) -> Result<(u32, Option<u32>)> {
        for (sign, bounds) in [("*", (0, None)), ("+", (1, None)), ("?", (0, Some(1)))] {
            if self.eat(sign) {
                return Ok(bounds);
            }
        }
        self.expect("{")?;
        self.skip_space(across_lines);
        let min = self.number()?;
        let mut max = Some(min);
        self.skip_space(across_lines);
        if self.eat(",") {
            self.skip_space(across_lines);
            max = (self.peek() != Some('}')).then(|| self.number()).transpose()?;
            self.skip_space(across_lines);
        }
        if max.is_some_and(|max| max < min) {
            return Err(self.expected(&format!("an upper bound of at least {min}")));
        }
        self.expect("}").map(|()| (min, max))
    }
}
