//! From an ECMAScript pattern to a program, by Thompson's construction. Open groups are on a list, not on the stack.
//!
//! The dialect is that of `std::regex` on `char`, which has POSIX classes. Lookbehind and named groups are taken too.

use std::collections::TryReserveError;

use llama_tokenizer::fallible::FallibleVec;

use super::program::Instruction::{self, *};
use super::program::{Assertion, ByteSet, Pc, Program, is_word};

/// Wrapping code moves it, so deep nesting around a large body would take quadratic time.
const MOST_MOVED: usize = 1 << 24;

#[derive(Debug)]
pub enum PatternError {
    Syntax(&'static str),
    TooLarge,
    OutOfMemory,
}

impl From<TryReserveError> for PatternError {
    fn from(_: TryReserveError) -> Self {
        Self::OutOfMemory
    }
}

type Result<T> = std::result::Result<T, PatternError>;

enum Kind {
    Plain,
    Capturing { slot: u32 },
    Lookaround { is_negated: bool, is_behind: bool },
}

struct Group {
    kind: Kind,
    start: Pc,
    /// Where the alternative that is being read starts.
    alternative: Pc,
    /// The jumps that end the alternatives before it.
    exits: Vec<Pc>,
}

/// What an escape or a member of a class stands for.
enum Item {
    One(u8),
    Many(ByteSet),
}

struct Parser<'a> {
    rest: &'a [u8],
    program: Program,
    max_len: usize,
    n_moved: usize,
    highest_reference: usize,
}

/// Fails if the code would have more than `max_len` instructions.
pub fn parse(pattern: &[u8], max_len: usize) -> Result<Program> {
    let mut parser = Parser { rest: pattern, program: Program::default(), max_len, n_moved: 0, highest_reference: 0 };
    // Such anchors hold for every alternative between them, as llama.cpp then matches the whole text.
    let is_anchored = pattern.starts_with(b"^") && pattern.ends_with(b"$");
    if is_anchored {
        parser.push(Assert(Assertion::Start))?;
    }
    parser.alternatives()?;
    if is_anchored {
        parser.push(Assert(Assertion::End))?;
    }
    let mut program = parser.program;
    if parser.highest_reference > program.groups.len() {
        return Err(PatternError::Syntax("a backreference names no group"));
    }
    // Until here a backreference held the number of its group, which may have come later.
    for instruction in &mut program.code {
        if let Backreference(group) = instruction {
            *group = program.groups[*group as usize - 1];
            program.has_backreferences = true;
        }
    }
    program.backtracks = program.code.iter().any(|it| matches!(it, Backreference(_) | Look { .. }));
    Ok(program)
}

fn is_space(byte: u8) -> bool {
    matches!(byte, b' ' | b'\t'..=b'\r')
}

fn named_class(name: &[u8]) -> Option<ByteSet> {
    let class: fn(u8) -> bool = match name {
        b"alnum" => |byte| byte.is_ascii_alphanumeric(),
        b"alpha" => |byte| byte.is_ascii_alphabetic(),
        b"blank" => |byte| matches!(byte, b' ' | b'\t'),
        b"cntrl" => |byte| byte.is_ascii_control(),
        b"digit" | b"d" => |byte| byte.is_ascii_digit(),
        b"graph" => |byte| byte.is_ascii_graphic(),
        b"lower" => |byte| byte.is_ascii_lowercase(),
        b"print" => |byte| matches!(byte, b' '..=b'~'),
        b"punct" => |byte| byte.is_ascii_punctuation(),
        b"space" | b"s" => is_space,
        b"upper" => |byte| byte.is_ascii_uppercase(),
        b"xdigit" => |byte| byte.is_ascii_hexdigit(),
        b"w" => is_word,
        _ => return None,
    };
    Some(ByteSet::of(class))
}

impl<'a> Parser<'a> {
    fn eat(&mut self, text: &str) -> bool {
        self.rest.strip_prefix(text.as_bytes()).inspect(|rest| self.rest = rest).is_some()
    }

    fn next(&mut self) -> Option<u8> {
        self.rest.split_off_first().copied()
    }

