//! One function for each architecture, in files by family.

mod bert;
mod cohere;
mod deepseek;
mod diffusion;
mod exaone;
mod gemma;
mod gemma_nano;
mod glm;
mod gpt;
mod granite;
mod hunyuan;
mod linear;
mod liquid;
mod llama;
mod looped;
mod mamba;
mod mistral;
mod muse;
mod olmo;
mod phi;
mod qwen;
mod routed;
mod rwkv;
mod sandwich;
mod speech;
mod streams;
mod t5;
mod unusual;
mod windowed;

use anyhow::Result;

use crate::{Network, Scope};

pub(crate) type Assembled = Result<Box<dyn Network>>;
/// A name in `general.architecture`, and the function that assembles such a model.
type Entry = (&'static str, fn(&Scope<'_>) -> Assembled);
pub(crate) type Family = &'static [Entry];

const FAMILIES: &[Family] = &[
    bert::ALL,
    cohere::ALL,
    deepseek::ALL,
    diffusion::ALL,
    exaone::ALL,
    gemma::ALL,
    gemma_nano::ALL,
    glm::ALL,
    gpt::ALL,
    granite::ALL,
    hunyuan::ALL,
    linear::ALL,
    liquid::ALL,
    llama::ALL,
    looped::ALL,
    mamba::ALL,
    mistral::ALL,
    muse::ALL,
    olmo::ALL,
    phi::ALL,
    qwen::ALL,
    routed::ALL,
    rwkv::ALL,
    sandwich::ALL,
    speech::ALL,
    streams::ALL,
    t5::ALL,
    unusual::ALL,
    windowed::ALL,
];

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

pub(crate) fn implemented() -> impl Iterator<Item = &'static Entry> {
    FAMILIES.iter().copied().flatten()
}

/// What architecture files need.
mod prelude {
    pub(super) use anyhow::{Result, ensure};
    pub(super) use ggml_client::{Tensor, Type, Unary};

    pub(super) use super::{Assembled, Family};
    pub(super) use crate::blocks::RopeMode::{Adjacent, Halves};
    pub(super) use crate::blocks::*;
    pub(super) use crate::*;
}
