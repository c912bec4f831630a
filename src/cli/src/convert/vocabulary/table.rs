//! A vocabulary as GGUF holds it: a table of tokens, and the keys that go with it.

use std::collections::BTreeMap;

use anyhow::{Context, Result, ensure};
use ggml_gguf::{Header, Strings, Value};
use serde_json::Value as Json;

use crate::output::note;

/// No model has more tokens, and a damaged file should not fill the memory.
const MAX_TOKENS: usize = 1 << 24;

/// The values of `tokenizer.ggml.token_type`, which are SentencePiece's.
pub mod kind {
    pub const NORMAL: i32 = 1;
    pub const UNKNOWN: i32 = 2;
    pub const CONTROL: i32 = 3;
    pub const USER_DEFINED: i32 = 4;
    pub const UNUSED: i32 = 5;
    pub const BYTE: i32 = 6;
}

pub struct Token {
    pub text: String,
    pub score: f32,
    pub kind: i32,
}

#[derive(Default)]
pub struct Vocabulary {
    /// The value of `tokenizer.ggml.model`.
    pub model: &'static str,
    pub tokens: BTreeMap<usize, Token>,
    /// Without `tokenizer.ggml.`. A later value replaces an earlier one.
    keys: Vec<(String, Value)>,
    /// The token that the tokenizer's model names as UNK.
    pub unknown: Option<u32>,
    /// The settings that are written as keys which llama.cpp's own libllama does not read.
    pub only_in_guanaco: Vec<String>,
    /// The added tokens that the weights have no row for.
    left_out: Vec<String>,
}

impl Vocabulary {
    pub fn set(&mut self, key: &str, value: impl Into<Value>) {
        self.keys.push((key.into(), value.into()));
    }

    pub fn set_if_given(&mut self, key: &str, value: Option<impl Into<Value>>) {
        self.keys.extend(value.map(|value| (key.into(), value.into())));
    }

    pub fn get(&self, key: &str) -> Option<&Value> {
        self.keys.iter().rfind(|(its, _)| its == key).map(|(_, value)| value)
    }

    pub fn find(&self, is_wanted: impl Fn(&Token) -> bool) -> Option<u32> {
        self.tokens.iter().find(|(_, token)| is_wanted(token)).map(|(&id, _)| id as u32)
    }

    /// llama.cpp's unigram tokenizer has no byte fallback, and would turn each newline into UNK. Its SPM has.
    pub fn set_unigram(&mut self) {
        if self.find(|token| token.kind == kind::BYTE).is_some() {
            self.model = "llama";
            self.set("guanaco.unigram", true);
            self.only_in_guanaco.push("the unigram model's segmentation".into());
        } else {
            self.model = "t5";
        }
    }

    /// Adds an added token: one that is matched in the text before the tokenizer's model runs.
    fn add(&mut self, id: usize, text: &str, is_special: bool) {
        let is_kept = |old: &Token| old.text == text && matches!(old.kind, kind::CONTROL | kind::UNKNOWN | kind::BYTE);
        if self.tokens.get(&id).is_some_and(is_kept) {
            return;
        }
        // Many models do not mark their control tokens as special.
        let delimiters = [("<|", "|>"), ("<｜", "｜>"), ("<unused", ">")];
        let looks_special = delimiters.iter().any(|(start, end)| text.starts_with(start) && text.ends_with(end))
            || ["<pad>", "<mask>", "<2mass>", "[@BOS@]"].contains(&text);
        let score = -1000.0;
        let token = if is_special || looks_special {
            Token { text: text.into(), score, kind: kind::CONTROL }
        } else if matches!(self.model, "gpt2" | "bert") {
            Token { text: text.into(), score, kind: kind::USER_DEFINED }
        } else {
            Token { text: text.replace('▁', " "), score, kind: kind::USER_DEFINED }
        };
        self.tokens.insert(id, token);
    }

    /// Transformers has kept added tokens in added_tokens.json, in tokenizer_config.json and in tokenizer.json.
    pub fn add_listed(&mut self, oldest: &Json, settings: &Json, tokenizer: &Json) -> Result<()> {
        for (text, id) in oldest.as_object().into_iter().flatten() {
            self.add(id.as_u64().context("added_tokens.json: an id is not a number")? as usize, text, false);
        }
        let by_id = settings["added_tokens_decoder"].as_object().into_iter().flatten();
        let listed = tokenizer["added_tokens"].as_array().into_iter().flatten();
        let mut described = BTreeMap::new();
        for (id, token) in by_id.map(|(id, it)| (id.parse().ok(), it)).chain(listed.map(|it| (it["id"].as_u64(), it))) {
            let (id, text) = id.zip(token["content"].as_str()).context("an added token lacks its id or content")?;
            self.add(id as usize, text, token["special"] == true);
            described.insert(id, token);
        }
        if !described.is_empty() {
            for side in ["lstrip", "rstrip"] {
                let ids = described.iter().filter(|(_, token)| token[side] == true).map(|(&id, _)| id as i32);
                self.set(&format!("guanaco.{side}_token_ids"), Vec::from_iter(ids));
            }
        }
        Ok(())
    }

    /// Pads the vocabulary to the rows of the token embedding, and drops the added tokens that have no row.
    pub fn resize(&mut self, len: usize) -> Result<()> {
        ensure!(len <= MAX_TOKENS, "a vocabulary cannot have {len} tokens");
        let beyond = self.tokens.split_off(&len);
        let n_ordinary = beyond.values().filter(|token| token.kind == kind::NORMAL).count();
        ensure!(
            n_ordinary == 0,
            "the tokenizer has {n_ordinary} tokens beyond the {len} that the weights have rows for"
        );
        self.left_out = beyond.into_values().map(|token| token.text).collect();
        for key in ["guanaco.lstrip_token_ids", "guanaco.rstrip_token_ids"] {
            let ids = self.get(key).and_then(Value::as_slice::<i32>);
            let kept = ids.map(|ids| Vec::from_iter(ids.iter().copied().filter(|&id| (id as usize) < len)));
            self.set_if_given(key, kept);
        }
        for id in 0..len {
            self.tokens.entry(id).or_insert_with(|| Token {
                text: format!("[PAD{id}]"),
                score: -10_000.0,
                kind: kind::UNUSED,
            });
        }
        Ok(())
    }

    /// Says what is lost of the tokenizer, here or in llama.cpp.
    pub fn report(&self) {
        if let Some(first) = self.left_out.first() {
            note!("left out {} added tokens that the weights have no row for, from '{first}' on", self.left_out.len());
        }
        if !self.only_in_guanaco.is_empty() {
            let settings = self.only_in_guanaco.join(" and ");
            note!("llama.cpp's own libllama ignores {settings}, and will give other tokens than Guanaco's");
        }
    }

    pub fn write(&mut self, header: &mut Header) -> Result<()> {
        let tokens: Vec<_> = std::mem::take(&mut self.tokens).into_values().collect();
        self.set("model", self.model);
        self.set("tokens", Strings::from_iter(tokens.iter().map(|token| &token.text)));
        self.set("token_type", Vec::from_iter(tokens.iter().map(|token| token.kind)));
        if matches!(self.model, "llama" | "t5") {
            self.set("scores", Vec::from_iter(tokens.iter().map(|token| token.score)));
        }
        for (key, value) in self.keys.drain(..) {
            header.set(format!("tokenizer.ggml.{key}"), value)?;
        }
        Ok(())
    }
}
