//! The architectures that can be converted: for each, its hyperparameters and its tensor names.

mod bert;
mod changes;
mod decoder;
mod gemma3;
mod gpt;
mod llama;
mod phi3;
mod qwen;
mod qwen35;
mod reranker;
mod rope;
mod sentence_transformers;
mod settings;
mod t5;

use anyhow::{Context, Result, bail};
use changes::Changes;
use ggml_gguf::Header;
use settings::Settings;

use super::Unsupported;
use super::config::Config;
use super::folder::Folder;
use super::layout::Rule;

pub struct Architecture {
    /// The value of `general.architecture`.
    pub name: &'static str,
    /// Transformers' classes.
    classes: &'static [&'static str],
    /// The classes that have no head, and are used for embeddings.
    base_classes: &'static [&'static str],
    /// As JSON, what the classes assume for a key that config.json leaves out, where `settings` would assume otherwise.
    defaults: &'static str,
    settings: fn(&mut Settings) -> Result<()>,
    pub tensors: &'static [&'static [Rule]],
}

static ALL: &[Architecture] = &[
    llama::LLAMA,
    llama::MISTRAL,
    llama::MIXTRAL,
    llama::GRANITE,
    llama::GRANITE_MOE,
    qwen::QWEN2,
    qwen::QWEN3,
    qwen::QWEN3_CLASSIFIER,
    qwen::QWEN3_MOE,
    qwen35::QWEN35,
    qwen35::QWEN35_MOE,
    gemma3::GEMMA3,
    phi3::PHI3,
    gpt::GPT2,
    gpt::GPT_NEOX,
    bert::BERT,
    bert::BERT_CLASSIFIER,
    bert::ROBERTA,
    bert::ROBERTA_CLASSIFIER,
    t5::T5,
    t5::MT5,
    t5::T5_ENCODER,
];

impl Architecture {
    fn all_classes(&self) -> impl Iterator<Item = &'static str> {
        self.classes.iter().chain(self.base_classes).copied()
    }

    /// Whether the architecture gives logits.
    fn has_lm_head(&self) -> bool {
        self.tensors.iter().copied().flatten().any(|rule| rule.target == "output")
    }

    /// Finds a config's architecture, and adds its defaults to the config.
    pub fn of(config: &mut Config) -> Result<&'static Self> {
        let class = config.text("architectures/0")?.context("config.json has no 'architectures'")?;
        let Some(found) = ALL.iter().find(|architecture| architecture.all_classes().any(|its| its == class)) else {
            let classes = Vec::from_iter(ALL.iter().flat_map(Self::all_classes)).join(", ");
            bail!(Unsupported(format!("the architecture {class} cannot be converted; these can: {classes}")));
        };
        if config.get("quantization_config|quantization").is_some() {
            let method = config.text("quantization_config/quant_method")?.unwrap_or("an unnamed method");
            bail!(Unsupported(format!("the weights are quantized with {method}; convert the original model")));
        }
        config.add_defaults(serde_json::from_str(found.defaults)?);
        Ok(found)
    }

    /// Writes the architecture's metadata, and returns what must be done to its tensors.
    pub fn describe(&self, config: &Config, folder: &Folder, header: &mut Header) -> Result<Changes> {
        let changes = Changes::new(config.flag("tie_word_embeddings")?.unwrap_or(false));
        let mut settings = Settings { prefix: self.name, config, folder, header, changes };
        (self.settings)(&mut settings)?;
        sentence_transformers::describe(&mut settings)?;
        settings.check_unknown_keys()?;

        let is_base_class = config.text("architectures/0")?.is_some_and(|class| self.base_classes.contains(&class));
        settings.changes.has_lm_head = self.has_lm_head();
        settings.changes.is_for_embeddings = is_base_class || settings.has("pooling_type");
        Ok(settings.changes)
    }
}
