//! The triggers of a lazy grammar: tokens and regular expressions.
//!
//! Patterns come from a server's clients, so nothing here recurses, and time is linear in the text. A pattern is
//! [parsed](parser) into a [`program`], which a [`search`] runs as the text arrives. Only what needs to
//! [`backtrack`] could take longer, and that draws on a [`Budget`].

mod backtrack;
mod parser;
mod program;
mod search;

use std::collections::TryReserveError;

use llama_tokenizer::fallible::FallibleVec;
use parser::PatternError;
use program::Program;
use search::Search;

use super::{GrammarError, excerpt};
use crate::Token;

/// A grammar with triggers leaves the text alone until one of them comes.
pub struct Triggers {
    patterns: Vec<Program>,
    tokens: Vec<Token>,
}

impl Triggers {
    /// The most bytes in a pattern.
    pub const MAX_LEN: usize = 64 << 10;
    /// The most instructions in all patterns together, which bounds the work for each byte of text.
    pub const MAX_SIZE: usize = 1 << 18;

    /// The grammar applies from a pattern's first group that is not empty, or else from the start of the match.
    pub fn new(patterns: &[&[u8]], tokens: &[Token]) -> Result<Self, GrammarError> {
        let mut programs = Vec::new();
        let mut room = Self::MAX_SIZE;
        for &pattern in patterns {
            if pattern.len() > Self::MAX_LEN {
                return Err(GrammarError::TriggerTooLong);
            }
            let program = parser::parse(pattern, room).map_err(|error| match error {
                PatternError::Syntax(cause) => GrammarError::Trigger { pattern: excerpt(pattern), cause },
                PatternError::TooLarge => GrammarError::TriggersTooLarge,
                PatternError::OutOfMemory => GrammarError::OutOfMemory,
            })?;
            room = room.checked_sub(program.code.len().max(1)).ok_or(GrammarError::TriggersTooLarge)?;
            programs.try_push(program)?;
        }
        Ok(Self { patterns: programs, tokens: Vec::try_from_iter(tokens.iter().copied())? })
    }
}

#[derive(Debug, thiserror::Error)]
enum SearchError {
    #[error("it backtracks too much")]
    OverBudget,
    #[error("memory ran out")]
    OutOfMemory,
}

impl From<TryReserveError> for SearchError {
    fn from(_: TryReserveError) -> Self {
        Self::OutOfMemory
    }
}

/// The steps that may still be spent on backtracking, and on reading text again.
#[derive(Clone)]
struct Budget(usize);

impl Budget {
    const MOST_SAVED: usize = 1 << 22;
    const PER_BYTE: usize = 1 << 14;

    /// For finding the groups of a match that is known to lie within so many bytes.
    fn for_groups(len: usize) -> Self {
        Self(len.saturating_mul(64).saturating_add(Self::MOST_SAVED))
    }

    fn earn(&mut self, n_bytes: usize, share: usize) {
        self.0 =
            self.0.saturating_add(n_bytes.saturating_mul(Self::PER_BYTE.div_ceil(share))).min(Self::MOST_SAVED / share);
    }

    fn spend(&mut self, n_steps: usize) -> Result<(), SearchError> {
        self.0 = self.0.checked_sub(n_steps).ok_or(SearchError::OverBudget)?;
        Ok(())
    }
}

/// A pattern that is still being searched for.
#[derive(Clone)]
struct ActivePattern {
    pattern: usize,
    search: Search,
    budget: Budget,
}

/// The text that was generated while the grammar awaits a trigger.
#[derive(Clone)]
pub struct TriggerBuffer {
    text: Vec<u8>,
    /// Each token, with where it ends.
    tokens: Vec<(Token, usize)>,
    active: Vec<ActivePattern>,
}

impl TriggerBuffer {
    pub fn new(triggers: &Triggers) -> Result<Self, TryReserveError> {
        let activate =
            |pattern| ActivePattern { pattern, search: Search::default(), budget: Budget(Budget::MOST_SAVED) };
        let active = Vec::try_from_iter((0..triggers.patterns.len()).map(activate))?;
        Ok(Self { text: Vec::new(), tokens: Vec::new(), active })
    }

    /// If this token triggers the grammar, the position in the text from which that applies.
    pub fn push(&mut self, triggers: &Triggers, token: Token, piece: &[u8]) -> Result<Option<usize>, TryReserveError> {
        self.text.try_extend_from_slice(piece)?;
        self.tokens.try_push((token, self.text.len()))?;
        if triggers.tokens.contains(&token) {
            self.text.drain(..self.text.len() - piece.len());
            self.tokens.clear();
            self.tokens.push((token, piece.len()));
            return Ok(Some(0));
        }
        // Each pattern has its own share, so that one cannot use up another's.
        let share = triggers.patterns.iter().filter(|program| program.backtracks).count().max(1);
        let mut start = None;
        self.active.retain_mut(|ActivePattern { pattern, search, budget }| {
            if start.is_some() {
                return true;
            }
            budget.earn(piece.len().max(1), share);
            let found = search.find(&triggers.patterns[*pattern], &self.text, budget);
            let found =
                found.inspect_err(|cause| log::error!("trigger pattern {pattern} is disabled until a reset: {cause}"));
            found.map(|found| start = found).is_ok()
        });
        Ok(start)
    }

    /// The tokens from a position in the text on, with their pieces. The first may be cut.
    pub fn tokens_from(&self, mut start: usize) -> impl Iterator<Item = (Token, &[u8])> {
        // A trigger token counts even if it has no text.
        let first = if self.text.is_empty() { 0 } else { self.tokens.partition_point(|&(_, end)| end <= start) };
        self.tokens[first..]
            .iter()
            .map(move |&(token, end)| (token, &self.text[std::mem::replace(&mut start, end)..end]))
    }
}
