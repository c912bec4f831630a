//! The ids of the special tokens, and whether BOS and EOS are added to a text.

use anyhow::{Result, bail};
use serde_json::Value as Json;

use super::Vocabulary;
use super::tokenizer_json::step;
use crate::convert::config::Config;

/// GGUF's name for a special token, and the names that Transformers may have for it.
const ROLES: &[(&str, &[&str])] = &[
    ("bos", &["bos", "cls"]),
    ("eos", &["eos", "sep"]),
    ("unknown", &["unk"]),
    ("seperator", &["sep"]),
    ("padding", &["pad"]),
    ("mask", &["mask"]),
];

pub fn describe(vocabulary: &mut Vocabulary, config: &Config, tokenizer: &Json, settings: &Json) -> Result<()> {
    let find = |vocabulary: &Vocabulary, text: &str| {
        vocabulary.tokens.iter().find(|(_, it)| it.text == text).map(|(&id, _)| id as u32)
    };
    // The post-processor's template is what really adds BOS and EOS, whatever tokenizer_config.json says.
    let template = step(&tokenizer["post_processor"], "TemplateProcessing").and_then(|step| step["single"].as_array());
    let template_token = |role| {
        let item = match role {
            "bos" => template?.first()?,
            "eos" => template?.last()?,
            _ => return None,
        };
        item["SpecialToken"]["id"].as_str()
    };
    for &(role, names) in ROLES {
        let named = names
            .iter()
            .map(|name| &settings[format!("{name}_token")])
            .find_map(|it| it.as_str().or(it["content"].as_str()));
        if let Some(text) = template_token(role).filter(|text| find(vocabulary, text).is_none()) {
            bail!("the tokenizer adds '{text}' to every text, but the weights have no row for it");
        }
        let from_template = template_token(role).and_then(|text| find(vocabulary, text));
        let from_settings = named.and_then(|text| find(vocabulary, text));
        let from_config = config.get(&format!("{0}_token_id/0|{0}_token_id", names[0])).and_then(Json::as_u64);
        let from_config = from_config.filter(|&id| id < vocabulary.tokens.len() as u64).map(|id| id as u32);
        vocabulary.set_if_given(&format!("{role}_token_id"), from_template.or(from_settings).or(from_config));
        if role == "eos" && from_template.is_some() && from_settings != from_template {
            vocabulary.set_if_given("eot_token_id", from_settings);
        }
    }
    for role in ["bos", "eos"] {
        let key = format!("add_{role}_token");
        let default = (vocabulary.model == "gpt2").then_some(false);
        vocabulary.set_if_given(
            &key,
            template.map(|_| template_token(role).is_some()).or(settings[&key].as_bool()).or(default),
        );
    }
    if vocabulary.model == "bert" {
        // The SEP that ends the first text of a pair already separates the two.
        vocabulary.set("add_sep_token", false);
    }
    if vocabulary.model == "llama" {
        vocabulary.set_if_given("add_space_prefix", settings["add_prefix_space"].as_bool());
    }
    vocabulary.set_if_given("clean_spaces", settings["clean_up_tokenization_spaces"].as_bool());
    Ok(())
}
