//! The ids of the special tokens, and whether BOS, EOS and SEP are added to a text.

use anyhow::{Result, bail, ensure};
use serde_json::Value as Json;

use super::original::Added;
use super::{Vocabulary, kind};
use crate::convert::Unsupported;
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

/// The one token that is added at this end of each text, if any.
fn single(vocabulary: &Vocabulary, ids: &[u32], end: &str) -> Result<Option<u32>> {
    let [id] = *ids else {
        ensure!(ids.is_empty(), Unsupported(format!("tokenizer.json adds {} tokens {end} every text", ids.len())));
        return Ok(None);
    };
    if id as usize >= vocabulary.tokens.len() {
        bail!("the tokenizer adds the token {id} to every text, but the weights have no row for it");
    }
    Ok(Some(id))
}

/// `added` is what the post-processor adds, if it has a say. That holds whatever `settings`, which is
/// tokenizer_config.json, says.
pub fn describe(vocabulary: &mut Vocabulary, config: &Config, added: Option<&Added>, settings: &Json) -> Result<()> {
    let nothing = Added::default();
    let Added { before, after, between, .. } = added.unwrap_or(&nothing);
    let first = single(vocabulary, before, "before")?;
    let last = single(vocabulary, after, "after")?;
    for &(role, names) in ROLES {
        let by_tokenizer = match role {
            "bos" => first,
            "eos" => last,
            "seperator" if vocabulary.model == "bert" => last,
            "seperator" if last.is_some() => between.last().copied(),
            "unknown" => vocabulary.find(|token| token.kind == kind::UNKNOWN).or(vocabulary.unknown),
            _ => None,
        };
        let named = names
            .iter()
            .map(|name| &settings[format!("{name}_token")])
            .find_map(|it| it.as_str().or(it["content"].as_str()));
        let by_settings = named.and_then(|text| vocabulary.find(|token| token.text == text));
        let by_config = config.ids(&format!("{}_token_id", names[0]))?.and_then(|ids| ids.first().copied());
        let by_config = by_config.filter(|&id| (id as usize) < vocabulary.tokens.len());
        vocabulary.set_if_given(&format!("{role}_token_id"), by_tokenizer.or(by_settings).or(by_config));
        if role == "eos" && by_tokenizer.is_some() && by_settings != by_tokenizer {
            vocabulary.set_if_given("eot_token_id", by_settings);
        }
    }
    for (key, token) in [("add_bos_token", first), ("add_eos_token", last)] {
        vocabulary.set_if_given(key, added.map(|_| token.is_some()).or(settings[key].as_bool()));
    }
    // Programs put EOS after the first text of a pair, and then SEP if this is set.
    vocabulary.set("add_sep_token", last.is_some() && between.len() == 2);
    vocabulary.set_if_given("clean_spaces", settings["clean_up_tokenization_spaces"].as_bool());
    Ok(())
}
