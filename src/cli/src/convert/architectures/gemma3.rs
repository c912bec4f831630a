//! Gemma 3's language model.

use anyhow::Result;

use super::rope::Rope;
use super::settings::GELU;
use super::{Architecture, Settings, decoder};
use crate::convert::config::Config;
use crate::convert::edit::Edit;
use crate::convert::layout::Transform::*;
use crate::convert::layout::rule;

/// libllama knows the 27B model by this, and scales its attention scores by `n_embd / n_head`, not by `head_dim`.
const N_LAYER_OF_27B: u32 = 62;

fn gemma3(settings: &mut Settings) -> Result<()> {
    let config = settings.config;
    let head_dim = decoder::describe(settings)?;
    settings.only("hidden_activation", GELU)?;
    settings.only::<f32>("attn_logit_softcapping", &[])?;
    settings.only("use_bidirectional_attention", &[false])?;
    settings.only("is_causal", &[true])?;
    settings.set_if_given("final_logit_softcapping", config.positive("final_logit_softcapping")?)?;
    // The class reads neither.
    config.ignore("hidden_act|_sliding_window_pattern");

    let is_swa = settings.layers_of_type("sliding_attention", settings.count("sliding_window_pattern")?)?;
    config.ignore("sliding_window");
    if is_swa.contains(&true) {
        settings.counts(&[("attention.sliding_window", "sliding_window")])?;
        settings.set("attention.sliding_window_pattern", is_swa)?;
    }
    settings.only("rope_parameters/sliding_attention/rope_type", &["default"])?;
    let swa_base =
        config.required(Config::positive, "rope_parameters/sliding_attention/rope_theta|rope_local_base_freq")?;
    settings.set("rope.freq_base_swa", swa_base)?;
    Rope { default_base: 1e6, has_yarn: false, ..Rope::new(head_dim) }.describe(settings)?;

    // The norms multiply by one plus their weight. That of Q also corrects libllama's scale of the attention scores.
    let assumed_scalar = match settings.count("num_hidden_layers")? {
        N_LAYER_OF_27B => settings.count("hidden_size")? / settings.count("num_attention_heads")?,
        _ => head_dim,
    };
    let scale = (assumed_scalar as f32 / config.required(Config::positive, "query_pre_attn_scalar")?).sqrt();
    settings.changes.edit("blk.#.attn_q_norm", Edit::Affine { offset: 1.0, scale });
    settings.changes.edit(
        "output_norm blk.#.attn_norm blk.#.attn_k_norm blk.#.post_attention_norm blk.#.ffn_norm blk.#.post_ffw_norm",
        Edit::Affine { offset: 1.0, scale: 1.0 },
    );
    Ok(())
}

pub const GEMMA3: Architecture = Architecture {
    name: "gemma3",
    classes: &["Gemma3ForCausalLM", "Gemma3ForConditionalGeneration"],
    base_classes: &["Gemma3TextModel", "Gemma3Model"],
    defaults: r#"{
        "hidden_size": 2304, "intermediate_size": 9216, "num_hidden_layers": 26, "num_attention_heads": 8,
        "num_key_value_heads": 4, "head_dim": 256, "max_position_embeddings": 131072, "query_pre_attn_scalar": 256,
        "sliding_window": 4096, "sliding_window_pattern": 6, "rope_local_base_freq": 10000, "tie_word_embeddings": true
    }"#,
    settings: gemma3,
    tensors: &[
        &[
            rule("layers.#.post_attention_layernorm", "blk.#.post_attention_norm", Keep),
            rule("layers.#.pre_feedforward_layernorm", "blk.#.ffn_norm", Keep),
            rule("layers.#.post_feedforward_layernorm", "blk.#.post_ffw_norm", Keep),
            rule("vision_tower.*", "", LeaveOut("vision encoder")),
            rule("multi_modal_projector.*", "", LeaveOut("vision encoder")),
        ],
        decoder::TENSORS,
        decoder::QK_NORMS,
    ],
};
