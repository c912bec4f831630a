//! BERT, RoBERTa and XLM-RoBERTa, for embeddings or with a classification head.

use anyhow::{Context, Result};

use super::settings::GELU;
use super::{Architecture, Settings};
use crate::convert::edit::Edit;
use crate::convert::layout::Transform::*;
use crate::convert::layout::{Rule, rule};

const ENCODER: &[Rule] = &[
    rule("embeddings.word_embeddings", "token_embd", Keep),
    rule("embeddings.position_embeddings", "position_embd", Keep),
    rule("embeddings.token_type_embeddings", "token_types", Keep),
    rule("embeddings.LayerNorm", "token_embd_norm", Keep),
    rule("embeddings.position_ids", "", Drop),
    rule("embeddings.token_type_ids", "", Drop),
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
    rule("lm_head.*", "", Drop),
];

fn bert(settings: &mut Settings) -> Result<()> {
    let config = settings.config;
    settings.only("hidden_act", GELU)?;
    settings.only("position_embedding_type", &["absolute"])?;
    settings.only("is_decoder", &[false])?;
    settings.only("add_cross_attention", &[false])?;
    // Sentence Transformers' choice of a sigmoid for the scores, which leaves their order as it is.
    config.ignore("sbert_ce_default_activation_function");
    settings.counts(&[
        ("block_count", "num_hidden_layers"),
        ("context_length", "max_position_embeddings"),
        ("embedding_length", "hidden_size"),
        ("feed_forward_length", "intermediate_size"),
        ("attention.head_count", "num_attention_heads"),
    ])?;
    settings.set("attention.layer_norm_epsilon", config.number("layer_norm_eps")?.unwrap_or(1e-12))?;
    settings.set("attention.causal", false)?;
    Ok(settings.header.set("tokenizer.ggml.token_type_count", config.count("type_vocab_size")?.unwrap_or(2))?)
}

fn roberta(settings: &mut Settings) -> Result<()> {
    bert(settings)?;
    // Positions count from the one after the padding token's id.
    let first_position = settings.config.index("pad_token_id")?.unwrap_or(1).saturating_add(1);
    let n_ctx = settings.count("max_position_embeddings")?.checked_sub(first_position);
    settings.changes.edit("position_embd", Edit::SkipRows(first_position as usize));
    settings.set("context_length", n_ctx.context("config.json: pad_token_id is beyond max_position_embeddings")?)
}

pub const BERT: Architecture = Architecture {
    name: "bert",
    classes: &["BertForMaskedLM", "BertForPreTraining"],
    base_classes: &["BertModel"],
    defaults: "{}",
    settings: bert,
    tensors: &[ENCODER],
};

pub const BERT_CLASSIFIER: Architecture = Architecture {
    classes: &["BertForSequenceClassification"],
    base_classes: &[],
    settings: |settings| {
        bert(settings)?;
        settings.set_classifier(&settings.labels()?)
    },
    tensors: &[&[rule("pooler.dense", "cls", Keep), rule("classifier", "cls.output", Keep)], ENCODER],
    ..BERT
};

pub const ROBERTA: Architecture = Architecture {
    classes: &["RobertaForMaskedLM", "XLMRobertaForMaskedLM", "CamembertForMaskedLM"],
    base_classes: &["RobertaModel", "XLMRobertaModel", "CamembertModel"],
    settings: roberta,
    ..BERT
};

pub const ROBERTA_CLASSIFIER: Architecture = Architecture {
    classes: &[
        "RobertaForSequenceClassification",
        "XLMRobertaForSequenceClassification",
        "CamembertForSequenceClassification",
    ],
    base_classes: &[],
    settings: |settings| {
        roberta(settings)?;
        settings.set_classifier(&settings.labels()?)
    },
    tensors: &[&[rule("classifier.dense", "cls", Keep), rule("classifier.out_proj", "cls.output", Keep)], ENCODER],
    ..BERT
};
