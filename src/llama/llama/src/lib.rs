//! libllama as a safe Rust interface. The C functions in `llama-capi` are a thin layer over it.
//!
//! A [`Model`] holds weights and a vocabulary, a [`Context`] holds the KV cache and decodes [`Batch`]es, and a
//! [`SamplerChain`] turns its logits into tokens. `examples/generate.rs` is a whole program.
//!
//! The crate calls ggml through its C interface, so a program also links a libggml: the crate `ggml-capi`, or a shared
//! library with `-l ggml`. Messages go to the `log` crate.
#![forbid(unsafe_code)]

mod context;
mod file_type;
mod lock;
mod lora;
mod metadata;
mod model;
mod quantize;
mod sampler_chain;

pub use context::{Context, NextToken};
pub use file_type::file_type_name;
pub use llama_models::Stage;
pub use llama_runtime::{Batch, Cancelled, ContextParams, LoadParams, Memory, ModelFile, ProcessError};
pub use llama_tokenizer::{Specials, Token, Vocab};
pub use lora::LoraAdapter;
pub use metadata::Metadata;
pub use model::Model;
pub use quantize::{QuantizeParams, quantize};
pub use sampler_chain::{SamplerChain, SamplerPerf};
pub use {llama_chat as chat, llama_quantize as quantization, llama_sampling as sampling};
