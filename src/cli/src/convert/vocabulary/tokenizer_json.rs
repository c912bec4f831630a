//! tokenizer.json, the file of Hugging Face's Tokenizers.

use std::collections::HashMap;

use anyhow::{Context, Result, bail};
use ggml_gguf::Strings;
use serde_json::{Value as Json, json};

use super::{Token, Vocabulary, kind, normalizers, pre_tokenizers};
use crate::convert::Unsupported;

#[derive(Clone, Copy, PartialEq)]
pub enum ModelType {
    ByteLevelBpe,
    /// BPE over characters, with byte fallback.
    SentencePieceBpe,
    Unigram,
    WordPiece,
}

impl ModelType {
    /// Old files do not name the type.
    pub fn of(tokenizer: &Json) -> Result<Self> {
        let model = &tokenizer["model"];
        let is_bpe = model["merges"].is_array();
        Ok(if is_bpe && step(&tokenizer["pre_tokenizer"], "ByteLevel").is_some() {
            // Every byte is a token then, so byte_fallback has no effect.
            Self::ByteLevelBpe
        } else if is_bpe && model["byte_fallback"] == true {
            Self::SentencePieceBpe
        } else if is_bpe {
            bail!(Unsupported("BPE with neither a ByteLevel pre-tokenizer nor byte_fallback is not supported".into()));
        } else if model["vocab"].is_array() {
            Self::Unigram
        } else if model["continuing_subword_prefix"].is_string() {
            Self::WordPiece
        } else {
            bail!(Unsupported(format!("a model of type {} is not supported", model["type"])));
        })
    }
}

/// The steps of a normalizer, pre-tokenizer or post-processor, which may be a sequence.
pub fn steps(stage: &Json) -> Vec<&Json> {
    match ["normalizers", "pretokenizers", "processors"].iter().find_map(|list| stage[list].as_array()) {
        Some(sequence) => sequence.iter().flat_map(steps).collect(),
        None => Vec::from_iter(stage.is_object().then_some(stage)),
    }
}

pub fn step<'a>(stage: &'a Json, class: &str) -> Option<&'a Json> {
    steps(stage).into_iter().find(|step| step["type"] == class)
}

fn for_each_step(stage: &mut Json, class: &str, change: &dyn Fn(&mut Json)) {
    if stage["type"] == class {
        return change(stage);
    }
    for list in ["normalizers", "pretokenizers"] {
        for step in stage.get_mut(list).and_then(Json::as_array_mut).into_iter().flatten() {
            for_each_step(step, class, change);
        }
    }
}

fn prepend_normalizer(tokenizer: &mut Json, first: Json) {
    let all = Vec::from_iter([first].into_iter().chain(steps(&tokenizer["normalizer"]).into_iter().cloned()));
    tokenizer["normalizer"] = json!({"type": "Sequence", "normalizers": all});
}

/// Makes the changes that transformers makes when it loads the file, by `settings`, which is tokenizer_config.json.
/// Sentence Transformers may ask for `lowercase` too.
pub fn apply_settings(tokenizer: &mut Json, settings: &Json, lowercase: bool) {
    if let Some(adds_prefix) = settings["add_prefix_space"].as_bool() {
        if tokenizer["pre_tokenizer"]["type"] == "ByteLevel" {
            tokenizer["pre_tokenizer"]["add_prefix_space"] = adds_prefix.into();
        }
        for_each_step(&mut tokenizer["pre_tokenizer"], "Metaspace", &|step| {
            let was_adding = step["prepend_scheme"] != "never" && step["add_prefix_space"] != false;
            if was_adding != adds_prefix {
                step["add_prefix_space"] = adds_prefix.into();
                step["prepend_scheme"] = if adds_prefix { "always" } else { "never" }.into();
            }
        });
        if !adds_prefix {
            let nothing = json!({"type": "Sequence", "normalizers": []});
            for_each_step(&mut tokenizer["normalizer"], "Prepend", &|step| *step = nothing.clone());
        }
    }
    let bert_settings = [
        ("lowercase", "do_lower_case"),
        ("strip_accents", "strip_accents"),
        ("handle_chinese_chars", "tokenize_chinese_chars"),
    ];
    for (field, key) in bert_settings {
        if let Some(flag) = settings[key].as_bool() {
            for_each_step(&mut tokenizer["normalizer"], "BertNormalizer", &|step| step[field] = flag.into());
        }
    }
    if lowercase {
        prepend_normalizer(tokenizer, json!({"type": "Lowercase"}));
    }
}

