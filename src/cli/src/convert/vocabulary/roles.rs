//! Which tokens begin and end a text, and whether they are added.

use anyhow::{Result, bail};
use serde_json::Value as Json;

use super::Vocabulary;
use super::fast::step;
use crate::convert::config::Config;

/// GGUF's name for a role, and the names that Transformers may have for it.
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
    // The post-processor is what really frames a text, whatever the settings say.
    let frame = step(&tokenizer["post_processor"], "TemplateProcessing").and_then(|step| step["single"].as_array());
    let framing = |role| {
        let item = frame.and_then(|items| if role == "bos" { items.first() } else { items.last() });
        item.filter(|_| matches!(role, "bos" | "eos"))?["SpecialToken"]["id"].as_str()
    };
    for &(role, names) in ROLES {
        let named = names
            .iter()
            .map(|name| &settings[format!("{name}_token")])
            .find_map(|it| it.as_str().or(it["content"].as_str()));
        if let Some(text) = framing(role).filter(|text| find(vocabulary, text).is_none()) {
            bail!("the tokenizer adds '{text}' to every text, but the weights have no row for it");
        }
        let [framing, named] = [framing(role), named].map(|text| find(vocabulary, text?));
        let numbered = config.get(&format!("{0}_token_id/0|{0}_token_id", names[0])).and_then(Json::as_u64);
        let numbered = numbered.filter(|&id| id < vocabulary.tokens.len() as u64).map(|id| id as u32);
        vocabulary.set_if_given(&format!("{role}_token_id"), framing.or(named).or(numbered));
        if role == "eos" && framing.is_some() && named != framing {
            vocabulary.set_if_given("eot_token_id", named);
        }
    }
    for role in ["bos", "eos"] {
        let key = format!("add_{role}_token");
        let never = (vocabulary.model == "gpt2").then_some(false);
        vocabulary.set_if_given(&key, frame.map(|_| framing(role).is_some()).or(settings[&key].as_bool()).or(never));
    }
    if vocabulary.model == "bert" {
        // The separator that ends the first text of a pair is the one between them.
        vocabulary.set("add_sep_token", false);
    }
    if vocabulary.model == "llama" {
        vocabulary.set_if_given("add_space_prefix", settings["add_prefix_space"].as_bool());
    }
    vocabulary.set_if_given("clean_spaces", settings["clean_up_tokenization_spaces"].as_bool());
    Ok(())
}
