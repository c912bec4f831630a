//! GBNF grammars.
//!
//! The text becomes a [`program`], whose paths run together on shared [`stacks`]. Their positions are the states of an
//! [`automaton`] that is built on demand. The [`matcher`] runs that over the trie of all tokens, once for each state.

mod automaton;
mod lexer;
mod matcher;
mod parser;
mod program;
mod stacks;
mod triggers;

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use automaton::{Automaton, DEAD};
use llama_tokenizer::Vocab;
use matcher::{Matcher, Position};
use program::NodeId;
use stacks::Thread;
use triggers::Backlog;
pub use triggers::Triggers;

use crate::{Candidates, Sampler, Token};

/// Up to this many candidates are judged one by one.
const FEW_CANDIDATES: usize = 512;
/// When states and masks have grown by this much, those that are not in use are dropped.
const CACHE_BYTES: usize = 32 << 20;

#[derive(Debug, thiserror::Error)]
pub enum GrammarError {
    #[error("grammar, line {line}, column {column}: expected {expected}, but found {found}")]
    Syntax { line: usize, column: usize, expected: String, found: String },
    #[error("the grammar does not define '{0}'")]
    Undefined(String),
    #[error("the grammar's rule '{0}' can start with itself; write it with a repetition instead")]
    LeftRecursion(String),
    #[error("the grammar names {0}, which is not one token of the vocabulary")]
    NotOneToken(String),
    #[error("the trigger '{pattern}' is no regular expression: {cause}")]
    Trigger { pattern: String, cause: String },
    #[error("a grammar may have at most {} bytes", Grammar::MAX_LEN)]
    TooLong,
    #[error("a trigger may have at most {} bytes, and {} of '|'", Triggers::MAX_LEN, Triggers::MAX_BARS)]
    TriggerTooLong,
}

/// Rules out the tokens that would take the text outside a grammar.
///
/// After a token that the grammar forbids, it allows only the end of the text.
#[derive(Clone)]
pub struct Grammar {
    vocab: Arc<Vocab>,
    /// Clones share what has been worked out.
    matcher: Arc<Mutex<Matcher>>,
    byte_limit: usize,
    start: NodeId,
    position: Position,
    triggers: Option<Arc<Triggers>>,
    /// Present until a trigger has come.
    backlog: Option<Backlog>,
}

/// The matcher only ever gains entries, so it is sound after a panic.
fn lock(matcher: &Mutex<Matcher>) -> MutexGuard<'_, Matcher> {
    matcher.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Grammar {
    pub const MAX_LEN: usize = 16 << 20;

    pub fn new(vocab: Arc<Vocab>, source: &str, root: &str, triggers: Option<Triggers>) -> Result<Self, GrammarError> {
        if source.len() > Self::MAX_LEN {
            return Err(GrammarError::TooLong);
        }
        let (program, start) = parser::parse(source, root, &vocab)?;
        let matcher = Arc::new(Mutex::new(Matcher::new(Automaton::new(program))));
        let (position, triggers) = (Position::at(DEAD), triggers.map(Arc::new));
        let mut grammar = Self { vocab, matcher, byte_limit: CACHE_BYTES, start, position, triggers, backlog: None };
        grammar.reset();
        Ok(grammar)
    }

    fn advance(&mut self, token: Token, piece: Option<&[u8]>) {
        let next = piece.and_then(|piece| lock(&self.matcher).advance(&self.vocab, self.position, token, piece));
        if next.is_none() && self.position.state != DEAD {
            log::error!("the grammar forbids token {token}, and allows only the end of the text until it is reset");
        }
        self.position = next.unwrap_or(Position::at(DEAD));
    }

    fn trim_cache(&mut self) {
        let old = lock(&self.matcher);
        if old.bytes(&self.vocab) > self.byte_limit {
            let (automaton, state) = old.automaton.extract(self.position.state);
            drop(old);
            self.byte_limit = CACHE_BYTES + 2 * automaton.bytes();
            self.position.state = state;
            self.matcher = Arc::new(Mutex::new(Matcher::new(automaton)));
        }
    }
}

impl Sampler for Grammar {
    fn apply(&mut self, candidates: &mut Candidates) {
        if self.backlog.is_some() {
            return;
        }
        let mut matcher = lock(&self.matcher);
        if candidates.len() > FEW_CANDIDATES || matcher.has_mask(self.position) {
            let mask = matcher.mask(&self.vocab, self.position);
            for candidate in candidates.iter_mut() {
                candidate.logit = [f32::NEG_INFINITY, candidate.logit][usize::from(mask.allows(candidate.id))];
            }
        } else {
            for candidate in candidates.iter_mut().filter(|it| !matcher.allows(&self.vocab, self.position, it.id)) {
                candidate.logit = f32::NEG_INFINITY;
            }
        }
        candidates.sorted = false;
    }

    fn accept(&mut self, token: Token) {
        let vocab = self.vocab.clone();
        let piece = vocab.piece(token, true);
        if let (Some(backlog), Some(triggers)) = (&mut self.backlog, &self.triggers) {
            let Some(covered) = backlog.push(triggers, token, piece.unwrap_or_default()) else { return };
            self.backlog = None;
            covered.iter().for_each(|(token, piece)| self.advance(*token, Some(piece)));
        } else {
            self.advance(token, piece);
        }
        self.trim_cache();
    }

    fn reset(&mut self) {
        self.position = Position::at(lock(&self.matcher).automaton.settle(vec![Thread::start(self.start)]));
        self.backlog = self.triggers.as_ref().map(|_| Backlog::default());
    }
}
