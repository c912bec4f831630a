//! One function for each architecture, in files by family.

mod audio;
mod bert;
mod cohere;
mod compressed;
mod decision;
mod deepseek;
mod diffusion;
mod draft_heads;
mod drafts;
mod exaone;
mod gemma;
mod gemma_nano;
mod glm;
mod gpt;
mod granite;
mod hunyuan;
mod inkling;
mod linear;
mod liquid;
mod llama;
mod looped;
mod mamba;
mod metis;
mod mistral;
mod muse;
mod olmo;
mod phi;
mod qwen;
mod qwen4;
mod routed;
mod rwkv;
mod sandwich;
mod sparse;
mod speech;
mod streams;
mod t5;
mod unusual;
mod windowed;
mod zyphra;

use anyhow::Result;

use crate::{Hparams, Network, Scope, Source};

pub(crate) type Assembled = Result<Box<dyn Network>>;
/// A name in `general.architecture`, and the function that assembles such a model.
type Entry = (&'static str, fn(&Scope<'_>) -> Assembled);
pub(crate) type Family = &'static [Entry];

const FAMILIES: &[Family] = &[
    audio::ALL,
    bert::ALL,
    cohere::ALL,
    compressed::ALL,
    decision::ALL,
    deepseek::ALL,
    diffusion::ALL,
    drafts::ALL,
    exaone::ALL,
    gemma::ALL,
    gemma_nano::ALL,
    glm::ALL,
    gpt::ALL,
    granite::ALL,
    hunyuan::ALL,
    inkling::ALL,
    linear::ALL,
    liquid::ALL,
    llama::ALL,
    looped::ALL,
    mamba::ALL,
    metis::ALL,
    mistral::ALL,
    muse::ALL,
    olmo::ALL,
    phi::ALL,
    qwen4::ALL,
    qwen::ALL,
    routed::ALL,
    rwkv::ALL,
    sandwich::ALL,
    sparse::ALL,
    speech::ALL,
    streams::ALL,
    t5::ALL,
    unusual::ALL,
    windowed::ALL,
    zyphra::ALL,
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

/// Those whose blocks after the last layer are layers that predict further tokens.
pub(crate) const PREDICTING: &[&str] = &[
    "bailingmoe3",
    "cohere2moe",
    "deepseek2",
    "deepseek32",
    "deepseek4",
    "glm-dsa",
    "glm4moe",
    "glm5-next",
    "hy_v3",
    "mellum",
    "mimo2",
    "nemotron_h_moe",
    "qwen35",
    "qwen35moe",
    "qwen3next",
    "qwen4exp",
    "step35",
    "xing4_0",
];

/// Those whose recurrent states a context may ask to take back.
pub(crate) const REVERSIBLE: &[&str] = &[
    "bailingmoe3",
    "clover_moe",
    "deepseek4",
    "deepseek41",
    "glm5-next",
    "inkling2",
    "inkling2_loop",
    "kimi-k3",
    "kimi-k31",
    "lfm2",
    "lfm2moe",
    "lfm3",
    "nemotron_h",
    "nemotron_h_moe",
    "qwen35",
    "qwen35moe",
    "qwen4exp",
];

/// Corrects the sizes of the few architectures in which the usual keys mean something else.
pub(crate) fn adjust_dimensions(name: &str, source: &Source<'_>, dims: &mut Hparams) -> Result<()> {
    let has_predictor =
        source.synthetic || source.tensors.contains_key(&format!("blk.{}.nextn.eh_proj.weight", dims.n_layer));
    match name {
        // Early files count a block that they do not have.
        "deepseek4" | "deepseek41" if !has_predictor => (dims.n_layer, dims.n_layer_nextn) = (dims.n_layer_all(), 0),
        "wavtokenizer-dec" => dims.n_embd = source.keys.get("features_length")?,
        _ => {}
    }
    Ok(())
}

pub(crate) fn implemented() -> impl Iterator<Item = &'static Entry> {
    FAMILIES.iter().copied().flatten()
}

/// What architecture files need.
mod prelude {
    pub(super) use anyhow::{Result, ensure};
    pub(super) use ggml_client::{Tensor, Type, Unary};

    pub(super) use super::{Assembled, Family};
    pub(super) use crate::blocks::RopeMode::{Neox, Normal};
    pub(super) use crate::blocks::*;
    pub(super) use crate::*;
}
