//! Google's Gemma.

pub mod gemma3;
