//! Models that continue a text.

use anyhow::Result;

use super::{Architecture, Settings, rope};
use crate::convert::config::Config;
use crate::convert::layout::Change::*;
use crate::convert::layout::Rule;

const DECODER: &[Rule] = &[
    ("embed_tokens", "token_embd", Keep),
    ("norm", "output_norm", Keep),
    ("lm_head", "output", Keep),
    ("layers.#.input_layernorm", "blk.#.attn_norm", Keep),
    ("layers.#.self_attn.q_proj", "blk.#.attn_q", Keep),
    ("layers.#.self_attn.k_proj", "blk.#.attn_k", Keep),
    ("layers.#.self_attn.v_proj", "blk.#.attn_v", Keep),
    ("layers.#.self_attn.o_proj", "blk.#.attn_output", Keep),
    ("layers.#.self_attn.rotary_emb.*", "", Drop),
    ("layers.#.post_attention_layernorm", "blk.#.ffn_norm", Keep),
    ("layers.#.mlp.gate_proj", "blk.#.ffn_gate", Keep),
    ("layers.#.mlp.up_proj", "blk.#.ffn_up", Keep),
    ("layers.#.mlp.down_proj", "blk.#.ffn_down", Keep),
];

/// GGUF keeps the order of Meta's own checkpoints, which Transformers changed.
const PAIRED_ROTATION: &[Rule] = &[
    ("layers.#.self_attn.q_proj", "blk.#.attn_q", PairRotaryHalves("attention.head_count")),
    ("layers.#.self_attn.k_proj", "blk.#.attn_k", PairRotaryHalves("attention.head_count_kv")),
];

const HEAD_NORMS: &[Rule] = &[
    ("layers.#.self_attn.q_norm", "blk.#.attn_q_norm", Keep),
    ("layers.#.self_attn.k_norm", "blk.#.attn_k_norm", Keep),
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
    let share =
        config.required(Config::count, "hidden_size")? / config.required(Config::count, "num_attention_heads")?;
    let head_len = config.count("head_dim")?.unwrap_or(share);
    settings.set("attention.key_length", head_len)?;
    settings.set("attention.value_length", head_len)?;
    if let Some(n_experts) = config.count("num_local_experts|num_experts")? {
        settings.set("expert_count", n_experts)?;
        settings.counts(&[("expert_used_count", "num_experts_per_tok")])?;
        settings.set_if_given("expert_feed_forward_length", config.count("moe_intermediate_size")?)?;
    }
    rope::describe(settings, head_len)
}

pub const LLAMA: Architecture = Architecture {
    name: "llama",
    classes: &["LlamaForCausalLM", "LLaMAForCausalLM", "MistralForCausalLM", "MixtralForCausalLM"],
    base_classes: &["LlamaModel", "MistralModel", "MixtralModel"],
    settings: decoder,
    tensors: &[
        PAIRED_ROTATION,
        DECODER,
        &[
            ("layers.#.block_sparse_moe.gate", "blk.#.ffn_gate_inp", Keep),
            ("layers.#.block_sparse_moe.experts.#.w1", "blk.#.ffn_gate_exps", Expert),
            ("layers.#.block_sparse_moe.experts.#.w2", "blk.#.ffn_down_exps", Expert),
            ("layers.#.block_sparse_moe.experts.#.w3", "blk.#.ffn_up_exps", Expert),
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
    scales.iter().try_for_each(|(key, from)| settings.set(key, settings.config.number(from)?.unwrap_or(1.0)))
}

pub const GRANITE: Architecture = Architecture {
    name: "granite",
    classes: &["GraniteForCausalLM"],
    base_classes: &["GraniteModel"],
    settings: granite,
    tensors: &[PAIRED_ROTATION, DECODER],
};

pub const GRANITE_MOE: Architecture = Architecture {
    name: "granitemoe",
    classes: &["GraniteMoeForCausalLM"],
    base_classes: &["GraniteMoeModel"],
    settings: granite,
    tensors: &[
        PAIRED_ROTATION,
        DECODER,
        &[
            ("layers.#.block_sparse_moe.router.layer", "blk.#.ffn_gate_inp", Keep),
            ("layers.#.block_sparse_moe.input_linear", "blk.#.ffn_gate_exps", Half(0)),
            ("layers.#.block_sparse_moe.input_linear", "blk.#.ffn_up_exps", Half(1)),
            ("layers.#.block_sparse_moe.output_linear", "blk.#.ffn_down_exps", Keep),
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
    tensors: &[DECODER, HEAD_NORMS],
};

pub const QWEN3_MOE: Architecture = Architecture {
    name: "qwen3moe",
    classes: &["Qwen3MoeForCausalLM"],
    base_classes: &["Qwen3MoeModel"],
    settings: decoder,
    tensors: &[
        DECODER,
        HEAD_NORMS,
        &[
            ("layers.#.mlp.gate", "blk.#.ffn_gate_inp", Keep),
            ("layers.#.mlp.experts.#.gate_proj", "blk.#.ffn_gate_exps", Expert),
            ("layers.#.mlp.experts.#.up_proj", "blk.#.ffn_up_exps", Expert),
            ("layers.#.mlp.experts.#.down_proj", "blk.#.ffn_down_exps", Expert),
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
        let usual = config.required(Config::count, "n_embd")?.saturating_mul(4);
        settings.set("feed_forward_length", config.count("n_inner")?.unwrap_or(usual))?;
        settings.set("attention.layer_norm_epsilon", config.number("layer_norm_epsilon")?.unwrap_or(1e-5))
    },
    tensors: &[&[
        ("wte", "token_embd", Keep),
        ("wpe", "position_embd", Keep),
        ("ln_f", "output_norm", Keep),
        ("lm_head", "output", Keep),
        ("h.#.ln_1", "blk.#.attn_norm", Keep),
        ("h.#.attn.c_attn", "blk.#.attn_qkv", Transpose),
        ("h.#.attn.c_proj", "blk.#.attn_output", Transpose),
        // The causal mask.
        ("h.#.attn", "", Drop),
        ("h.#.attn.masked_bias", "", Drop),
        ("h.#.ln_2", "blk.#.ffn_norm", Keep),
        ("h.#.mlp.c_fc", "blk.#.ffn_up", Transpose),
        ("h.#.mlp.c_proj", "blk.#.ffn_down", Transpose),
    ]],
};
