//! What decoders in the style of Llama share.

use anyhow::Result;

use super::Settings;
use crate::convert::layout::Transform::*;
use crate::convert::layout::{Rule, rule};
use crate::output::note;

pub const TENSORS: &[Rule] = &[
    rule("embed_tokens", "token_embd", Keep),
    rule("norm", "output_norm", Keep),
    rule("lm_head", "output", Keep),
    rule("rotary_emb.*", "", Drop),
    rule("layers.#.input_layernorm", "blk.#.attn_norm", Keep),
    rule("layers.#.self_attn.q_proj", "blk.#.attn_q", Keep),
    rule("layers.#.self_attn.k_proj", "blk.#.attn_k", Keep),
    rule("layers.#.self_attn.v_proj", "blk.#.attn_v", Keep),
    rule("layers.#.self_attn.o_proj", "blk.#.attn_output", Keep),
    rule("layers.#.self_attn.rotary_emb.*", "", Drop),
    rule("layers.#.post_attention_layernorm", "blk.#.ffn_norm", Keep),
    rule("layers.#.mlp.gate_proj", "blk.#.ffn_gate", Keep),
    rule("layers.#.mlp.up_proj", "blk.#.ffn_up", Keep),
    rule("layers.#.mlp.down_proj", "blk.#.ffn_down", Keep),
];

pub const QK_NORMS: &[Rule] = &[
    rule("layers.#.self_attn.q_norm", "blk.#.attn_q_norm", Keep),
    rule("layers.#.self_attn.k_norm", "blk.#.attn_k_norm", Keep),
];

/// The experts one by one, or fused as transformers 5 holds them.
pub const EXPERTS: &[Rule] = &[
    rule("layers.#.mlp.gate", "blk.#.ffn_gate_inp", Keep),
    rule("layers.#.mlp.experts.#.gate_proj", "blk.#.ffn_gate_exps", Expert),
    rule("layers.#.mlp.experts.#.up_proj", "blk.#.ffn_up_exps", Expert),
    rule("layers.#.mlp.experts.#.down_proj", "blk.#.ffn_down_exps", Expert),
    rule("layers.#.mlp.experts.gate_up_proj", "blk.#.ffn_gate_exps.weight", FusedHalf(0)),
    rule("layers.#.mlp.experts.gate_up_proj", "blk.#.ffn_up_exps.weight", FusedHalf(1)),
    rule("layers.#.mlp.experts.down_proj", "blk.#.ffn_down_exps.weight", Keep),
];

pub const N_CTX: &str = "max_position_embeddings|max_sequence_length";
pub const N_HEAD_KV: &str = "num_key_value_heads|num_attention_heads";

/// Writes the sizes, and returns the size of a head.
pub fn describe(settings: &mut Settings) -> Result<u32> {
    let config = settings.config;
    settings.counts(&[
        ("block_count", "num_hidden_layers"),
        ("context_length", N_CTX),
        ("embedding_length", "hidden_size"),
        ("feed_forward_length", "intermediate_size|moe_intermediate_size"),
        ("attention.head_count", "num_attention_heads"),
        ("attention.head_count_kv", N_HEAD_KV),
    ])?;
    settings.set("attention.layer_norm_rms_epsilon", config.number("rms_norm_eps")?.unwrap_or(1e-6))?;
    let even_share = settings.count("hidden_size")? / settings.count("num_attention_heads")?;
    let head_dim = config.count("head_dim")?.unwrap_or(even_share);
    settings.set("attention.key_length", head_dim)?;
    settings.set("attention.value_length", head_dim)?;
    if config.flag("is_causal")? == Some(false) {
        settings.set("attention.causal", false)?;
    }
    Ok(head_dim)
}

/// The same, for a decoder whose FFN is SwiGLU.
pub fn describe_swiglu(settings: &mut Settings) -> Result<u32> {
    settings.only("hidden_act", &["silu", "swish"])?;
    describe(settings)
}

pub fn describe_experts(settings: &mut Settings) -> Result<()> {
    settings
        .counts(&[("expert_count", "num_local_experts|num_experts"), ("expert_used_count", "num_experts_per_tok")])?;
    settings.set_if_given("expert_feed_forward_length", settings.config.count("moe_intermediate_size")?)
}

/// For an architecture in which libllama has no SWA. Within one window, full attention is the same.
pub fn limit_context_to_window(settings: &mut Settings) -> Result<()> {
    let n_ctx = settings.count(N_CTX)?;
    let is_used = settings.config.flag("use_sliding_window")? != Some(false);
    if let Some(window) = settings.config.count("sliding_window")?.filter(|&window| is_used && window < n_ctx) {
        note!(
            "the architecture {0} has no sliding_window, so {0}.context_length is {window}, not {n_ctx}: \
             later positions would get other logits than in transformers",
            settings.prefix
        );
        settings.set("context_length", window)?;
    }
    Ok(())
}
