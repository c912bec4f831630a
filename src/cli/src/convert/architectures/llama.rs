//! Llama, Mistral, Mixtral and Granite.

use anyhow::Result;

use super::rope::{DEFAULT_BASE, Rope};
use super::{Architecture, Settings, decoder};
use crate::convert::edit::Edit;
use crate::convert::layout::Transform::*;
use crate::convert::layout::rule;

/// `default_base` is that of RoPE.
fn llama(settings: &mut Settings, default_base: f32) -> Result<()> {
    let head_dim = decoder::describe_swiglu(settings)?;
    // Transformers permutes Q and K for Neox RoPE. GGUF keeps the order of Meta's own checkpoints, for Normal RoPE.
    settings.changes.edit("blk.#.attn_q", Edit::permute_for_rope(settings.count("num_attention_heads")?, head_dim));
    settings.changes.edit("blk.#.attn_k", Edit::permute_for_rope(settings.count(decoder::N_HEAD_KV)?, head_dim));
    decoder::limit_context_to_window(settings)?;
    Rope { default_base, has_freq_factors: true, ..Rope::new(head_dim) }.describe(settings)
}

pub const LLAMA: Architecture = Architecture {
    name: "llama",
    classes: &["LlamaForCausalLM", "LLaMAForCausalLM"],
    base_classes: &["LlamaModel"],
    defaults: "{}",
    settings: |settings| llama(settings, DEFAULT_BASE),
    tensors: &[decoder::TENSORS],
};

pub const MISTRAL: Architecture = Architecture {
    classes: &["MistralForCausalLM"],
    base_classes: &["MistralModel"],
    defaults: r#"{"num_key_value_heads": 8, "max_position_embeddings": 131072, "sliding_window": 4096}"#,
    ..LLAMA
};

pub const MIXTRAL: Architecture = Architecture {
    name: "llama",
    classes: &["MixtralForCausalLM"],
    base_classes: &["MixtralModel"],
    defaults: r#"{
        "num_key_value_heads": 8, "max_position_embeddings": 131072, "rms_norm_eps": 1e-5,
        "num_experts": 8, "num_experts_per_tok": 2
    }"#,
    settings: |settings| {
        decoder::describe_experts(settings)?;
        llama(settings, 1e6)
    },
    tensors: &[
        decoder::TENSORS,
        decoder::EXPERTS,
        &[
            rule("layers.#.block_sparse_moe.gate", "blk.#.ffn_gate_inp", Keep),
            rule("layers.#.block_sparse_moe.experts.#.w1", "blk.#.ffn_gate_exps", Expert),
            rule("layers.#.block_sparse_moe.experts.#.w2", "blk.#.ffn_down_exps", Expert),
            rule("layers.#.block_sparse_moe.experts.#.w3", "blk.#.ffn_up_exps", Expert),
        ],
    ],
};

fn granite(settings: &mut Settings) -> Result<()> {
    llama(settings, DEFAULT_BASE)?;
    let scales = [
        ("attention.scale", "attention_multiplier"),
        ("embedding_scale", "embedding_multiplier"),
        ("residual_scale", "residual_multiplier"),
        ("logit_scale", "logits_scaling"),
    ];
    for (gguf_key, config_key) in scales {
        settings.set(gguf_key, settings.config.positive(config_key)?.unwrap_or(1.0))?;
    }
    Ok(())
}

pub const GRANITE: Architecture = Architecture {
    name: "granite",
    classes: &["GraniteForCausalLM"],
    base_classes: &["GraniteModel"],
    settings: granite,
    ..LLAMA
};

pub const GRANITE_MOE: Architecture = Architecture {
    name: "granitemoe",
    classes: &["GraniteMoeForCausalLM"],
    base_classes: &["GraniteMoeModel"],
    defaults: r#"{"num_experts": 8, "num_experts_per_tok": 2}"#,
    settings: |settings| {
        decoder::describe_experts(settings)?;
        granite(settings)
    },
    tensors: &[
        decoder::TENSORS,
        &[
            rule("layers.#.block_sparse_moe.router.layer", "blk.#.ffn_gate_inp", Keep),
            rule("layers.#.block_sparse_moe.input_linear", "blk.#.ffn_gate_exps", FusedHalf(0)),
            rule("layers.#.block_sparse_moe.input_linear", "blk.#.ffn_up_exps", FusedHalf(1)),
            rule("layers.#.block_sparse_moe.output_linear", "blk.#.ffn_down_exps", Keep),
            // The same, as transformers 5 holds them.
            rule("layers.#.block_sparse_moe.router", "blk.#.ffn_gate_inp", Keep),
            rule("layers.#.block_sparse_moe.experts.gate_up_proj", "blk.#.ffn_gate_exps.weight", FusedHalf(0)),
            rule("layers.#.block_sparse_moe.experts.gate_up_proj", "blk.#.ffn_up_exps.weight", FusedHalf(1)),
            rule("layers.#.block_sparse_moe.experts.down_proj", "blk.#.ffn_down_exps.weight", Keep),
        ],
    ],
};
