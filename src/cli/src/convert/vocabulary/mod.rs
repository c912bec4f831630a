//! A tokenizer's files as GGUF's `tokenizer.*` keys.

mod chat_templates;
mod check;
mod normalizers;
mod original;
mod pre_tokenizers;
mod sentence_piece;
mod special_tokens;
mod table;
mod tokenizer_json;

use anyhow::{Context, Result, bail, ensure};
use chat_templates::ChatTemplates;
use ggml_gguf::{Header, Value};
use llama_tokenizer::Vocab;
use original::{Added, Original};
use serde_json::Value as Json;
use table::{Token, Vocabulary, kind};
use tokenizer_json::ModelType;

use super::Unsupported;
use super::config::Config;
use super::folder::Folder;
use crate::output::note;

/// The contents of a model's tokenizer files.
pub struct Tokenizer {
    /// The ways to convert it, the best first.
    candidates: Vec<Vocabulary>,
    /// `None` without tokenizer.json.
    original: Option<Original>,
    /// What is added to each text, if the post-processor decides that.
    added: Option<Added>,
    /// tokenizer_config.json
    settings: Json,
    chat_templates: ChatTemplates,
}

fn read_object(folder: &Folder, name: &str) -> Result<Json> {
    let json = folder.json(name)?;
    ensure!(json.is_object() || json.is_null(), "{name} must hold a JSON object");
    Ok(json)
}

fn read_sentence_piece(folder: &Folder) -> Result<Option<Vocabulary>> {
    for name in ["tokenizer.model", "spiece.model"] {
        if let Some(bytes) = folder.bytes(name)? {
            let vocabulary = sentence_piece::read(&bytes);
            return vocabulary.map(Some).with_context(|| format!("{name} is not a SentencePiece model that converts"));
        }
    }
    Ok(None)
}

/// SentencePiece's file as the only one, which nothing can be held against.
fn sentence_piece_alone(folder: &Folder, settings: &Json) -> Result<Vocabulary> {
    let Some(mut vocabulary) = read_sentence_piece(folder)? else {
        bail!(Unsupported(folder.missing("tokenizer.json or tokenizer.model")));
    };
    vocabulary.set_if_given("add_space_prefix", settings["add_prefix_space"].as_bool());
    let normalizes = vocabulary.get("precompiled_charsmap").is_some()
        || vocabulary.get("remove_extra_whitespaces") == Some(&Value::Bool(true));
    if normalizes && vocabulary.model == "llama" && vocabulary.get("guanaco.unigram").is_none() {
        note!("libllama does not normalize text or remove extra spaces for a BPE model, as tokenizer.model asks");
    }
    Ok(vocabulary)
}

impl Tokenizer {
    pub fn read(folder: &Folder, pre_tokenizer: Option<&str>) -> Result<Self> {
        let mut definition = read_object(folder, "tokenizer.json")?;
        let mut settings = read_object(folder, "tokenizer_config.json")?;
        for (key, token) in read_object(folder, "special_tokens_map.json")?.as_object().into_iter().flatten() {
            if settings[key].is_null() {
                settings[key] = token.clone();
            }
        }

        let mut candidates = Vec::new();
        let mut original = None;
        let mut added = None;
        if definition.is_null() {
            candidates.push(sentence_piece_alone(folder, &settings)?);
        } else {
            let lowercase = folder.config("sentence_bert_config.json")?.flag("do_lower_case")? == Some(true);
            tokenizer_json::apply_settings(&mut definition, &settings, lowercase);
            let model_type = ModelType::of(&definition).context("tokenizer.json")?;
            // SentencePiece's file has the true scores of BPE tokens, which the order of the merges only approximates.
            if model_type == ModelType::SentencePieceBpe
                && let Some(mut vocabulary) = read_sentence_piece(folder)?
            {
                normalizers::describe(&mut vocabulary, &definition, model_type).context("tokenizer.json")?;
                candidates.push(vocabulary);
            }
            candidates.push(tokenizer_json::read(&definition, model_type, pre_tokenizer).context("tokenizer.json")?);

            let tokenizer = original.insert(Original::load(&definition).context("tokenizer.json")?);
            let by_post_processor = tokenizer.added_by_post_processor().context("tokenizer.json")?;
            let has_template = tokenizer_json::step(&definition["post_processor"], "TemplateProcessing").is_some();
            added = Some(by_post_processor).filter(|it| has_template || !it.before.is_empty() || !it.after.is_empty());
            for key in ["add_bos_token", "add_eos_token"] {
                settings[key] = (settings[key] == true).into();
            }
        }
        let oldest_added_tokens = read_object(folder, "added_tokens.json")?;
        for vocabulary in &mut candidates {
            vocabulary.add_listed(&oldest_added_tokens, &settings, &definition)?;
        }
        let chat_templates = ChatTemplates::read(folder, &settings)?;
        Ok(Self { candidates, original, added, settings, chat_templates })
    }

    /// Writes the tokenizer's metadata, for a token embedding of `n_vocab` rows. Returns the vocabulary that it makes.
    pub fn describe(mut self, config: &Config, n_vocab: usize, header: &mut Header) -> Result<Vocab> {
        self.chat_templates.write(header)?;
        let mut outcome = Err(anyhow::anyhow!("there is no tokenizer"));
        for vocabulary in std::mem::take(&mut self.candidates) {
            let mut trial = header.clone();
            outcome = self.write_and_check(vocabulary, config, n_vocab, &mut trial);
            if outcome.is_ok() {
                *header = trial;
                break;
            }
        }
        outcome
    }

    fn write_and_check(
        &self,
        mut vocabulary: Vocabulary,
        config: &Config,
        n_vocab: usize,
        header: &mut Header,
    ) -> Result<Vocab> {
        vocabulary.resize(n_vocab)?;
        special_tokens::describe(&mut vocabulary, config, self.added.as_ref(), &self.settings)?;
        let separator = self.segment_separator(header);
        vocabulary.set_if_given("guanaco.segment_separator_id", separator);
        vocabulary.write(header)?;

        let vocab = Vocab::load(&|key| header.get(key)).context("the converted tokenizer does not load")?;
        let differences = self.original.as_ref().map(|original| check::compare(&vocab, original)).transpose()?;
        if let Some(kinds) = differences.filter(|kinds| !kinds.is_empty()) {
            note!("text with any of these gets other tokens than in transformers: {}", kinds.join("; "));
        }
        if separator.is_some() {
            note!(
                "llama.cpp's own libllama has no token type for the second text of a pair, and will give other scores"
            );
        }
        vocabulary.report();
        Ok(vocab)
    }

    /// The token after which a BERT classifier's input has token type 1.
    fn segment_separator(&self, header: &Header) -> Option<u32> {
        let n_types = header.get("tokenizer.ggml.token_type_count").and_then(Value::to_integer::<u32>)?;
        let is_classifier = header.get("bert.classifier.output_labels").is_some();
        let added = self.added.as_ref().filter(|added| is_classifier && n_types >= 2 && added.marks_second_text)?;
        added.between.first().copied()
    }
}
