//! A tokenizer's files as GGUF's `tokenizer.*` keys.

mod pre_tokenizers;
mod sentence_piece;
mod special_tokens;
mod tokenizer_json;

use std::collections::BTreeMap;

use anyhow::{Context, Result, bail, ensure};
use ggml_gguf::{Header, Strings, Value};
use serde_json::Value as Json;

use super::config::Config;
use super::folder::Folder;

/// No model has more tokens, and a damaged file should not fill the memory.
const MAX_TOKENS: usize = 1 << 24;

/// The values of `tokenizer.ggml.token_type`, which are SentencePiece's.
mod kind {
    pub const NORMAL: i32 = 1;
    pub const UNKNOWN: i32 = 2;
    pub const CONTROL: i32 = 3;
    pub const USER_DEFINED: i32 = 4;
    pub const UNUSED: i32 = 5;
    pub const BYTE: i32 = 6;
}

struct Token {
    text: String,
    score: f32,
    kind: i32,
}

#[derive(Default)]
struct Vocabulary {
    /// The value of `tokenizer.ggml.model`.
    model: &'static str,
    tokens: BTreeMap<usize, Token>,
    /// Without `tokenizer.ggml.`. A later value replaces an earlier one.
    keys: Vec<(String, Value)>,
}

impl Vocabulary {
    fn set(&mut self, key: &str, value: impl Into<Value>) {
        self.keys.push((key.into(), value.into()));
    }

    fn set_if_given(&mut self, key: &str, value: Option<impl Into<Value>>) {
        self.keys.extend(value.map(|value| (key.into(), value.into())));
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
        } else {
            Token { text: text.replace('▁', " "), score, kind: kind::USER_DEFINED }
        };
        self.tokens.insert(id, token);
    }

    /// Transformers has kept added tokens in added_tokens.json, in tokenizer_config.json and in tokenizer.json.
    fn add_listed(&mut self, folder: &Folder, tokenizer: &Json, settings: &Json) -> Result<()> {
        let oldest = folder.json("added_tokens.json")?;
        for (text, id) in oldest.as_object().into_iter().flatten() {
            self.add(id.as_u64().context("added_tokens.json: an id is not a number")? as usize, text, false);
        }
        let by_id = settings["added_tokens_decoder"].as_object().into_iter().flatten();
        let listed = tokenizer["added_tokens"].as_array().into_iter().flatten();
        for (id, token) in by_id.map(|(id, it)| (id.parse().ok(), it)).chain(listed.map(|it| (it["id"].as_u64(), it))) {
            let (id, text) = id.zip(token["content"].as_str()).context("an added token lacks its id or content")?;
            self.add(id as usize, text, token["special"] == true);
        }
        Ok(())
    }

    /// Pads the vocabulary to the rows of the token embedding, and drops the added tokens that have no row.
    fn resize(&mut self, len: usize) -> Result<()> {
        ensure!(len <= MAX_TOKENS, "a vocabulary cannot have {len} tokens");
        let beyond = self.tokens.split_off(&len);
        let n_ordinary = beyond.values().filter(|token| token.kind == kind::NORMAL).count();
        ensure!(
            n_ordinary == 0,
            "the tokenizer has {n_ordinary} tokens beyond the {len} that the weights have rows for"
        );
        if let Some(first) = beyond.values().next() {
            eprintln!(
                "left out {} added tokens that the weights have no row for, from '{}' on",
                beyond.len(),
                first.text
            );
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

    fn write(mut self, header: &mut Header) -> Result<()> {
        let tokens: Vec<_> = std::mem::take(&mut self.tokens).into_values().collect();
        self.set("model", self.model);
        self.set("tokens", Strings::from_iter(tokens.iter().map(|token| &token.text)));
        self.set("token_type", Vec::from_iter(tokens.iter().map(|token| token.kind)));
        if matches!(self.model, "llama" | "t5") {
            self.set("scores", Vec::from_iter(tokens.iter().map(|token| token.score)));
        }
        for (key, value) in self.keys {
            header.set(format!("tokenizer.ggml.{key}"), value)?;
        }
        Ok(())
    }
}

/// The contents of a model's tokenizer files.
pub struct Tokenizer {
    vocabulary: Vocabulary,
    /// tokenizer.json
    definition: Json,
    /// tokenizer_config.json
    settings: Json,
    chat_templates: Vec<(String, Value)>,
}

impl Tokenizer {
    pub fn read(folder: &Folder, pre_tokenizer: Option<&str>) -> Result<Self> {
        let tokenizer = folder.json("tokenizer.json")?;
        let settings = folder.json("tokenizer_config.json")?;
        // Llama 3's tokenizer.model is not SentencePiece's, so tokenizer.json says whether to look for one.
        let is_sentence_piece = tokenizer.is_null()
            || tokenizer["model"]["byte_fallback"] == true
            || tokenizer["model"]["vocab"].is_array();
        let mut original = None;
        for name in ["tokenizer.model", "spiece.model"] {
            if is_sentence_piece && original.is_none() {
                original = folder.bytes(name)?.map(|bytes| {
                    sentence_piece::read(&bytes).with_context(|| format!("{name} is not a SentencePiece model"))
                });
            }
        }
        let mut vocabulary = match original {
            Some(vocabulary) => vocabulary?,
            None if tokenizer.is_null() => bail!("{}", folder.missing("tokenizer.json or tokenizer.model")),
            None => tokenizer_json::read(&tokenizer, pre_tokenizer).context("tokenizer.json")?,
        };
        vocabulary.add_listed(folder, &tokenizer, &settings)?;
        let chat_templates = chat_templates(folder, &settings)?;
        Ok(Self { vocabulary, definition: tokenizer, settings, chat_templates })
    }

    /// Writes the tokenizer's metadata, for a token embedding of `n_vocab` rows.
    pub fn describe(mut self, config: &Config, n_vocab: usize, header: &mut Header) -> Result<()> {
        self.vocabulary.resize(n_vocab)?;
        special_tokens::describe(&mut self.vocabulary, config, &self.definition, &self.settings)?;
        self.vocabulary.write(header)?;
        for (key, value) in self.chat_templates {
            header.set(key, value)?;
        }
        llama_tokenizer::Vocab::load(&|key| header.get(key)).context("the converted tokenizer does not load")?;
        Ok(())
    }
}

fn chat_templates(folder: &Folder, settings: &Json) -> Result<Vec<(String, Value)>> {
    const KEY: &str = "tokenizer.chat_template";
    if let Some(template) = folder.text("chat_template.jinja")?.as_deref().or(settings["chat_template"].as_str()) {
        return Ok(vec![(KEY.into(), template.into())]);
    }
    let mut keys = Vec::new();
    let mut names = Strings::default();
    for entry in settings["chat_template"].as_array().into_iter().flatten() {
        let named = entry["name"].as_str().zip(entry["template"].as_str());
        match named.context("tokenizer_config.json: a chat template lacks its name or text")? {
            ("default", template) => keys.push((KEY.into(), template.into())),
            (name, template) => {
                let name = name.replace(|c: char| !c.is_ascii_alphanumeric(), "_");
                keys.push((format!("{KEY}.{name}"), template.into()));
                names.push(name);
            }
        }
    }
    if !names.is_empty() {
        keys.push((format!("{KEY}s"), names.into()));
    }
    Ok(keys)
}
