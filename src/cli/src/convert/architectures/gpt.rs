//! GPT-2 and GPT-NeoX.

use anyhow::Result;

use super::rope::Rope;
use super::settings::GELU;
use super::{Architecture, Settings};
use crate::convert::edit::{Edit, Grid};
use crate::convert::layout::Transform::*;
use crate::convert::layout::rule;

fn gpt2(settings: &mut Settings) -> Result<()> {
    let config = settings.config;
    settings.only("activation_function", GELU)?;
    settings.only("scale_attn_weights", &[true])?;
    settings.only("scale_attn_by_inverse_layer_idx", &[false])?;
    settings.only("add_cross_attention", &[false])?;
    settings.only("is_causal", &[true])?;
    // It is for a head that these classes lack.
    config.ignore("summary_activation");
    settings.counts(&[
        ("block_count", "n_layer"),
        ("context_length", "n_positions|n_ctx"),
        ("embedding_length", "n_embd"),
        ("attention.head_count", "n_head"),
    ])?;
    let default_n_ff = settings.count("n_embd")?.saturating_mul(4);
    settings.set("feed_forward_length", config.count("n_inner")?.unwrap_or(default_n_ff))?;
    settings.set("attention.layer_norm_epsilon", config.number("layer_norm_epsilon")?.unwrap_or(1e-5))
}

pub const GPT2: Architecture = Architecture {
    name: "gpt2",
    classes: &["GPT2LMHeadModel"],
    base_classes: &["GPT2Model"],
    defaults: r#"{"tie_word_embeddings": true}"#,
    settings: gpt2,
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

fn gpt_neox(settings: &mut Settings) -> Result<()> {
    let config = settings.config;
    settings.only("hidden_act", GELU)?;
    settings.only("attention_bias", &[true])?;
    settings.only("is_causal", &[true])?;
    settings.counts(&[
        ("block_count", "num_hidden_layers"),
        ("context_length", "max_position_embeddings"),
        ("embedding_length", "hidden_size"),
        ("feed_forward_length", "intermediate_size"),
        ("attention.head_count", "num_attention_heads"),
    ])?;
    settings.set("attention.layer_norm_epsilon", config.number("layer_norm_eps")?.unwrap_or(1e-5))?;
    settings.set("use_parallel_residual", config.flag("use_parallel_residual")?.unwrap_or(true))?;

    // The checkpoint has each head's Q, K and V together. GGUF has all of Q, then K, then V.
    let n_head = settings.count("num_attention_heads")?;
    let grid = Grid { n_outer: n_head as usize, n_inner: 3 };
    settings.changes.edit("blk.#.attn_qkv", Edit::TransposeRows { n_kept: 0, n_groups: 1, grid });
    let rope = Rope {
        base_key: "rotary_emb_base|rope_theta",
        share_key: "rotary_pct|partial_rotary_factor",
        default_share: Some(0.25),
        ..Rope::new(settings.count("hidden_size")? / n_head)
    };
    rope.describe(settings)
}

pub const GPT_NEOX: Architecture = Architecture {
    name: "gptneox",
    classes: &["GPTNeoXForCausalLM"],
    base_classes: &["GPTNeoXModel"],
    defaults: r#"{"max_position_embeddings": 2048}"#,
    settings: gpt_neox,
    tensors: &[&[
        rule("embed_in", "token_embd", Keep),
        rule("final_layer_norm", "output_norm", Keep),
        rule("embed_out", "output", Keep),
        rule("lm_head", "output", Keep),
        rule("layers.#.input_layernorm", "blk.#.attn_norm", Keep),
        rule("layers.#.attention.query_key_value", "blk.#.attn_qkv", Keep),
        rule("layers.#.attention.dense", "blk.#.attn_output", Keep),
        // The causal mask, and RoPE's frequencies.
        rule("layers.#.attention", "", Drop),
        rule("layers.#.attention.masked_bias", "", Drop),
        rule("layers.#.attention.rotary_emb.*", "", Drop),
        rule("layers.#.post_attention_layernorm", "blk.#.ffn_norm", Keep),
        rule("layers.#.mlp.dense_h_to_4h", "blk.#.ffn_up", Keep),
        rule("layers.#.mlp.dense_4h_to_h", "blk.#.ffn_down", Keep),
    ]],
};
