//! The tokenizers proper, one for each vocabulary type. They see only text between special tokens.

mod bpe;
mod charsmap;
mod dna;
mod merge;
mod plamo;
mod rwkv;
mod score_window;
mod spm;
mod test_hash;
mod ugm;
mod wpm;

pub use bpe::Bpe;
pub use dna::Dna;
pub use plamo::Plamo;
pub use rwkv::Rwkv;
pub use spm::Spm;
pub use test_hash::TestHash;
pub use ugm::Ugm;
pub use wpm::Wpm;

use crate::Token;
use crate::cache::WordCache;
use crate::fallible::Result;
use crate::tokens::Tokens;

/// What an encoder works with.
pub struct EncodeState<'a> {
    pub tokens: &'a Tokens,
    /// The UNK token, for text that the vocabulary cannot encode. Without it, such text is dropped.
    pub unknown: Option<Token>,
    /// No special token comes before this text.
    pub starts_text: bool,
    pub cache: &'a mut WordCache,
    pub out: &'a mut Vec<Token>,
}

pub trait Encoder: Send + Sync {
    fn encode(&self, text: &[u8], state: EncodeState) -> Result<()>;
}
