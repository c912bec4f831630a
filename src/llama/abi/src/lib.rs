//! The types that `llama.h` fixes, under their C names. Nothing here calls libllama, so its clients can use it too.
#![allow(non_camel_case_types)]
#![forbid(unsafe_code)]

mod batch;
mod chat;
mod context;
mod model;
/// cbindgen:ignore
mod opaque;
mod overrides;
mod quantize;
mod sampler;
mod state;
mod training;
mod vocab;

pub use batch::*;
pub use chat::*;
pub use context::*;
pub use model::*;
pub use opaque::*;
pub use overrides::*;
pub use quantize::*;
pub use sampler::*;
pub use state::*;
pub use training::*;
pub use vocab::*;
