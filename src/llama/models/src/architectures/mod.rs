//! One function for each architecture, in folders by family.

mod encoders;
mod gemma;
mod llama;

use anyhow::Result;

use crate::{Network, Scope};

pub(crate) type Assembled = Result<Box<dyn Network>>;
type Assemble = fn(&Scope<'_>) -> Assembled;

/// Every name that llama.cpp 1.0.0 knows, in the order of its `llm_arch`.
pub(crate) const NAMES: &str = include_str!("names.txt");

/// Those that take no batch with both tokens and vectors.
pub(crate) const UNMIXED: &[&str] = &[
    "cogvlm",
    "deepseek4",
    "deepseek41",
    "graniteswitch",
    "eagle3",
    "dflash",
    "gemma4-assistant",
    "limite",
    "inkling2",
    "inkling2_loop",
];

/// In alphabetical order.
pub(crate) const IMPLEMENTED: &[(&str, Assemble)] = &[
    ("bert", encoders::bert::bert),
    ("gemma3", gemma::gemma3::gemma3),
    ("granitemoe", llama::granite::granite_moe),
    ("llama", llama::plain::llama),
    ("t5", encoders::t5::t5),
];

/// What architecture files need.
mod prelude {
    pub(super) use anyhow::Result;

    pub(super) use super::Assembled;
    pub(super) use crate::blocks::*;
    pub(super) use crate::*;
}
