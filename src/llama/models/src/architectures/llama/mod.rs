//! Llama, and the decoders that differ from it in a few settings.

pub mod granite;
pub mod plain;
