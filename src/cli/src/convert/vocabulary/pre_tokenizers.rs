//! Finds `tokenizer.ggml.pre` from the pre-tokenizer's regexes, so that a fine-tune with new tokens is recognised too.

use anyhow::{Result, bail};
use serde_json::Value as Json;

use super::tokenizer_json::steps;
use crate::convert::Unsupported;

const GPT2: &str = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+";
const EACH_DIGIT: &str = r"\p{N}";
const THREE_DIGITS: &str = r"\p{N}{1,3}";

/// Parts that recur in the regexes below.
const ABBREVIATIONS: &[(&str, &str)] = &[
    ("CONTRACTION", r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"),
    ("LEAD", r"[^\r\n\p{L}\p{N}]?"),
    ("UPPER", r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]"),
    ("LOWER", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"),
    ("SIGNS", r" ?[^\s\p{L}\p{N}]+"),
    ("SPACES", r"\s*[\r\n]+|\s+(?!\S)|\s+"),
];

/// The regexes in the order that they split, the pre-tokenizer's name, and its name under `ignore_merges`.
const KNOWN: &[(&[&str], &str, Option<&str>)] = &[
    (&[GPT2], "gpt-2", None),
    (&[EACH_DIGIT, GPT2], "smollm", None),
    (&[r"CONTRACTION|LEAD\p{L}+|\p{N}{1,3}|SIGNS[\r\n]*|SPACES"], "dbrx", Some("llama-bpe")),
    (&[r"CONTRACTION|LEAD\p{L}+|\p{N}|SIGNS[\r\n]*|SPACES"], "qwen2", None),
    (&[r"CONTRACTION|LEAD[\p{L}\p{M}]+|\p{N}| ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*|SPACES"], "qwen35", None),
    (&[r"LEADUPPER*LOWER+|LEADUPPER+LOWER*|\p{N}|SIGNS[\r\n/]*|SPACES"], "tekken", None),
    (
        &[r"LEADUPPER*LOWER+CONTRACTION?|LEADUPPER+LOWER*CONTRACTION?|\p{N}{1,3}|SIGNS[\r\n/]*|SPACES"],
        "gpt-4o",
        Some("granite-embed-multi-97m"),
    ),
    (&[THREE_DIGITS, r"CONTRACTION|LEAD\p{L}+|\p{N}+|SIGNS[\r\n]*|SPACES"], "minicpm5", None),
    (&[r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", "[一-龥ࠀ-一가-\u{D7FF}]+", EACH_DIGIT], "deepseek-coder", None),
    (&[r" ?[^(\s|[.,!?…。，、।۔،])]+"], "bloom", None),
];

/// The regex that one step splits by, if it splits.
fn regex_of(step: &Json) -> Option<String> {
    match (step["type"].as_str(), step["pattern"]["Regex"].as_str()) {
        (Some("ByteLevel"), _) => (step["use_regex"] != false).then(|| GPT2.into()),
        (Some("Digits"), _) if step["individual_digits"] == true => Some(EACH_DIGIT.into()),
        (Some("Split"), Some(regex)) => Some(regex.replace('\r', r"\r").replace('\n', r"\n")),
        _ => Some(step.to_string()),
    }
}

pub fn recognize(tokenizer: &Json) -> Result<&'static str> {
    let found: Vec<String> = steps(&tokenizer["pre_tokenizer"]).into_iter().filter_map(regex_of).collect();
    let expand =
        |short: &&str| ABBREVIATIONS.iter().fold(short.to_string(), |text, (name, part)| text.replace(name, part));
    let known = KNOWN.iter().find(|(regexes, ..)| regexes.iter().map(expand).eq(found.iter().cloned()));
    let Some(&(_, name, ignore_merges_name)) = known else {
        let regexes = found.join(" then ");
        bail!(Unsupported(format!(
            "the pre-tokenizer is not known; name it with --pre-tokenizer. It splits by: {regexes}"
        )));
    };
    let ignores_merges = tokenizer["model"]["ignore_merges"] == true;
    Ok(if ignores_merges { ignore_merges_name.unwrap_or(name) } else { name })
}
