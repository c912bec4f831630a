//! Phi-3, Phi-3.5 and Phi-4.

use super::rope::Rope;
use super::{Architecture, decoder};
use crate::convert::layout::Transform::*;
use crate::convert::layout::rule;

pub const PHI3: Architecture = Architecture {
    name: "phi3",
    classes: &["Phi3ForCausalLM"],
    base_classes: &["Phi3Model"],
    defaults: r#"{"rms_norm_eps": 1e-5, "max_position_embeddings": 4096, "original_max_position_embeddings": 4096}"#,
    settings: |settings| {
        let head_dim = decoder::describe_swiglu(settings)?;
        decoder::limit_context_to_window(settings)?;
        Rope { default_share: Some(1.0), has_longrope: true, ..Rope::new(head_dim) }.describe(settings)
    },
    tensors: &[
        &[
            rule("layers.#.self_attn.qkv_proj", "blk.#.attn_qkv", Keep),
            rule("layers.#.mlp.gate_up_proj", "blk.#.ffn_up", Keep),
        ],
        decoder::TENSORS,
    ],
};