pub fn read(tokenizer: &Json, model_type: ModelType, pre_tokenizer: Option<&str>) -> Result<Vocabulary> {
    let model = &tokenizer["model"];
    let mut vocabulary = Vocabulary::default();
    vocabulary.set("pre", "default");
    for (text, id) in model["vocab"].as_object().into_iter().flatten() {
        let id = id.as_u64().with_context(|| format!("the id of '{text}' is not a number"))?;
        vocabulary.tokens.insert(id as usize, Token { text: text.clone(), score: 0.0, kind: kind::NORMAL });
    }
    vocabulary.unknown = vocabulary.find(|token| model["unk_token"] == token.text);
    if model["merges"].is_array() {
        for key in ["continuing_subword_prefix", "end_of_word_suffix", "dropout"] {
            if !(model[key].is_null() || model[key] == "" || model[key] == 0.0) {
                bail!(Unsupported(format!("BPE with {key} = {} is not supported", model[key])));
            }
        }
    }
    match model_type {
        ModelType::ByteLevelBpe => {
            vocabulary.model = "gpt2";
            vocabulary.set("pre", pre_tokenizer.map_or_else(|| pre_tokenizers::recognize(tokenizer), Ok)?);
            let merges = merges(model)?.into_iter().map(|(left, right)| format!("{left} {right}"));
            vocabulary.set("merges", Strings::from_iter(merges));
        }
        ModelType::SentencePieceBpe => sentence_piece(&mut vocabulary, model)?,
        ModelType::Unigram => unigram(&mut vocabulary, model)?,
        ModelType::WordPiece => word_piece(&mut vocabulary, model),
    }
    normalizers::describe(&mut vocabulary, tokenizer, model_type)?;
    Ok(vocabulary)
}

fn merges(model: &Json) -> Result<Vec<(&str, &str)>> {
    let split_pair = |merge| {
        Json::as_str(merge).map_or_else(|| merge[0].as_str().zip(merge[1].as_str()), |text| text.split_once(' '))
    };
    model["merges"]
        .as_array()
        .into_iter()
        .flatten()
        .map(|merge| split_pair(merge).with_context(|| format!("{merge} is not a merge")))
        .collect()
}

/// SentencePiece merges by the score of the result, so an earlier merge gives a higher score.
fn sentence_piece(vocabulary: &mut Vocabulary, model: &Json) -> Result<()> {
    let merges = merges(model)?;
    let ranks: HashMap<String, usize> =
        merges.iter().enumerate().rev().map(|(rank, &(a, b))| ([a, b].concat(), rank)).collect();
    for token in vocabulary.tokens.values_mut() {
        token.score = -(ranks.get(&token.text).copied().unwrap_or(merges.len()) as f32);
        if is_byte_token(&token.text) {
            token.kind = kind::BYTE;
        }
    }
    vocabulary.model = "llama";
    Ok(())
}

fn is_byte_token(text: &str) -> bool {
    text.len() == 6 && text.starts_with("<0x") && text.ends_with('>')
}

fn unigram(vocabulary: &mut Vocabulary, model: &Json) -> Result<()> {
    for (id, entry) in model["vocab"].as_array().into_iter().flatten().enumerate() {
        let (text, score) =
            entry[0].as_str().zip(entry[1].as_f64()).with_context(|| format!("{entry} is not a piece with a score"))?;
        let kind = if model["unk_id"] == id {
            kind::UNKNOWN
        } else if model["byte_fallback"] == true && is_byte_token(text) {
            kind::BYTE
        } else {
            kind::NORMAL
        };
        vocabulary.tokens.insert(id, Token { text: text.into(), score: score as f32, kind });
    }
    vocabulary.set_unigram();
    Ok(())
}

/// GGUF marks the pieces that start a word with `▁`, where WordPiece marks continuations with a prefix such as `##`.
fn word_piece(vocabulary: &mut Vocabulary, model: &Json) {
    let prefix = model["continuing_subword_prefix"].as_str().unwrap_or_default();
    for Token { text, .. } in vocabulary.tokens.values_mut() {
        *text = text.strip_prefix(prefix).map_or_else(|| format!("▁{text}"), str::to_owned);
    }
    vocabulary.model = "bert";
}
