//! The architectures that can be converted: for each, its hyperparameters and its tensor names.

mod decoders;
mod encoders;
mod rope;

use anyhow::{Context, Result, bail, ensure};
use ggml_gguf::{Header, Value};

use super::config::Config;
use super::folder::Folder;
use super::layout::Rule;

pub struct Architecture {
    /// The value of `general.architecture`.
    pub name: &'static str,
    /// Transformers' classes.
    classes: &'static [&'static str],
    /// The classes that have no LM head, and are used for embeddings.
    base_classes: &'static [&'static str],
    settings: fn(&mut Settings) -> Result<()>,
    pub tensors: &'static [&'static [Rule]],
}

static ALL: &[Architecture] = &[
    decoders::LLAMA,
    decoders::GRANITE,
    decoders::GRANITE_MOE,
    decoders::QWEN2,
    decoders::QWEN3,
    decoders::QWEN3_MOE,
    decoders::GPT2,
    encoders::BERT,
    encoders::T5,
    encoders::T5_ENCODER,
];

/// A vector that is computed from the hyperparameters, such as RoPE's frequency factors.
pub struct DerivedTensor {
    pub name: &'static str,
    pub values: Vec<f32>,
}

/// Copies an architecture's hyperparameters from config.json to GGUF metadata.
struct Settings<'a> {
    prefix: &'static str,
    config: &'a Config,
    folder: &'a Folder,
    header: &'a mut Header,
    derived: Vec<DerivedTensor>,
}

impl Settings<'_> {
    fn set(&mut self, key: &str, value: impl Into<Value>) -> Result<()> {
        Ok(self.header.set(format!("{}.{key}", self.prefix), value)?)
    }

    fn set_if_given(&mut self, key: &str, value: Option<impl Into<Value>>) -> Result<()> {
        value.map_or(Ok(()), |value| self.set(key, value))
    }

    /// Copies required positive integers. Each pair has GGUF's key first.
    fn counts(&mut self, pairs: &[(&str, &str)]) -> Result<()> {
        for (gguf_key, config_key) in pairs {
            self.set(gguf_key, self.config.required(Config::count, config_key)?)?;
        }
        Ok(())
    }

    /// Sets `pooling_type` from Sentence Transformers' pooling module, if the folder has one.
    fn pooling(&mut self) -> Result<()> {
        let modules = self.folder.json("modules.json")?;
        let is_pooling =
            |module: &&serde_json::Value| module["type"].as_str().is_some_and(|class| class.ends_with("Pooling"));
        let Some(path) = modules.as_array().and_then(|all| all.iter().find(is_pooling)?["path"].as_str()) else {
            return Ok(());
        };
        let file = format!("{path}/config.json");
        let config = self.folder.required_json(&file)?;
        let modes = [(1u32, "mean", "mean_tokens"), (2, "cls", "cls_token"), (3, "lasttoken", "lasttoken")];
        let mode = modes
            .iter()
            .find(|(_, name, flag)| config["pooling_mode"] == *name || config[format!("pooling_mode_{flag}")] == true);
        let &(pooling_type, ..) =
            mode.with_context(|| format!("{file}: only mean, CLS and last-token pooling are supported"))?;
        self.set("pooling_type", pooling_type)
    }

    /// Refuses a setting that the architecture has no way to express.
    fn only(&self, key: &str, allowed: &[&str]) -> Result<()> {
        if let Some(value) = self.config.text(key)? {
            ensure!(allowed.contains(&value), "config.json: {} with {key} '{value}' is not supported", self.prefix);
        }
        Ok(())
    }
}

impl Architecture {
    fn all_classes(&self) -> impl Iterator<Item = &'static str> {
        self.classes.iter().chain(self.base_classes).copied()
    }

    pub fn is_base_class(&self, config: &Config) -> bool {
        matches!(config.text("architectures/0"), Ok(Some(class)) if self.base_classes.contains(&class))
    }

    /// Whether the architecture gives logits.
    pub fn has_lm_head(&self) -> bool {
        self.tensors.iter().copied().flatten().any(|rule| rule.target == "output")
    }

    pub fn of(config: &Config) -> Result<&'static Self> {
        let class = config.text("architectures/0")?.context("config.json has no 'architectures'")?;
        let found =
            ALL.iter().find(|architecture| architecture.all_classes().any(|its| its == class)).with_context(|| {
                let classes: Vec<_> = ALL.iter().flat_map(Self::all_classes).collect();
                format!("the architecture {class} cannot be converted; these can: {}", classes.join(", "))
            })?;
        if let Some(method) = config.text("quantization_config/quant_method")? {
            bail!("the weights are quantized with {method}; convert the original model");
        }
        Ok(found)
    }

    /// Writes the architecture's metadata, and returns the tensors that are derived from it.
    pub fn describe(&self, config: &Config, folder: &Folder, header: &mut Header) -> Result<Vec<DerivedTensor>> {
        let mut settings = Settings { prefix: self.name, config, folder, header, derived: Vec::new() };
        (self.settings)(&mut settings)?;
        if self.is_base_class(config) {
            settings.pooling()?;
        }
        Ok(settings.derived)
    }
}
