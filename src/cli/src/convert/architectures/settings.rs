//! Copying an architecture's hyperparameters from config.json to GGUF metadata.

use anyhow::{Context, Error, Result, bail, ensure};
use ggml_gguf::{Header, Strings, Value};
use serde_json::Value as Json;

use super::changes::Changes;
use crate::convert::Unsupported;
use crate::convert::config::Config;
use crate::convert::folder::Folder;

/// The values of `pooling_type`.
#[derive(Clone, Copy)]
pub enum Pooling {
    Mean = 1,
    Cls = 2,
    Last = 3,
    Rank = 4,
}

/// The names of GELU and of its tanh approximation. libllama computes the approximation for all.
pub const GELU: &[&str] = &["gelu", "gelu_new", "gelu_fast", "gelu_pytorch_tanh"];

/// Parts of the names of keys that shape a model's computation.
const COMPUTATION_WORDS: &str = "rope rotary alibi position_embedding cap window clip scal multiplier norm causal \
    bidirectional expert moe activation _act sink qk layer_types";
/// Parts of the names of keys that matter only in training.
const TRAINING_WORDS: &str = "drop init loss";
/// Keys that change nothing unless another asks for them.
const HARMLESS_KEYS: &str = "max_position_embeddings|original_max_position_embeddings|max_window_layers";
/// libllama's limit.
const MAX_LAYERS: u32 = 512;
const MAX_LABELS: u32 = 1 << 16;

pub struct Settings<'a> {
    pub prefix: &'static str,
    pub config: &'a Config,
    pub folder: &'a Folder,
    pub header: &'a mut Header,
    pub changes: Changes,
}

impl Settings<'_> {
    pub fn set(&mut self, key: &str, value: impl Into<Value>) -> Result<()> {
        Ok(self.header.set(format!("{}.{key}", self.prefix), value)?)
    }

    pub fn set_if_given(&mut self, key: &str, value: Option<impl Into<Value>>) -> Result<()> {
        value.map_or(Ok(()), |value| self.set(key, value))
    }

    pub fn has(&self, key: &str) -> bool {
        self.header.get(format!("{}.{key}", self.prefix)).is_some()
    }

    /// Reads a positive integer that config.json must have.
    pub fn count(&self, keys: &str) -> Result<u32> {
        self.config.required(Config::count, keys)
    }

    /// Copies required positive integers. Each pair has GGUF's key first.
    pub fn counts(&mut self, pairs: &[(&str, &str)]) -> Result<()> {
        for (gguf_key, config_key) in pairs {
            self.set(gguf_key, self.count(config_key)?)?;
        }
        Ok(())
    }

    pub fn set_pooling(&mut self, pooling: Pooling) -> Result<()> {
        self.set("pooling_type", pooling as u32)
    }

    /// The labels of a classification head, in the order of its scores.
    pub fn labels(&self) -> Result<Vec<String>> {
        let Some(labels) = self.config.get("id2label").and_then(Json::as_object) else {
            let n_labels = self.config.count("num_labels")?.unwrap_or(2);
            ensure!(n_labels <= MAX_LABELS, "config.json: a classifier cannot have {n_labels} labels");
            return Ok((0..n_labels).map(|id| format!("LABEL_{id}")).collect());
        };
        let label = |id: usize| {
            let label = labels.get(&id.to_string()).with_context(|| format!("config.json: id2label lacks {id}"))?;
            Ok(label.as_str().map_or_else(|| label.to_string(), str::to_owned))
        };
        (0..labels.len()).map(label).collect()
    }

    /// Makes the model a classifier, which a reranker is.
    pub fn set_classifier(&mut self, labels: &[impl AsRef<[u8]>]) -> Result<()> {
        self.set("classifier.output_labels", Strings::from_iter(labels))?;
        self.set_pooling(Pooling::Rank)
    }

    /// For each layer, whether it is of the type `other`, and not one with full attention. Without a list in
    /// config.json, the last of each `period` layers has full attention.
    pub fn layers_of_type(&self, other: &str, period: u32) -> Result<Vec<bool>> {
        let n_layer = self.count("num_hidden_layers")?;
        ensure!(n_layer <= MAX_LAYERS, "config.json: a model cannot have {n_layer} layers");
        let Some(types) = self.config.texts("layer_types")? else {
            return Ok((1..=n_layer).map(|layer| !layer.is_multiple_of(period)).collect());
        };
        ensure!(types.len() == n_layer as usize, "config.json: layer_types has {} of {n_layer} layers", types.len());
        match types.iter().find(|&&ty| ty != other && ty != "full_attention") {
            Some(unknown) => Err(self.unsupported(format!("'{unknown}' in layer_types"))),
            None => Ok(types.iter().map(|&ty| ty == other).collect()),
        }
    }

    pub fn unsupported(&self, what: String) -> Error {
        Unsupported(format!("config.json: {} with {what} is not supported", self.prefix)).into()
    }

    /// Refuses any value of a key but those that the architecture can express.
    pub fn only<T>(&self, key: &str, allowed: &[T]) -> Result<()>
    where
        Json: PartialEq<T>,
    {
        match self.config.get(key) {
            Some(value) if !allowed.iter().any(|allowed| value == allowed) => {
                Err(self.unsupported(format!("{key} = {value}")))
            }
            _ => Ok(()),
        }
    }

    /// Each architecture reads or refuses every key by which its class computes. A later release of transformers, or
    /// code that comes with the model, may compute by others.
    pub fn check_unknown_keys(&self) -> Result<()> {
        self.config.ignore(HARMLESS_KEYS);
        for (key, value) in self.config.unknown_entries("") {
            let mentions = |words: &str| words.split_whitespace().any(|word| key.contains(word));
            let is_off = *value == false
                || *value == 0.0
                || value.as_array().is_some_and(|list| list.iter().all(|entry| entry == "full_attention"));
            if !is_off && mentions(COMPUTATION_WORDS) && !mentions(TRAINING_WORDS) {
                bail!(Unsupported(format!(
                    "config.json: {key} = {value} is not understood, and may change what the model computes. \
                     If it does not, add --ignore-setting {key}"
                )));
            }
        }
        Ok(())
    }
}
