//! Typed access to config.json and files like it.

use std::cell::RefCell;
use std::collections::BTreeSet;

use anyhow::{Context, Result, ensure};
use serde_json::Value as Json;

/// What the config of a model with a vision encoder says for its language model too.
const SHARED_WITH_TEXT_CONFIG: &[&str] =
    &["architectures", "auto_map", "quantization_config", "tie_word_embeddings", "eos_token_id", "_name_or_path"];

/// A key is a path such as `rope_scaling/factor`. Keys separated by `|` are tried in order, and null counts as absent.
pub struct Config {
    file: String,
    json: Json,
    /// The keys that have been asked for.
    known: RefCell<BTreeSet<String>>,
}

impl Config {
    /// `json` is null if there is no such file.
    pub fn new(file: &str, json: Json) -> Result<Self> {
        ensure!(json.is_object() || json.is_null(), "{file} must hold a JSON object");
        Ok(Self { file: file.into(), json, known: RefCell::default() })
    }

    /// The language model's part, if the model has others.
    pub fn into_text_config(mut self) -> Self {
        if let Json::Object(mut text_config) = self.json["text_config"].clone() {
            for &key in SHARED_WITH_TEXT_CONFIG.iter().filter(|&&key| !self.json[key].is_null()) {
                text_config.insert(key.into(), self.json[key].clone());
            }
            self.json = text_config.into();
        }
        self
    }

    /// Fills in the keys that the file leaves out. One that is null stays so, as in transformers.
    pub fn add_defaults(&mut self, defaults: Json) {
        if let (Json::Object(entries), Json::Object(defaults)) = (&mut self.json, defaults) {
            for (key, value) in defaults {
                entries.entry(key).or_insert(value);
            }
        }
    }

    /// Counts the keys as understood.
    pub fn ignore(&self, keys: &str) {
        self.known.borrow_mut().extend(keys.split('|').map(str::to_owned));
    }

    pub fn get(&self, keys: &str) -> Option<&Json> {
        self.ignore(keys);
        keys.split('|').find_map(|key| self.json.pointer(&format!("/{key}")).filter(|value| !value.is_null()))
    }

    /// The entries of a section, or with `""` of the whole file, that are set and that nothing has asked for.
    pub fn unknown_entries(&self, section: &str) -> Vec<(String, &Json)> {
        let (object, prefix) = match section {
            "" => (Some(&self.json), String::new()),
            _ => (self.get(section), format!("{section}/")),
        };
        let entries = object.and_then(Json::as_object).into_iter().flatten();
        let entries = entries.map(|(key, value)| (format!("{prefix}{key}"), value));
        entries.filter(|(key, value)| !value.is_null() && !self.known.borrow().contains(key)).collect()
    }

    fn read<'a, T>(&'a self, keys: &str, expected: &str, convert: impl Fn(&'a Json) -> Option<T>) -> Result<Option<T>> {
        self.ignore(keys);
        let Some((key, value)) = keys.split('|').find_map(|key| Some((key, self.get(key)?))) else { return Ok(None) };
        convert(value).map(Some).with_context(|| format!("{}: '{key}' must be {expected}, not {value}", self.file))
    }

    pub fn count(&self, keys: &str) -> Result<Option<u32>> {
        self.read(keys, "a whole number above 0", |value| whole_number(value).filter(|&count| count > 0))
    }

    pub fn index(&self, keys: &str) -> Result<Option<u32>> {
        self.read(keys, "a whole number", whole_number)
    }

    /// A list of token ids, or a single one.
    pub fn ids(&self, keys: &str) -> Result<Option<Vec<u32>>> {
        self.read(keys, "a token id or a list of them", |value| {
            let listed = value.as_array().map_or(std::slice::from_ref(value), Vec::as_slice);
            // Some configs have -1 for no token.
            listed.iter().filter(|&id| id != -1).map(whole_number).collect()
        })
    }

    pub fn number(&self, keys: &str) -> Result<Option<f32>> {
        self.read(keys, "a number", finite_number)
    }

    pub fn positive(&self, keys: &str) -> Result<Option<f32>> {
        self.read(keys, "a number above 0", |value| finite_number(value).filter(|&number| number > 0.0))
    }

    pub fn numbers(&self, keys: &str) -> Result<Option<Vec<f32>>> {
        self.read(keys, "a list of numbers", |value| value.as_array()?.iter().map(finite_number).collect())
    }

    pub fn flag(&self, keys: &str) -> Result<Option<bool>> {
        self.read(keys, "true or false", Json::as_bool)
    }

    pub fn text(&self, keys: &str) -> Result<Option<&str>> {
        self.read(keys, "a string", Json::as_str)
    }

    pub fn texts(&self, keys: &str) -> Result<Option<Vec<&str>>> {
        self.read(keys, "a list of strings", |value| value.as_array()?.iter().map(Json::as_str).collect())
    }

    /// Reads a key that must be there, with one of the methods above.
    pub fn required<T>(&self, read: fn(&Self, &str) -> Result<Option<T>>, keys: &str) -> Result<T> {
        let first = keys.split('|').next().unwrap_or(keys);
        read(self, keys)?.with_context(|| format!("{} has no '{first}'", self.file))
    }
}

fn whole_number(value: &Json) -> Option<u32> {
    let is_whole = |number: &f64| number.fract() == 0.0 && (0.0..=u32::MAX.into()).contains(number);
    Some(value.as_f64().filter(is_whole)? as u32)
}

fn finite_number(value: &Json) -> Option<f32> {
    Some(value.as_f64()? as f32).filter(|number| number.is_finite())
}
