//! Vocabularies and tokenizers (BPE, SPM, WPM, UGM, RWKV and PLaMo), as a GGUF file's `tokenizer.*` keys describe them.
//!
//! Every encoder runs in constant stack, and in time linear in the text (but for the logarithm of a word's length).
//! All memory that grows with the text is allocated [fallibly](fallible).
//!
//! ```
//! use ggml_gguf::{Header, Strings};
//! use llama_tokenizer::{Specials, Vocab};
//!
//! let mut header = Header::default();
//! header.set("tokenizer.ggml.model", "gpt2")?;
//! header.set("tokenizer.ggml.pre", "gpt-2")?;
//! header.set("tokenizer.ggml.tokens", Strings::from_iter(["a", "b", "Ġ", "ab"]))?;
//! header.set("tokenizer.ggml.merges", Strings::from_iter(["a b"]))?;
//! let vocab = Vocab::load(&|key| header.get(key))?;
//!
//! let tokens = vocab.tokenize(b"ab a", Specials::NONE)?;
//! assert_eq!(tokens, [3, 2, 0]);
//! assert_eq!(vocab.detokenize(&tokens, Specials::NONE)?, b"ab a");
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```
#![forbid(unsafe_code)]

mod cache;
mod detokenize;
mod encoders;
mod escape;
pub mod fallible;
mod index;
mod load;
mod metadata;
mod normalize;
mod packed;
mod partition;
mod pre;
mod slots;
mod special_tokens;
mod tokens;
mod trie;
mod unicode;
mod vocab;

pub use escape::bytes_to_unicode;
pub use pre::pre_tokenizer_names;
pub use special_tokens::SpecialTokens;
pub use tokens::Attributes;
pub use trie::{Node, Trie};
pub use vocab::{MAX_TEXT_LEN, Specials, Vocab, VocabType};

/// A token's index in its vocabulary.
pub type Token = i32;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("the model has no key '{0}'")]
    MissingKey(String),
    #[error("key '{key}' must be {expected}")]
    BadKey { key: String, expected: &'static str },
    #[error("unknown tokenizer '{0}'")]
    UnknownTokenizer(String),
    #[error("unknown pre-tokenizer '{0}'")]
    UnknownPreTokenizer(String),
    #[error("the vocabulary has no token for byte {0:#04X}")]
    MissingByte(u8),
    #[error("the model has no tokenizer")]
    NoTokenizer,
    #[error("token {0} is not in the vocabulary")]
    NoSuchToken(Token),
    #[error("a text of {0} bytes is over the limit of {MAX_TEXT_LEN}")]
    TooLong(usize),
    #[error("out of memory")]
    OutOfMemory,
}

impl From<std::collections::TryReserveError> for Error {
    fn from(_: std::collections::TryReserveError) -> Self {
        Self::OutOfMemory
    }
}
