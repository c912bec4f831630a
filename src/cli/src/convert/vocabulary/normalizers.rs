//! What tokenizer.json does to a text before its model runs: each step is written as a key, or refused.

use anyhow::{Error, Result};
use base64::Engine;
use ggml_gguf::Strings;
use serde_json::Value as Json;

use super::Vocabulary;
use super::tokenizer_json::{ModelType, steps};
use crate::convert::Unsupported;

const ESCAPED_SPACE: &str = "\u{2581}";

fn unsupported(stage: &str, step: &Json) -> Error {
    let mut step = step.clone();
    if let Some(fields) = step.as_object_mut() {
        fields.remove("precompiled_charsmap");
    }
    Unsupported(format!("the {stage} {step} is not supported")).into()
}

#[derive(Default)]
struct Normalization<'a> {
    /// The steps that only Guanaco's libllama takes.
    own_steps: Vec<&'a str>,
    adds_space_prefix: bool,
    collapses_spaces: bool,
    lowercase: bool,
    strips_accents: bool,
}

pub fn describe(vocabulary: &mut Vocabulary, tokenizer: &Json, model_type: ModelType) -> Result<()> {
    use ModelType::*;
    let mut found = Normalization::default();
    for step in steps(&tokenizer["normalizer"]) {
        let pattern = step["pattern"]["String"].as_str().or(step["pattern"]["Regex"].as_str());
        let replacement = pattern.zip(step["content"].as_str());
        match (step["type"].as_str().unwrap_or_default(), model_type) {
            ("BertNormalizer", WordPiece) if step["handle_chinese_chars"] != false => {
                found.lowercase |= step["lowercase"] == true;
                found.strips_accents |= step["strip_accents"].as_bool().unwrap_or(step["lowercase"] == true);
            }
            ("Lowercase", WordPiece) => found.lowercase = true,
            ("StripAccents", WordPiece) => found.strips_accents = true,
            ("NFD", WordPiece) => {}
            (name @ ("NFC" | "NFKC" | "Lowercase"), _) => found.own_steps.push(name),
            ("Precompiled", Unigram) => {
                let map =
                    base64::prelude::BASE64_STANDARD.decode(step["precompiled_charsmap"].as_str().unwrap_or(""))?;
                vocabulary.set_if_given("precompiled_charsmap", Some(map).filter(|map| !map.is_empty()));
            }
            ("Strip", Unigram) => {}
            ("Prepend", Unigram | SentencePieceBpe) if step["prepend"] == ESCAPED_SPACE => {
                found.adds_space_prefix = true
            }
            ("Replace", Unigram | SentencePieceBpe) => match replacement {
                Some((" ", ESCAPED_SPACE)) => {}
                Some(("^" | r"(?<!\n)^" | "(?<!\n)^", ESCAPED_SPACE)) => found.adds_space_prefix = true,
                Some((" {2,}", " " | ESCAPED_SPACE)) if model_type == Unigram => found.collapses_spaces = true,
                _ => return Err(unsupported("normalizer", step)),
            },
            _ => return Err(unsupported("normalizer", step)),
        }
    }

    for (index, step) in steps(&tokenizer["pre_tokenizer"]).into_iter().enumerate() {
        match (step["type"].as_str().unwrap_or_default(), model_type) {
            // After another pre-tokenizer, it would put a space before each of that one's words.
            ("ByteLevel", ByteLevelBpe) if step["add_prefix_space"] == true => match index {
                0 => found.own_steps.push("PrefixSpace"),
                _ => return Err(unsupported("pre-tokenizer", step)),
            },
            // The name of the pre-tokenizer stands for these.
            (_, ByteLevelBpe) => {}
            ("BertPreTokenizer", WordPiece) => {}
            ("Metaspace", Unigram | SentencePieceBpe) if step["replacement"] == ESCAPED_SPACE => {
                let scheme = &step["prepend_scheme"];
                if scheme != "never" && step["add_prefix_space"] != false && !found.adds_space_prefix {
                    found.adds_space_prefix = true;
                    // SPM's own prefix also goes before a space, and after each special token.
                    if vocabulary.model == "llama" && !found.collapses_spaces {
                        found.own_steps.push(if scheme == "first" { "FirstPrefixSpace" } else { "PrefixSpace" });
                    }
                }
            }
            ("WhitespaceSplit", Unigram) => found.collapses_spaces = true,
            // These split where no token spans, which the comparison of the tokens shows.
            ("Digits", Unigram | SentencePieceBpe) => {}
            ("Split", Unigram | SentencePieceBpe) if step["pattern"]["String"] == " " => {}
            _ => return Err(unsupported("pre-tokenizer", step)),
        }
    }

    match model_type {
        ByteLevelBpe => {}
        SentencePieceBpe | Unigram => {
            vocabulary.set("add_space_prefix", found.adds_space_prefix);
            vocabulary.set("remove_extra_whitespaces", found.collapses_spaces);
        }
        WordPiece => {
            vocabulary.set("normalizer.lowercase", found.lowercase);
            vocabulary.set("normalizer.strip_accents", found.strips_accents);
            found.own_steps.extend(found.strips_accents.then_some("StripAccents"));
        }
    }
    if !found.own_steps.is_empty() {
        vocabulary.set("guanaco.normalizers", Strings::from_iter(&found.own_steps));
    }
    for step in found.own_steps {
        vocabulary.only_in_guanaco.push(match step {
            "NFKC" | "Lowercase" => format!("the normalizer {step}"),
            "PrefixSpace" if model_type == ByteLevelBpe => "add_prefix_space".into(),
            "FirstPrefixSpace" => "prepend_scheme = first".into(),
            // The others matter only in unusual text.
            _ => continue,
        });
    }
    Ok(())
}
