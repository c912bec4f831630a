//! Tokens and vocabularies.

use ggml_abi::enumeration;

/// A token's number in the vocabulary.
pub type llama_token = i32;

/// A token's position in its sequence, from 0.
pub type llama_pos = i32;

/// A sequence's number in its context, from 0.
pub type llama_seq_id = i32;

/// Stands where there is no token.
pub const LLAMA_TOKEN_NULL: llama_token = -1;

/// How a vocabulary turns text into tokens.
/// cbindgen:prefix-with-name
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum llama_vocab_type {
    /// The model takes no text.
    NONE,
    /// SentencePiece's byte-pair model.
    SPM,
    /// Byte-pair encoding with a list of merges.
    BPE,
    /// WordPiece.
    WPM,
    /// SentencePiece's unigram model.
    UGM,
    /// The longest token that fits.
    RWKV,
    /// A unigram model with byte fallback.
    PLAMO2,
    /// A hash of every five bytes, for models of random weights.
    TEST,
    /// As `PLAMO2`, with tags and runs of one character kept apart.
    PLAMO3,
}

/// The sorts of token as a file numbers them. Functions report them as `llama_token_attr`.
/// cbindgen:prefix-with-name
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum llama_token_type {
    UNDEFINED,
    NORMAL,
    UNKNOWN,
    CONTROL,
    USER_DEFINED,
    UNUSED,
    BYTE,
}

/// Flags that say what sort of token it is.
/// cbindgen:prefix-with-name
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum llama_token_attr {
    UNDEFINED = 0,
    UNKNOWN = 1,
    UNUSED = 2,
    NORMAL = 4,
    CONTROL = 8,
    USER_DEFINED = 16,
    BYTE = 32,
    NORMALIZED = 64,
    /// It swallows the white space before it.
    LSTRIP = 128,
    /// It swallows the white space after it.
    RSTRIP = 256,
    SINGLE_WORD = 512,
}

enumeration!(llama_token_attr:
    UNDEFINED UNKNOWN UNUSED NORMAL CONTROL USER_DEFINED BYTE NORMALIZED LSTRIP RSTRIP SINGLE_WORD);
