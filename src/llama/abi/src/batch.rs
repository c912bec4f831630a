//! Batches.

use ggml_abi::enumeration;

use crate::{llama_pos, llama_seq_id, llama_token};

/// Arrays with an element for each of `n_tokens` tokens. `llama_batch_ext` can do all this and more.
#[repr(C)]
pub struct llama_batch {
    pub n_tokens: i32,
    /// NULL if the batch holds embeddings.
    pub token: *mut llama_token,
    /// A row of `llama_model_n_embd_inp` for each token, or NULL.
    pub embd: *mut f32,
    /// With NULL, each token follows its sequence. Embeddings under M-RoPE have four such arrays, one after another.
    pub pos: *mut llama_pos,
    /// How many sequences each token is in. NULL stands for one.
    pub n_seq_id: *mut i32,
    /// Which those are. NULL stands for sequence 0.
    pub seq_id: *mut *mut llama_seq_id,
    /// Whether each token is an output. With NULL, the last is.
    pub logits: *mut i8,
}

/// An embedding. Its rows together must be as long as `llama_model_n_embd_inp`.
#[repr(C)]
pub struct llama_embd {
    pub data: *const f32,
    pub n_rows: usize,
    /// The length of a row.
    pub n_embd: usize,
}

/// What to do with a batch.
/// cbindgen:prefix-with-name
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum llama_process_type {
    /// Read it all at once, with every token seeing its whole sequence. Nothing is kept but what a decoder's cross-attention reads.
    ENCODE,
    /// Continue its sequences in the KV cache.
    DECODE,
}

enumeration!(llama_process_type: ENCODE DECODE);
