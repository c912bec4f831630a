//! Saved states.

/// The start of a LoRA file from before GGUF.
pub const LLAMA_FILE_MAGIC_GGLA: u32 = 0x67676c61;

/// The start of a file with a whole state.
pub const LLAMA_FILE_MAGIC_GGSN: u32 = 0x6767736e;

/// The start of a file with one sequence's state.
pub const LLAMA_FILE_MAGIC_GGSQ: u32 = 0x67677371;

pub const LLAMA_SESSION_MAGIC: u32 = LLAMA_FILE_MAGIC_GGSN;

pub const LLAMA_SESSION_VERSION: u32 = 11;

pub const LLAMA_STATE_SEQ_MAGIC: u32 = LLAMA_FILE_MAGIC_GGSQ;

pub const LLAMA_STATE_SEQ_VERSION: u32 = 4;

/// Any of `LLAMA_STATE_SEQ_FLAGS_*`. A state must be restored with the flags that it was saved with.
pub type llama_state_seq_flags = u32;

pub const LLAMA_STATE_SEQ_FLAGS_NONE: u32 = 0;

/// Only what cannot be had again by removing later tokens: the SWA cache and recurrent states.
pub const LLAMA_STATE_SEQ_FLAGS_PARTIAL_ONLY: u32 = 1;

/// An older name for `LLAMA_STATE_SEQ_FLAGS_PARTIAL_ONLY`.
pub const LLAMA_STATE_SEQ_FLAGS_SWA_ONLY: u32 = 1;

/// The tensor data stays with the context, until the same sequence is next saved with this flag.
pub const LLAMA_STATE_SEQ_FLAGS_ON_DEVICE: u32 = 2;