    fn take_while(&mut self, class: impl Fn(u8) -> bool) -> &'a [u8] {
        let (taken, rest) = self.rest.split_at(self.rest.iter().take_while(|&&byte| class(byte)).count());
        self.rest = rest;
        taken
    }

    fn number(&mut self) -> Option<usize> {
        let digits = self.take_while(|byte| byte.is_ascii_digit());
        digits
            .iter()
            .map(|digit| usize::from(digit - b'0'))
            .reduce(|sum, digit| sum.saturating_mul(10).saturating_add(digit))
    }

    fn hexadecimal(&mut self, n_digits: usize) -> Option<u32> {
        let digits = self.rest.get(..n_digits)?;
        let value = digits.iter().try_fold(0, |sum, &digit| Some(16 * sum + char::from(digit).to_digit(16)?))?;
        self.rest = &self.rest[n_digits..];
        Some(value)
    }

    fn end(&self) -> Pc {
        self.program.code.len()
    }

    fn insert(&mut self, at: Pc, code: &[Instruction]) -> Result<()> {
        self.n_moved += self.end() - at + code.len();
        if self.end() + code.len() > self.max_len || self.n_moved > MOST_MOVED {
            return Err(PatternError::TooLarge);
        }
        self.program.code.try_reserve(code.len())?;
        self.program.code.splice(at..at, code.iter().copied());
        Ok(())
    }

    fn push(&mut self, instruction: Instruction) -> Result<()> {
        self.insert(self.end(), &[instruction])
    }

    fn push_item(&mut self, item: Item) -> Result<()> {
        match item {
            Item::One(byte) => self.push(Byte(byte)),
            Item::Many(set) => {
                self.program.sets.try_push(set)?;
                self.push(Set(self.program.sets.len() as u32 - 1))
            }
        }
    }

    fn new_slots(&mut self, count: u32) -> u32 {
        self.program.n_slots += count;
        self.program.n_slots - count
    }

    fn alternatives(&mut self) -> Result<()> {
        let mut group = self.begin(Kind::Plain);
        let mut outer = Vec::new();
        // Where the last atom starts, which a quantifier may yet wrap.
        let mut atom = None;
        while !self.rest.is_empty() {
            if self.eat("|") {
                self.next_alternative(&mut group)?;
                atom = None;
            } else if self.eat("(") {
                let inner = self.open_group()?;
                outer.try_push(std::mem::replace(&mut group, inner))?;
                atom = None;
            } else if self.eat(")") {
                let parent = outer.pop().ok_or(PatternError::Syntax("a ')' closes no group"))?;
                atom = Some(group.start);
                self.close_group(std::mem::replace(&mut group, parent))?;
            } else if let Some((min, max)) = self.quantifier() {
                let is_greedy = !self.eat("?");
                self.repeat(
                    atom.ok_or(PatternError::Syntax("a quantifier has nothing to repeat"))?,
                    min,
                    max,
                    is_greedy,
                )?;
            } else {
                atom = Some(self.end());
                self.atom()?;
            }
        }
        if outer.is_empty() { self.close_group(group) } else { Err(PatternError::Syntax("a group is not closed")) }
    }

    fn begin(&self, kind: Kind) -> Group {
        Group { kind, start: self.end(), alternative: self.end(), exits: Vec::new() }
    }

    /// What follows `(`.
    fn open_group(&mut self) -> Result<Group> {
        if self.eat("?:") {
            return Ok(self.begin(Kind::Plain));
        }
        for opening in ["?=", "?!", "?<=", "?<!"] {
            if self.eat(opening) {
                return Ok(self
                    .begin(Kind::Lookaround { is_negated: opening.ends_with('!'), is_behind: opening.contains('<') }));
            }
        }
        if self.eat("?") && !(self.eat("<") && !self.take_while(is_word).is_empty() && self.eat(">")) {
            return Err(PatternError::Syntax("'(?' starts no known kind of group"));
        }
        let slot = self.new_slots(2);
        self.program.groups.try_push(slot)?;
        Ok(self.begin(Kind::Capturing { slot }))
    }

    fn next_alternative(&mut self, group: &mut Group) -> Result<()> {
        let len = (self.end() - group.alternative) as i32;
        self.insert(group.alternative, &[Split { preferred: 1, other: len + 2 }])?;
        group.exits.try_push(self.end())?;
        self.push(Jump(0))?;
        group.alternative = self.end();
        Ok(())
    }

    fn close_group(&mut self, group: Group) -> Result<()> {
        let end = self.end();
        for exit in group.exits {
            self.program.code[exit] = Jump((end - exit) as i32);
        }
        match group.kind {
            Kind::Plain => Ok(()),
            Kind::Capturing { slot } => {
                self.insert(group.start, &[Save(slot)])?;
                self.push(Save(slot + 1))
            }
            Kind::Lookaround { is_negated, is_behind } => {
                if is_behind {
                    let body = &self.program.code[group.start..];
                    let is_unbounded = body.iter().any(|it| matches!(it, Progress(_) | Backreference(_)));
                    let longest = if is_unbounded { u32::MAX } else { body.len() as u32 };
                    self.insert(group.start, &[StepBack(longest)])?;
                }
                self.push(LookEnd { is_behind })?;
                self.insert(group.start, &[Look { is_negated, after: (self.end() - group.start) as i32 + 1 }])
            }
        }
    }

    /// A `{` that starts no quantifier stands for itself.
    fn quantifier(&mut self) -> Option<(usize, Option<usize>)> {
        let before = self.rest;
        let bounds = match self.next()? {
            b'*' => Some((0, None)),
            b'+' => Some((1, None)),
            b'?' => Some((0, Some(1))),
            b'{' => {
                let min = self.number();
                let max = if self.eat(",") { self.number() } else { min };
                match min {
                    Some(min) if self.eat("}") => Some((min, max)),
                    _ => None,
                }
            }
            _ => None,
        };
        if bounds.is_none() {
            self.rest = before;
        }
        bounds
    }

    /// Replaces the code from `start` on with `min` copies, and then a loop or optional copies.
    fn repeat(&mut self, start: Pc, min: usize, max: Option<usize>, is_greedy: bool) -> Result<()> {
        if max.is_some_and(|max| max < min) {
            return Err(PatternError::Syntax("a quantifier's bounds descend"));
        }
        let body = Vec::try_from_iter(self.program.code.drain(start..))?;
        if body.is_empty() {
            return Ok(());
        }
        if max.unwrap_or(min) > self.max_len / body.len() {
            return Err(PatternError::TooLarge);
        }
        let enter_or_skip = |skip: usize| {
            if is_greedy {
                Split { preferred: 1, other: skip as i32 }
            } else {
                Split { preferred: skip as i32, other: 1 }
            }
        };
        for _ in 0..min {
            self.insert(self.end(), &body)?;
        }
        if let Some(max) = max {
            for n_left in (1..=max - min).rev() {
                self.push(enter_or_skip(n_left * (body.len() + 1)))?;
                self.insert(self.end(), &body)?;
            }
            return Ok(());
        }
        let slot = self.new_slots(1);
        self.insert(self.end(), &[enter_or_skip(body.len() + 4), Save(slot)])?;
        self.insert(self.end(), &body)?;
        self.insert(self.end(), &[Progress(slot), Jump(-(body.len() as i32 + 3))])
    }

    fn atom(&mut self) -> Result<()> {
        let assertions = [
            ("^", Assertion::Start),
            ("$", Assertion::End),
            (r"\b", Assertion::WordBoundary),
            (r"\B", Assertion::NoWordBoundary),
        ];
        if let Some((_, assertion)) = assertions.into_iter().find(|(spelling, _)| self.eat(spelling)) {
            return self.push(Assert(assertion));
        }
        let rest = self.rest;
        let item = match rest {
            [b'\\', b'1'..=b'9', ..] => {
                self.next();
                let group = self.number().unwrap_or(usize::MAX);
                self.highest_reference = self.highest_reference.max(group);
                return self.push(Backreference(group as u32));
            }
            [b'\\', b'k', b'<', ..] => {
                return Err(PatternError::Syntax("a backreference must give its group's number"));
            }
            _ if self.eat(".") => Item::Many(ByteSet::of(|byte| !matches!(byte, b'\n' | b'\r'))),
            _ if self.eat("[") => Item::Many(self.class()?),
            _ => self.item()?,
        };
        self.push_item(item)
    }

    /// A byte or an escape.
    fn item(&mut self) -> Result<Item> {
        let is_escaped = self.eat("\\");
        let byte = self.next().ok_or(PatternError::Syntax("it ends inside an escape or a class"))?;
        if !is_escaped {
            return Ok(Item::One(byte));
        }
        if let Some(set) = named_class(&[byte.to_ascii_lowercase()]) {
            return Ok(Item::Many(if byte.is_ascii_uppercase() { set.complement() } else { set }));
        }
        Ok(Item::One(match byte {
            b'0' => 0,
            b'b' => 8,
            b't' => b'\t',
            b'n' => b'\n',
            b'v' => 0x0B,
            b'f' => 0x0C,
            b'r' => b'\r',
            b'c' => {
                self.next().filter(u8::is_ascii_alphabetic).ok_or(PatternError::Syntax(r"'\c' needs a letter"))? % 32
            }

            b'x' => self.hexadecimal(2).ok_or(PatternError::Syntax(r"'\x' needs two hexadecimal digits"))? as u8,
            // As in `std::regex`, only the low byte counts.
            b'u' => self.hexadecimal(4).ok_or(PatternError::Syntax(r"'\u' needs four hexadecimal digits"))? as u8,
            other => other,
        }))
    }

    fn class_member(&mut self) -> Result<Item> {
        if !self.eat("[:") {
            return self.item();
        }
        match named_class(self.take_while(is_word)) {
            Some(set) if self.eat(":]") => Ok(Item::Many(set)),
            _ => Err(PatternError::Syntax("'[:' starts no known class")),
        }
    }

    /// What follows `[`.
    fn class(&mut self) -> Result<ByteSet> {
        let is_negated = self.eat("^");
        let mut set = ByteSet::default();
        while !self.eat("]") {
            match self.class_member()? {
                Item::Many(more) => set = set.union(more),
                Item::One(low) if !self.rest.starts_with(b"-]") && self.eat("-") => match self.class_member()? {
                    Item::One(high) if low <= high => {
                        for byte in low..=high {
                            set.insert(byte);
                        }
                    }
                    Item::One(_) => return Err(PatternError::Syntax("a range descends")),
                    Item::Many(more) => set = set.union(more).union(ByteSet::of(|byte| byte == low || byte == b'-')),
                },
                Item::One(byte) => set.insert(byte),
            }
        }
        Ok(if is_negated { set.complement() } else { set })
    }
}
