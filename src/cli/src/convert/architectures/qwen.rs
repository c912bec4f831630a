//! Qwen 2 and 3.

use anyhow::Result;

use super::rope::Rope;
use super::{Architecture, Settings, decoder, reranker};
use crate::convert::layout::Transform::*;
use crate::convert::layout::rule;

fn qwen(settings: &mut Settings) -> Result<()> {
    let config = settings.config;
    let head_dim = decoder::describe_swiglu(settings)?;
    let first_swa_layer = config.index("max_window_layers")?.unwrap_or(0);
    let has_swa_layers = if config.get("layer_types").is_some() {
        settings.layers_of_type("sliding_attention", 1)?.contains(&true)
    } else {
        first_swa_layer < settings.count("num_hidden_layers")?
    };
    config.ignore("sliding_window");
    // In Qwen3-MoE the flag holds for every layer.
    if config.flag("use_sliding_window")? == Some(true) && (has_swa_layers || settings.has("expert_count")) {
        decoder::limit_context_to_window(settings)?;
    }
    Rope::new(head_dim).describe(settings)
}

pub const QWEN2: Architecture = Architecture {
    name: "qwen2",
    classes: &["Qwen2ForCausalLM"],
    base_classes: &["Qwen2Model"],
    defaults: r#"{"max_position_embeddings": 32768, "sliding_window": 4096, "max_window_layers": 28}"#,
    settings: qwen,
    tensors: &[decoder::TENSORS],
};

pub const QWEN3: Architecture = Architecture {
    name: "qwen3",
    classes: &["Qwen3ForCausalLM"],
    base_classes: &["Qwen3Model"],
    defaults: r#"{"head_dim": 128, "max_position_embeddings": 32768, "sliding_window": 4096, "max_window_layers": 28}"#,
    settings: |settings| {
        qwen(settings)?;
        reranker::describe_by_answers(settings)
    },
    tensors: &[decoder::TENSORS, decoder::QK_NORMS],
};

pub const QWEN3_CLASSIFIER: Architecture = Architecture {
    classes: &["Qwen3ForSequenceClassification"],
    base_classes: &[],
    settings: |settings| {
        qwen(settings)?;
        reranker::describe_by_scores(settings)
    },
    tensors: &[&[rule("score", "cls.output", Keep)], decoder::TENSORS, decoder::QK_NORMS],
    ..QWEN3
};

pub const QWEN3_MOE: Architecture = Architecture {
    name: "qwen3moe",
    classes: &["Qwen3MoeForCausalLM"],
    base_classes: &["Qwen3MoeModel"],
    defaults: r#"{
        "num_key_value_heads": 4, "max_position_embeddings": 32768, "sliding_window": 4096,
        "num_experts_per_tok": 8, "moe_intermediate_size": 768, "norm_topk_prob": false
    }"#,
    settings: |settings| {
        settings.only("norm_topk_prob", &[true])?;
        settings.only("decoder_sparse_step", &[1])?;
        settings.only("mlp_only_layers", &[serde_json::json!([])])?;
        decoder::describe_experts(settings)?;
        qwen(settings)
    },
    tensors: &[decoder::TENSORS, decoder::QK_NORMS, decoder::EXPERTS],
};
