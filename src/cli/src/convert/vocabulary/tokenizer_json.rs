//! tokenizer.json, the file of Hugging Face's Tokenizers.

use std::collections::HashMap;

use anyhow::{Context, Result, bail};
use base64::Engine;
use ggml_gguf::Strings;
use serde_json::Value as Json;

use super::{Token, Vocabulary, kind, pre_tokenizers};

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

pub fn read(tokenizer: &Json, pre_tokenizer: Option<&str>) -> Result<Vocabulary> {
    let model = &tokenizer["model"];
    let mut vocabulary = Vocabulary::default();
    vocabulary.set("pre", "default");
    for (text, id) in model["vocab"].as_object().into_iter().flatten() {
        let id = id.as_u64().with_context(|| format!("the id of '{text}' is not a number"))?;
        vocabulary.tokens.insert(id as usize, Token { text: text.clone(), score: 0.0, kind: kind::NORMAL });
    }
    // Old files do not name the model's type.
    if model["merges"].is_array() && model["byte_fallback"] == true {
        sentence_piece(&mut vocabulary, tokenizer)?;
    } else if model["merges"].is_array() {
        vocabulary.model = "gpt2";
        vocabulary.set("pre", pre_tokenizer.map_or_else(|| pre_tokenizers::recognize(tokenizer), Ok)?);
        vocabulary
            .set("merges", Strings::from_iter(merges(model)?.iter().map(|(left, right)| format!("{left} {right}"))));
    } else if model["vocab"].is_array() {
        unigram(&mut vocabulary, tokenizer)?;
    } else if let Some(prefix) = model["continuing_subword_prefix"].as_str() {
        word_piece(&mut vocabulary, tokenizer, prefix);
    } else {
        bail!("a model of type {} is not supported", model["type"]);
    }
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

fn adds_space_prefix(tokenizer: &Json) -> bool {
    let prepends = |it: &Json| it["prepend_scheme"] != "never" && it["add_prefix_space"] != false;
    step(&tokenizer["pre_tokenizer"], "Metaspace").is_some_and(prepends)
        || step(&tokenizer["normalizer"], "Prepend").is_some()
}

/// SentencePiece merges by the score of the result, so an earlier merge gives a higher score.
fn sentence_piece(vocabulary: &mut Vocabulary, tokenizer: &Json) -> Result<()> {
    let merges = merges(&tokenizer["model"])?;
    let ranks: HashMap<String, usize> =
        merges.iter().enumerate().rev().map(|(rank, &(a, b))| ([a, b].concat(), rank)).collect();
    for token in vocabulary.tokens.values_mut() {
        token.score = -(ranks.get(&token.text).copied().unwrap_or(merges.len()) as f32);
        if is_byte_token(&token.text) {
            token.kind = kind::BYTE;
        }
    }
    vocabulary.model = "llama";
    vocabulary.set("add_space_prefix", adds_space_prefix(tokenizer));
    Ok(())
}

fn is_byte_token(text: &str) -> bool {
    text.len() == 6 && text.starts_with("<0x") && text.ends_with('>')
}

fn unigram(vocabulary: &mut Vocabulary, tokenizer: &Json) -> Result<()> {
    let model = &tokenizer["model"];
    let normalizer = &tokenizer["normalizer"];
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
    if let Some(map) = step(normalizer, "Precompiled").and_then(|step| step["precompiled_charsmap"].as_str()) {
        vocabulary.set("precompiled_charsmap", base64::prelude::BASE64_STANDARD.decode(map)?);
    }
    let collapses =
        step(normalizer, "Replace").is_some() || step(&tokenizer["pre_tokenizer"], "WhitespaceSplit").is_some();
    vocabulary.model = "t5";
    vocabulary.set("add_space_prefix", adds_space_prefix(tokenizer));
    vocabulary.set("remove_extra_whitespaces", collapses);
    Ok(())
}

/// GGUF marks the pieces that start a word with `▁`, where WordPiece marks continuations with a prefix such as `##`.
fn word_piece(vocabulary: &mut Vocabulary, tokenizer: &Json, prefix: &str) {
    for Token { text, .. } in vocabulary.tokens.values_mut() {
        *text = text.strip_prefix(prefix).map_or_else(|| format!("▁{text}"), str::to_owned);
    }
    vocabulary.model = "bert";
    let normalizer = step(&tokenizer["normalizer"], "BertNormalizer").unwrap_or(&Json::Null);
    vocabulary.set(
        "normalizer.lowercase",
        normalizer["lowercase"] == true || step(&tokenizer["normalizer"], "Lowercase").is_some(),
    );
    vocabulary.set_if_given("normalizer.strip_accents", normalizer["strip_accents"].as_bool());
}
