//! The architectures, as `FAMILY/NAME.rs` with the name that GGUF files give. Close variants share a file.
//!
//! A family imports only from itself and the [`prelude`]. What two families use belongs in [`crate::blocks`].
#![allow(clippy::module_inception, reason = "a family is named after its first architecture")]

mod row;
mod table;
#[cfg(test)]
mod tests;

pub use row::Row;
pub use table::ARCHITECTURES;

/// What architecture files need.
mod prelude {
    pub(super) use anyhow::{Context, Result, bail, ensure};
    pub(super) use ggml_client::{Glu, Tensor, Type, Unary};

    pub(super) use crate::blocks::RopeMode::{Neox, Normal};
    pub(super) use crate::blocks::*;
    pub(super) use crate::*;
}

mod afmoe {
    pub mod afmoe;
}
mod arctic {
    pub mod arctic;
}
mod bailing {
    pub mod bailingmoe;
    pub mod bailingmoe3;
}
mod beam {
    pub mod beam;
}
mod bert {
    pub mod bert;
    pub mod eurobert;
    #[path = "jina-bert.rs"]
    pub mod jina_bert;
    #[path = "modern-bert.rs"]
    pub mod modern_bert;
    #[path = "neo-bert.rs"]
    pub mod neo_bert;
    #[path = "nomic-bert.rs"]
    pub mod nomic_bert;
}
mod cohere {
    pub mod cohere2;
    #[path = "command-r.rs"]
    pub mod command_r;
}
mod dbrx {
    pub mod dbrx;
}
mod deepseek {
    pub mod deepseek;
    pub mod deepseek2;
    #[path = "deepseek2-ocr.rs"]
    pub mod deepseek2_ocr;
    pub mod deepseek32;
    pub mod deepseek4;
    pub mod deepseek41;
    pub mod mistral4;
    pub mod plm;
}
mod domynedge {
    pub mod domynedge;
}
mod dots {
    pub mod dots1;
    pub mod dots3note;
}
mod draft {
    pub mod dflash;
    mod dflash2;
    mod dflash_heads;
    mod dspark;
    pub mod eagle3;
    mod lilicorr;
    mod target;
}
mod dream {
    pub mod dream;
}
mod ernie {
    pub mod ernie4_5;
    pub mod paddleocr;
}
mod exaone {
    pub mod exaone;
    pub mod exaone4;
}
mod falcon {
    pub mod falcon;
    #[path = "falcon-h1.rs"]
    pub mod falcon_h1;
}
mod flint {
    pub mod flint;
}
mod gemma {
    pub mod gemma;
    pub mod gemma2;
    pub mod gemma3;
    pub mod gemma3n;
    pub mod gemma4;
    #[path = "gemma4-assistant.rs"]
    pub mod gemma4_assistant;
    #[path = "gemma-embedding.rs"]
    pub mod gemma_embedding;
    mod per_layer_embd;
    mod shared_kv;
}
mod glm {
    pub mod chatglm;
    pub mod cogvlm;
    pub mod glm4;
    #[path = "glm5-next.rs"]
    pub mod glm5_next;
    #[path = "glm-dsa.rs"]
    pub mod glm_dsa;
}
mod gpt {
    pub mod bloom;
    pub mod codeshell;
    pub mod gpt2;
    #[path = "gpt-oss.rs"]
    pub mod gpt_oss;
    pub mod gptneox;
    pub mod jais;
    pub mod mpt;
    pub mod starcoder;
}
mod granite {
    pub mod granite;
    pub mod granitehybrid;
    pub mod graniteswitch;
}
mod grok {
    pub mod grok;
}
mod hrm {
    pub mod hrm_text;
}
mod hunyuan {
    pub mod hunyuan;
    pub mod hy_v3;
    pub mod hy_v4;
}
mod inkling {
    pub mod inkling2;
}
mod k2 {
    #[path = "k2-horizon.rs"]
    pub mod k2_horizon;
}
mod kimi {
    #[path = "kimi-k3.rs"]
    pub mod kimi_k3;
    #[path = "kimi-linear.rs"]
    pub mod kimi_linear;
}
mod kokoro {
    pub mod kokoro;
}
mod kolibri {
    pub mod kolibri1;
}
mod kyutai {
    pub mod moshi;
    pub mod pockettts;
}
mod laguna {
    pub mod laguna;
}
mod lfm {
    pub mod lfm2;
    pub mod lfm3;
}
mod limite {
    pub mod limite;
}
mod llada {
    pub mod llada;
}
mod llama {
    pub mod apertus;
    pub mod arcee;
    pub mod baichuan;
    pub mod bitnet;
    pub mod chameleon;
    pub mod deci;
    pub mod internlm2;
    pub mod llama;
    pub mod llama4;
    pub mod maincoder;
    pub mod nanbeige;
    pub mod openelm;
    pub mod orion;
    #[path = "pangu-embedded.rs"]
    pub mod pangu_embedded;
    pub mod refact;
    pub mod seed_oss;
    pub mod smollm3;
    pub mod stablelm;
    pub mod xverse;
}
mod maion {
    #[path = "maion-coder.rs"]
    pub mod maion_coder;
}
mod mamba {
    pub mod jamba;
    pub mod mamba;
}
mod maple {
    pub mod maple;
}
mod mellum {
    pub mod mellum;
}
mod metis {
    pub mod metis16;
}
mod mimo {
    pub mod mimo2;
}
mod minicpm {
    pub mod minicpm;
}
mod minimax {
    #[path = "minimax-01.rs"]
    pub mod minimax_01;
    #[path = "minimax-m2.rs"]
    pub mod minimax_m2;
    #[path = "minimax-m3.rs"]
    pub mod minimax_m3;
}
mod mistral {
    pub mod mistral3;
    #[path = "mistral-large4.rs"]
    pub mod mistral_large4;
}
mod muse {
    pub mod muse;
}
mod nemotron {
    pub mod nemotron;
    pub mod nemotron_h;
}
mod olmo {
    pub mod olmo;
}
mod phi {
    pub mod phi2;
    pub mod phi3;
}
mod plamo {
    pub mod plamo;
    pub mod plamo2;
    pub mod plamo3;
}
mod qwen {
    pub mod clef;
    pub mod clover_moe;
    mod decision;
    pub mod grovemoe;
    pub mod qwen;
    pub mod qwen2;
    pub mod qwen3;
    pub mod qwen35;
    pub mod qwen3next;
    pub mod qwen4exp;
    pub mod rnd1;
    pub mod sensenova_u1;
    #[path = "vllm-decision2.rs"]
    pub mod vllm_decision2;
}
mod ricursive {
    pub mod ricursive;
}
mod rwkv {
    mod common;
    pub mod rwkv6;
    pub mod rwkv7;
}
mod smallthinker {
    pub mod smallthinker;
}
mod spark {
    pub mod spark2_5;
}
mod step {
    pub mod step35;
}
mod t5 {
    pub mod t5;
}
mod talkie {
    pub mod talkie;
}
mod voca {
    #[path = "tiny-voca.rs"]
    pub mod tiny_voca;
}
mod wavtokenizer {
    #[path = "wavtokenizer-dec.rs"]
    pub mod wavtokenizer_dec;
}
mod xing {
    pub mod xing4_0;
}
mod zyphra {
    pub mod zaya1;
    pub mod zonos3;
}
