//! Models with an encoder.

use anyhow::Result;

use super::{Architecture, Settings};
use crate::convert::layout::Transform::*;
use crate::convert::layout::{Rule, rule};

pub const BERT: Architecture = Architecture {
    name: "bert",
    classes: &["BertForMaskedLM"],
    base_classes: &["BertModel"],
    settings: |settings| {
        let config = settings.config;
        settings.only("hidden_act", &["gelu", "gelu_new"])?;
        settings.only("position_embedding_type", &["absolute"])?;
        settings.counts(&[
            ("block_count", "num_hidden_layers"),
            ("context_length", "max_position_embeddings"),
            ("embedding_length", "hidden_size"),
            ("feed_forward_length", "intermediate_size"),
            ("attention.head_count", "num_attention_heads"),
        ])?;
        settings.set("attention.layer_norm_epsilon", config.number("layer_norm_eps")?.unwrap_or(1e-12))?;
        settings.set("attention.causal", false)?;
        settings.pooling()?;
        Ok(settings.header.set("tokenizer.ggml.token_type_count", config.count("type_vocab_size")?.unwrap_or(2))?)
    },
    tensors: &[&[
        rule("embeddings.word_embeddings", "token_embd", Keep),
        rule("embeddings.position_embeddings", "position_embd", Keep),
        rule("embeddings.token_type_embeddings", "token_types", Keep),
        rule("embeddings.LayerNorm", "token_embd_norm", Keep),
        rule("embeddings.position_ids", "", Drop),
        rule("encoder.layer.#.attention.self.query", "blk.#.attn_q", Keep),
        rule("encoder.layer.#.attention.self.key", "blk.#.attn_k", Keep),
        rule("encoder.layer.#.attention.self.value", "blk.#.attn_v", Keep),
        rule("encoder.layer.#.attention.output.dense", "blk.#.attn_output", Keep),
        rule("encoder.layer.#.attention.output.LayerNorm", "blk.#.attn_output_norm", Keep),
        rule("encoder.layer.#.intermediate.dense", "blk.#.ffn_up", Keep),
        rule("encoder.layer.#.output.dense", "blk.#.ffn_down", Keep),
        rule("encoder.layer.#.output.LayerNorm", "blk.#.layer_output_norm", Keep),
        // The pre-training heads.
        rule("pooler.*", "", Drop),
        rule("cls.*", "", Drop),
    ]],
};

fn t5_encoder(settings: &mut Settings) -> Result<()> {
    let config = settings.config;
    settings.only("feed_forward_proj", &["relu", "gated-gelu"])?;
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
    settings: t5_encoder,
    tensors: &[T5_ENCODER_TENSORS, &[rule("decoder.*", "", Drop), rule("lm_head", "", Drop)]],
};

pub const T5: Architecture = Architecture {
    name: "t5",
    classes: &["T5ForConditionalGeneration", "T5WithLMHeadModel", "MT5ForConditionalGeneration"],
    base_classes: &["T5Model", "MT5Model"],
    settings: |settings| {
        t5_encoder(settings)?;
        settings.counts(&[("decoder_block_count", "num_decoder_layers|num_layers")])?;
        settings.set("decoder_start_token_id", settings.config.number("decoder_start_token_id")?.unwrap_or(0.0) as u32)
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
