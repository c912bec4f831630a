//! Qwen 3.5: Gated DeltaNet in most layers, and gated attention in the others.

use anyhow::Result;

use super::rope::{self, Rope};
use super::{Architecture, Settings, decoder};
use crate::convert::edit::{Edit, Grid};
use crate::convert::layout::Transform::*;
use crate::convert::layout::{Rule, rule};

const TENSORS: &[Rule] = &[
    rule("layers.#.post_attention_layernorm", "blk.#.post_attention_norm", Keep),
    rule("layers.#.linear_attn.in_proj_qkv", "blk.#.attn_qkv", Keep),
    rule("layers.#.linear_attn.in_proj_z", "blk.#.attn_gate", Keep),
    rule("layers.#.linear_attn.in_proj_a", "blk.#.ssm_alpha", Keep),
    rule("layers.#.linear_attn.in_proj_b", "blk.#.ssm_beta", Keep),
    rule("layers.#.linear_attn.conv1d", "blk.#.ssm_conv1d", Squeeze),
    rule("layers.#.linear_attn.A_log", "blk.#.ssm_a", Keep),
    rule("layers.#.linear_attn.dt_bias", "blk.#.ssm_dt.bias", Keep),
    rule("layers.#.linear_attn.norm", "blk.#.ssm_norm", Keep),
    rule("layers.#.linear_attn.out_proj", "blk.#.ssm_out", Keep),
    rule("visual.*", "", LeaveOut("vision encoder")),
    rule("mtp.*", "", LeaveOut("MTP layer")),
];

/// M-RoPE's pairs for time, height and width.
const DEFAULT_SECTIONS: [f32; 3] = [11.0, 11.0, 10.0];

fn gated_delta_net(settings: &mut Settings) -> Result<()> {
    let head_dim = settings.count("linear_key_head_dim")?;
    let n_head_k = settings.count("linear_num_key_heads")?;
    let n_head_v = settings.count("linear_num_value_heads")?;
    settings.only("linear_value_head_dim", &[head_dim])?;
    settings.counts(&[("ssm.conv_kernel", "linear_conv_kernel_dim")])?;
    settings.set("ssm.state_size", head_dim)?;
    settings.set("ssm.group_count", n_head_k)?;
    settings.set("ssm.time_step_rank", n_head_v)?;
    settings.set("ssm.inner_size", head_dim.saturating_mul(n_head_v))?;
    if !n_head_v.is_multiple_of(n_head_k) {
        return Err(settings.unsupported(format!("{n_head_v} value heads for {n_head_k} key heads")));
    }

    // In transformers the value heads that share a key head are adjacent. In GGUF they are interleaved.
    let grid = Grid { n_outer: n_head_k as usize, n_inner: (n_head_v / n_head_k) as usize };
    let n_qk_rows = (n_head_k as usize * head_dim as usize).saturating_mul(2);
    let changes = &mut settings.changes;
    changes.edit("blk.#.attn_qkv blk.#.ssm_conv1d", Edit::TransposeRows { n_kept: n_qk_rows, n_groups: 1, grid });
    changes.edit(
        "blk.#.attn_gate blk.#.ssm_alpha blk.#.ssm_beta blk.#.ssm_a blk.#.ssm_dt",
        Edit::TransposeRows { n_kept: 0, n_groups: 1, grid },
    );
    changes.edit("blk.#.ssm_out", Edit::TransposeColumns(grid));
    changes.edit("blk.#.ssm_a", Edit::NegativeExp);
    Ok(())
}

fn qwen35(settings: &mut Settings) -> Result<()> {
    let config = settings.config;
    let head_dim = decoder::describe_swiglu(settings)?;
    settings.only("attn_output_gate", &[true])?;
    settings.only("is_causal", &[true])?;
    let period = settings.count("full_attention_interval")?;
    settings.set("full_attention_interval", period)?;
    settings.set("attention.recurrent_layers", settings.layers_of_type("linear_attention", period)?)?;
    gated_delta_net(settings)?;
    // These norms multiply by one plus their weight.
    settings.changes.edit(
        "output_norm blk.#.attn_norm blk.#.post_attention_norm blk.#.attn_q_norm blk.#.attn_k_norm",
        Edit::Affine { offset: 1.0, scale: 1.0 },
    );

    // Text has one position for all sections, so their order makes no difference to it.
    config.ignore(&rope::key(config, "mrope_interleaved"));
    let sections = config.numbers(&rope::key(config, "mrope_section"))?.unwrap_or(DEFAULT_SECTIONS.into());
    let mut sections = Vec::from_iter(sections.into_iter().map(|n_pairs| n_pairs as i32));
    sections.resize(4, 0);
    settings.set("rope.dimension_sections", sections)?;
    Rope { default_share: Some(0.25), ..Rope::new(head_dim) }.describe(settings)
}

pub const QWEN35: Architecture = Architecture {
    name: "qwen35",
    classes: &["Qwen3_5ForCausalLM", "Qwen3_5ForConditionalGeneration"],
    base_classes: &["Qwen3_5TextModel", "Qwen3_5Model"],
    defaults: r#"{
        "head_dim": 256, "max_position_embeddings": 32768, "full_attention_interval": 4, "linear_conv_kernel_dim": 4,
        "linear_key_head_dim": 128, "linear_value_head_dim": 128,
        "linear_num_key_heads": 16, "linear_num_value_heads": 32
    }"#,
    settings: qwen35,
    tensors: &[TENSORS, decoder::TENSORS, decoder::QK_NORMS],
};

pub const QWEN35_MOE: Architecture = Architecture {
    name: "qwen35moe",
    classes: &["Qwen3_5MoeForCausalLM", "Qwen3_5MoeForConditionalGeneration"],
    base_classes: &["Qwen3_5MoeTextModel", "Qwen3_5MoeModel"],
    defaults: QWEN35.defaults,
    settings: |settings| {
        settings.only("norm_topk_prob", &[true])?;
        settings.counts(&[("expert_shared_feed_forward_length", "shared_expert_intermediate_size")])?;
        decoder::describe_experts(settings)?;
        qwen35(settings)
    },
    tensors: &[
        TENSORS,
        decoder::TENSORS,
        decoder::QK_NORMS,
        decoder::EXPERTS,
        &[
            rule("layers.#.mlp.shared_expert_gate", "blk.#.ffn_gate_inp_shexp", Keep),
            rule("layers.#.mlp.shared_expert.gate_proj", "blk.#.ffn_gate_shexp", Keep),
            rule("layers.#.mlp.shared_expert.up_proj", "blk.#.ffn_up_shexp", Keep),
            rule("layers.#.mlp.shared_expert.down_proj", "blk.#.ffn_down_shexp", Keep),
        ],
    ],
};
