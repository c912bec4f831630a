//! Decoder-only models.

use anyhow::Result;

use super::{Architecture, Settings, rope};
use crate::convert::config::Config;
use crate::convert::layout::Transform::*;
use crate::convert::layout::{Rule, rule};

const DECODER: &[Rule] = &[
    rule("embed_tokens", "token_embd", Keep),
    rule("norm", "output_norm", Keep),
    rule("lm_head", "output", Keep),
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

/// Transformers permutes Q and K for Neox RoPE. GGUF keeps the order of Meta's own checkpoints, for Normal RoPE.
const PERMUTED_QK: &[Rule] = &[
    rule("layers.#.self_attn.q_proj", "blk.#.attn_q", PermuteForRope("attention.head_count")),
    rule("layers.#.self_attn.k_proj", "blk.#.attn_k", PermuteForRope("attention.head_count_kv")),
];

const QK_NORMS: &[Rule] = &[
    rule("layers.#.self_attn.q_norm", "blk.#.attn_q_norm", Keep),
    rule("layers.#.self_attn.k_norm", "blk.#.attn_k_norm", Keep),
];

fn decoder(settings: &mut Settings) -> Result<()> {
    let config = settings.config;
    settings.only("hidden_act", &["silu"])?;
    settings.counts(&[
        ("block_count", "num_hidden_layers"),
        ("context_length", "max_position_embeddings|max_sequence_length"),
        ("embedding_length", "hidden_size"),
        ("feed_forward_length", "intermediate_size"),
        ("attention.head_count", "num_attention_heads"),
        ("attention.head_count_kv", "num_key_value_heads|num_attention_heads"),
    ])?;
    settings.set("attention.layer_norm_rms_epsilon", config.number("rms_norm_eps")?.unwrap_or(1e-6))?;
    let n_embd = config.required(Config::count, "hidden_size")?;
    let n_head = config.required(Config::count, "num_attention_heads")?;
    let head_dim = config.count("head_dim")?.unwrap_or(n_embd / n_head);
    settings.set("attention.key_length", head_dim)?;
    settings.set("attention.value_length", head_dim)?;
    if let Some(n_expert) = config.count("num_local_experts|num_experts")? {
        settings.set("expert_count", n_expert)?;
        settings.counts(&[("expert_used_count", "num_experts_per_tok")])?;
        settings.set_if_given("expert_feed_forward_length", config.count("moe_intermediate_size")?)?;
    }
    rope::describe(settings, head_dim)
}

pub const LLAMA: Architecture = Architecture {
    name: "llama",
    classes: &["LlamaForCausalLM", "LLaMAForCausalLM", "MistralForCausalLM", "MixtralForCausalLM"],
    base_classes: &["LlamaModel", "MistralModel", "MixtralModel"],
    settings: decoder,
    tensors: &[
        PERMUTED_QK,
        DECODER,
        &[
            rule("layers.#.block_sparse_moe.gate", "blk.#.ffn_gate_inp", Keep),
            rule("layers.#.block_sparse_moe.experts.#.w1", "blk.#.ffn_gate_exps", Expert),
            rule("layers.#.block_sparse_moe.experts.#.w2", "blk.#.ffn_down_exps", Expert),
            rule("layers.#.block_sparse_moe.experts.#.w3", "blk.#.ffn_up_exps", Expert),
        ],
    ],
};

fn granite(settings: &mut Settings) -> Result<()> {
    decoder(settings)?;
    let scales = [
        ("attention.scale", "attention_multiplier"),
        ("embedding_scale", "embedding_multiplier"),
        ("residual_scale", "residual_multiplier"),
        ("logit_scale", "logits_scaling"),
    ];
    for (gguf_key, config_key) in scales {
        settings.set(gguf_key, settings.config.number(config_key)?.unwrap_or(1.0))?;
    }
    Ok(())
}

pub const GRANITE: Architecture = Architecture {
    name: "granite",
    classes: &["GraniteForCausalLM"],
    base_classes: &["GraniteModel"],
    settings: granite,
    tensors: &[PERMUTED_QK, DECODER],
};

pub const GRANITE_MOE: Architecture = Architecture {
    name: "granitemoe",
    classes: &["GraniteMoeForCausalLM"],
    base_classes: &["GraniteMoeModel"],
    settings: granite,
    tensors: &[
        PERMUTED_QK,
        DECODER,
        &[
            rule("layers.#.block_sparse_moe.router.layer", "blk.#.ffn_gate_inp", Keep),
            rule("layers.#.block_sparse_moe.input_linear", "blk.#.ffn_gate_exps", FusedHalf(0)),
            rule("layers.#.block_sparse_moe.input_linear", "blk.#.ffn_up_exps", FusedHalf(1)),
            rule("layers.#.block_sparse_moe.output_linear", "blk.#.ffn_down_exps", Keep),
        ],
    ],
};

pub const QWEN2: Architecture = Architecture {
    name: "qwen2",
    classes: &["Qwen2ForCausalLM"],
    base_classes: &["Qwen2Model"],
    settings: decoder,
    tensors: &[DECODER],
};

pub const QWEN3: Architecture = Architecture {
    name: "qwen3",
    classes: &["Qwen3ForCausalLM"],
    base_classes: &["Qwen3Model"],
    settings: decoder,
    tensors: &[DECODER, QK_NORMS],
};

pub const QWEN3_MOE: Architecture = Architecture {
    name: "qwen3moe",
    classes: &["Qwen3MoeForCausalLM"],
    base_classes: &["Qwen3MoeModel"],
    settings: decoder,
    tensors: &[
        DECODER,
        QK_NORMS,
        &[
            rule("layers.#.mlp.gate", "blk.#.ffn_gate_inp", Keep),
            rule("layers.#.mlp.experts.#.gate_proj", "blk.#.ffn_gate_exps", Expert),
            rule("layers.#.mlp.experts.#.up_proj", "blk.#.ffn_up_exps", Expert),
            rule("layers.#.mlp.experts.#.down_proj", "blk.#.ffn_down_exps", Expert),
        ],
    ],
};

pub const GPT2: Architecture = Architecture {
    name: "gpt2",
    classes: &["GPT2LMHeadModel"],
    base_classes: &["GPT2Model"],
    settings: |settings| {
        let config = settings.config;
        settings.only("activation_function", &["gelu_new", "gelu", "gelu_pytorch_tanh"])?;
        settings.counts(&[
            ("block_count", "n_layer"),
            ("context_length", "n_positions|n_ctx"),
            ("embedding_length", "n_embd"),
            ("attention.head_count", "n_head"),
        ])?;
        let default_n_ff = config.required(Config::count, "n_embd")?.saturating_mul(4);
        settings.set("feed_forward_length", config.count("n_inner")?.unwrap_or(default_n_ff))?;
        settings.set("attention.layer_norm_epsilon", config.number("layer_norm_epsilon")?.unwrap_or(1e-5))
    },
    tensors: &[&[
        rule("wte", "token_embd", Keep),
        rule("wpe", "position_embd", Keep),
        rule("ln_f", "output_norm", Keep),
        rule("lm_head", "output", Keep),
        rule("h.#.ln_1", "blk.#.attn_norm", Keep),
        rule("h.#.attn.c_attn", "blk.#.attn_qkv", Transpose),
        rule("h.#.attn.c_proj", "blk.#.attn_output", Transpose),
        // The causal mask.
        rule("h.#.attn", "", Drop),
        rule("h.#.attn.masked_bias", "", Drop),
        rule("h.#.ln_2", "blk.#.ffn_norm", Keep),
        rule("h.#.mlp.c_fc", "blk.#.ffn_up", Transpose),
        rule("h.#.mlp.c_proj", "blk.#.ffn_down", Transpose),
    ]],
};
