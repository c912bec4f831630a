//! The algorithms that turn text without special tokens into tokens.

mod byte_pair;
mod charsmap;
mod dna;
mod merge;
mod plamo;
mod score_window;
mod sentence_piece;
mod simple;
mod unigram;
mod word_piece;

pub use byte_pair::BytePair;
pub use dna::Dna;
pub use plamo::Plamo;
pub use sentence_piece::SentencePiece;
pub use simple::{Greedy, Hashing};
pub use unigram::Unigram;
pub use word_piece::WordPiece;

use crate::Token;
use crate::cache::WordCache;
use crate::fallible::Result;
use crate::tokens::Tokens;

/// What an encoder works with.
pub struct Job<'a> {
    pub tokens: &'a Tokens,
    /// Stands for text that the vocabulary cannot spell. Without it, such text is dropped.
    pub unknown: Option<Token>,
    /// No special token comes before this text.
    pub starts_text: bool,
    pub cache: &'a mut WordCache,
    pub out: &'a mut Vec<Token>,
}

pub trait Encoder: Send + Sync {
    fn encode(&self, text: &[u8], job: Job) -> Result<()>;
}
