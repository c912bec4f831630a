//! The types of `llama.h` that several files share. Any other is beside the functions that take it.

mod file_type;
mod overrides;

pub use file_type::*;
pub use overrides::*;

/// A token's number in the vocabulary.
pub type llama_token = i32;
/// A token's place in its sequence, from 0.
pub type llama_pos = i32;
/// A sequence's number in its context, from 0.
pub type llama_seq_id = i32;

/// Stands where there is no token.
pub const LLAMA_TOKEN_NULL: llama_token = -1;
