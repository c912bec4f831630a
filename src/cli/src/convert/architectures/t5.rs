//! T5, Flan-T5 and mT5.

use anyhow::Result;

use super::settings::GELU;
use super::{Architecture, Settings};
use crate::convert::edit::Edit;
use crate::convert::layout::Transform::*;
use crate::convert::layout::{Rule, rule};

fn t5_encoder(settings: &mut Settings) -> Result<()> {
    let config = settings.config;
    settings.only("feed_forward_proj", &["relu", "gated-gelu"])?;
    match config.text("feed_forward_proj")? {
        Some("gated-gelu") => settings.only("dense_act_fn", GELU)?,
        _ => settings.only("dense_act_fn", &["relu"])?,
    }
    settings.only("relative_attention_max_distance", &[128])?;
    config.ignore("is_gated_act|scale_decoder_outputs");
    settings.counts(&[
        ("block_count", "num_layers"),
        ("embedding_length", "d_model"),
        ("feed_forward_length", "d_ff"),
        ("attention.head_count", "num_heads"),
        ("attention.key_length", "d_kv"),
        ("attention.value_length", "d_kv"),
        ("attention.relative_buckets_count", "relative_attention_num_buckets"),
    ])?;
    settings.set("context_length", config.count("n_positions")?.unwrap_or(512))?;
    settings.set("attention.layer_norm_rms_epsilon", config.number("layer_norm_epsilon")?.unwrap_or(1e-6))
}

const T5_ENCODER_TENSORS: &[Rule] = &[
    rule("shared", "token_embd", Keep),
    rule("encoder.embed_tokens", "token_embd", Keep),
    rule("encoder.final_layer_norm", "enc.output_norm", Keep),
    rule("encoder.block.#.layer.0.layer_norm", "enc.blk.#.attn_norm", Keep),
    rule("encoder.block.#.layer.0.SelfAttention.q", "enc.blk.#.attn_q", Keep),
    rule("encoder.block.#.layer.0.SelfAttention.k", "enc.blk.#.attn_k", Keep),
    rule("encoder.block.#.layer.0.SelfAttention.v", "enc.blk.#.attn_v", Keep),
    rule("encoder.block.#.layer.0.SelfAttention.o", "enc.blk.#.attn_o", Keep),
    rule("encoder.block.#.layer.0.SelfAttention.relative_attention_bias", "enc.blk.#.attn_rel_b", Keep),
    rule("encoder.block.#.layer.1.layer_norm", "enc.blk.#.ffn_norm", Keep),
    rule("encoder.block.#.layer.1.DenseReluDense.wi", "enc.blk.#.ffn_up", Keep),
    rule("encoder.block.#.layer.1.DenseReluDense.wi_0", "enc.blk.#.ffn_gate", Keep),
    rule("encoder.block.#.layer.1.DenseReluDense.wi_1", "enc.blk.#.ffn_up", Keep),
    rule("encoder.block.#.layer.1.DenseReluDense.wo", "enc.blk.#.ffn_down", Keep),
];

pub const T5_ENCODER: Architecture = Architecture {
    name: "t5encoder",
    classes: &[],
    base_classes: &["T5EncoderModel", "MT5EncoderModel"],
    defaults: r#"{"relative_attention_num_buckets": 32, "tie_word_embeddings": true}"#,
    settings: t5_encoder,
    tensors: &[T5_ENCODER_TENSORS, &[rule("decoder.*", "", Drop), rule("lm_head", "", Drop)]],
};

fn t5(settings: &mut Settings) -> Result<()> {
    t5_encoder(settings)?;
    settings.counts(&[("decoder_block_count", "num_decoder_layers|num_layers")])?;
    settings.set("decoder_start_token_id", settings.config.index("decoder_start_token_id")?.unwrap_or(0))
}

pub const MT5: Architecture = Architecture {
    classes: &["MT5ForConditionalGeneration"],
    base_classes: &["MT5Model"],
    defaults: r#"{"relative_attention_num_buckets": 32, "feed_forward_proj": "gated-gelu"}"#,
    settings: t5,
    ..T5
};

pub const T5: Architecture = Architecture {
    name: "t5",
    classes: &["T5ForConditionalGeneration", "T5WithLMHeadModel"],
    base_classes: &["T5Model"],
    defaults: T5_ENCODER.defaults,
    settings: |settings| {
        t5(settings)?;
        // The first T5 scales the decoder's output before its tied LM head. libllama does not, so the last norm does.
        if settings.config.flag("scale_decoder_outputs")?.unwrap_or(settings.changes.is_tied) {
            let scale = (settings.count("d_model")? as f32).sqrt().recip();
            settings.changes.edit("dec.output_norm", Edit::Affine { offset: 0.0, scale });
        }
        Ok(())
    },
    tensors: &[
        T5_ENCODER_TENSORS,
        &[
            rule("lm_head", "output", Keep),
            rule("decoder.embed_tokens", "token_embd", Keep),
            rule("decoder.final_layer_norm", "dec.output_norm", Keep),
            rule("decoder.block.#.layer.0.layer_norm", "dec.blk.#.attn_norm", Keep),
            rule("decoder.block.#.layer.0.SelfAttention.q", "dec.blk.#.attn_q", Keep),
            rule("decoder.block.#.layer.0.SelfAttention.k", "dec.blk.#.attn_k", Keep),
            rule("decoder.block.#.layer.0.SelfAttention.v", "dec.blk.#.attn_v", Keep),
            rule("decoder.block.#.layer.0.SelfAttention.o", "dec.blk.#.attn_o", Keep),
            rule("decoder.block.#.layer.0.SelfAttention.relative_attention_bias", "dec.blk.#.attn_rel_b", Keep),
            rule("decoder.block.#.layer.1.layer_norm", "dec.blk.#.cross_attn_norm", Keep),
            rule("decoder.block.#.layer.1.EncDecAttention.q", "dec.blk.#.cross_attn_q", Keep),
            rule("decoder.block.#.layer.1.EncDecAttention.k", "dec.blk.#.cross_attn_k", Keep),
            rule("decoder.block.#.layer.1.EncDecAttention.v", "dec.blk.#.cross_attn_v", Keep),
            rule("decoder.block.#.layer.1.EncDecAttention.o", "dec.blk.#.cross_attn_o", Keep),
            rule("decoder.block.#.layer.1.EncDecAttention.relative_attention_bias", "", Drop),
            rule("decoder.block.#.layer.2.layer_norm", "dec.blk.#.ffn_norm", Keep),
            rule("decoder.block.#.layer.2.DenseReluDense.wi", "dec.blk.#.ffn_up", Keep),
            rule("decoder.block.#.layer.2.DenseReluDense.wi_0", "dec.blk.#.ffn_gate", Keep),
            rule("decoder.block.#.layer.2.DenseReluDense.wi_1", "dec.blk.#.ffn_up", Keep),
            rule("decoder.block.#.layer.2.DenseReluDense.wo", "dec.blk.#.ffn_down", Keep),
        ],
    ],
};
