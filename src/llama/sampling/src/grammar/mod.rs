//! GBNF grammars.
//!
//! The text becomes a [`program`], whose paths run together on shared [`stacks`]. Their positions are the states of an
//! [`automaton`] that is built on demand. The [`matcher`] runs that over the trie of all tokens, once for each state.
//!
//! Grammars may come from untrusted clients, so all memory that grows with one, or with its text, is allocated
//! fallibly.

mod automaton;
mod lexer;
mod matcher;
mod parser;
mod program;
mod stacks;
mod triggers;

use std::collections::TryReserveError;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use automaton::{Automaton, DEAD};
use llama_tokenizer::Vocab;
use matcher::{Matcher, Position};
use program::NodeId;
use stacks::Thread;
use triggers::TriggerBuffer;
pub use triggers::Triggers;

use crate::{Candidates, Sampler, Token};

/// Up to this many candidates are checked one by one.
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
    Trigger { pattern: String, cause: &'static str },
    #[error("a grammar may have at most {} bytes", Grammar::MAX_LEN)]
    TooLong,
    #[error("a trigger may have at most {} bytes", Triggers::MAX_LEN)]
    TriggerTooLong,
    #[error(
        "the triggers are too large or too deeply nested: together they may compile to {} instructions",
        Triggers::MAX_SIZE
    )]
    TriggersTooLarge,
    #[error("there is not enough memory for the grammar")]
    OutOfMemory,
}

struct OutOfMemory;

impl From<TryReserveError> for OutOfMemory {
    fn from(_: TryReserveError) -> Self {
        Self
    }
}

impl From<indexmap::TryReserveError> for OutOfMemory {
    fn from(_: indexmap::TryReserveError) -> Self {
        Self
    }
}

impl From<OutOfMemory> for GrammarError {
    fn from(_: OutOfMemory) -> Self {
        Self::OutOfMemory
    }
}

impl From<TryReserveError> for GrammarError {
    fn from(_: TryReserveError) -> Self {
        Self::OutOfMemory
    }
}

/// As much of a text as a message needs.
fn excerpt(text: &[u8]) -> String {
    const MAX_LEN: usize = 200;
    String::from_utf8_lossy(&text[..text.len().min(MAX_LEN)]).into_owned()
        + if text.len() > MAX_LEN { "..." } else { "" }
}

/// Rules out the tokens that would take the text outside a grammar.
///
/// After a token that the grammar forbids, or if memory runs out, it allows only the end of the text.
#[derive(Clone)]
pub struct Grammar {
    vocab: Arc<Vocab>,
    /// Clones share the automaton and the masks.
    matcher: Arc<Mutex<Matcher>>,
    byte_limit: usize,
    start: NodeId,
    position: Position,
    triggers: Option<Arc<Triggers>>,
    /// For a lazy grammar, until it is triggered.
    trigger_buffer: Option<TriggerBuffer>,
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
        vocab.pieces()?;
        let (program, start) = parser::parse(source, root, &vocab)?;
        let matcher = Arc::new(Mutex::new(Matcher::new(Automaton::new(program)?)?));
        let position = Position::at(DEAD);
        let triggers = triggers.map(Arc::new);
        let mut grammar =
            Self { vocab, matcher, byte_limit: CACHE_BYTES, start, position, triggers, trigger_buffer: None };
        grammar.try_reset()?;
        Ok(grammar)
    }

    fn advance(&mut self, token: Token, piece: Option<&[u8]>) -> Result<(), OutOfMemory> {
        let next = match piece {
            Some(piece) => lock(&self.matcher).advance(&self.vocab, self.position, token, piece)?,
            None => None,
        };
        if next.is_none() && self.position.state != DEAD {
            log::error!("the grammar forbids token {token}, and allows only the end of the text until it is reset");
        }
        self.position = next.unwrap_or(Position::at(DEAD));
        Ok(())
    }

    /// Goes on with a matcher that knows only the present state.
    fn drop_cache(&mut self) -> Result<(), OutOfMemory> {
        let (automaton, state) = lock(&self.matcher).automaton.extract(self.position.state)?;
        self.byte_limit = CACHE_BYTES + 2 * automaton.bytes();
        self.matcher = Arc::new(Mutex::new(Matcher::new(automaton)?));
        self.position.state = state;
        Ok(())
    }

    fn try_apply(&mut self, candidates: &mut Candidates) -> Result<(), OutOfMemory> {
        let mut matcher = lock(&self.matcher);
        if candidates.len() > FEW_CANDIDATES || matcher.has_mask(self.position) {
            let mask = matcher.mask(&self.vocab, self.position)?;
            for candidate in candidates.iter_mut() {
                candidate.logit = [f32::NEG_INFINITY, candidate.logit][usize::from(mask.allows(candidate.id))];
            }
        } else {
            for candidate in candidates.iter_mut() {
                if !matcher.allows(&self.vocab, self.position, candidate.id)? {
                    candidate.logit = f32::NEG_INFINITY;
                }
            }
        }
        Ok(())
    }

    fn try_accept(&mut self, token: Token) -> Result<(), OutOfMemory> {
        let vocab = self.vocab.clone();
        let piece = vocab.piece(token, true);
        let (Some(trigger_buffer), Some(triggers)) = (&mut self.trigger_buffer, &self.triggers) else {
            return self.advance(token, piece);
        };
        if let Some(start) = trigger_buffer.push(triggers, token, piece.unwrap_or_default())?
            && let Some(trigger_buffer) = self.trigger_buffer.take()
        {
            for (token, piece) in trigger_buffer.tokens_from(start) {
                self.advance(token, Some(piece))?;
            }
        }
        Ok(())
    }

    fn try_reset(&mut self) -> Result<(), OutOfMemory> {
        self.position = Position::at(lock(&self.matcher).automaton.closure(vec![Thread::start(self.start)])?);
        self.trigger_buffer = self.triggers.as_deref().map(TriggerBuffer::new).transpose()?;
        Ok(())
    }

    #[cold]
    fn fail_out_of_memory(&mut self) {
        self.position = Position::at(DEAD);
        self.trigger_buffer = None;
        // The cache may be what took the memory, and even the message needs some.
        lock(&self.matcher).drop_lookups();
        log::error!("the grammar ran out of memory, and allows only the end of the text until it is reset");
        let _ = self.drop_cache();
    }
}

impl Sampler for Grammar {
    fn apply(&mut self, candidates: &mut Candidates) {
        if self.trigger_buffer.is_some() {
            return;
        }
        if self.try_apply(candidates).is_err() {
            self.fail_out_of_memory();
            for candidate in candidates.iter_mut().filter(|candidate| !self.vocab.is_eog(candidate.id)) {
                candidate.logit = f32::NEG_INFINITY;
            }
        }
        candidates.sorted = false;
    }

    fn accept(&mut self, token: Token) {
        if self.try_accept(token).is_err() {
            self.fail_out_of_memory();
        } else if lock(&self.matcher).bytes(&self.vocab) > self.byte_limit {
            // If there is no room for a new matcher, the old one still serves.
            let _ = self.drop_cache();
        }
    }

    fn reset(&mut self) {
        if self.try_reset().is_err() {
            self.fail_out_of_memory();
        }
    }
}
