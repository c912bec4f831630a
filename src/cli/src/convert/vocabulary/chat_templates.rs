//! Chat templates, from the four places where transformers has kept them.

use std::collections::BTreeMap;

use anyhow::{Context, Result, bail};
use ggml_gguf::{Header, Strings, Value};
use serde_json::Value as Json;

use crate::convert::folder::Folder;

const KEY: &str = "tokenizer.chat_template";
const NAMES_KEY: &str = "tokenizer.chat_templates";
const DEFAULT: &str = "default";
const FOLDER: &str = "additional_chat_templates";

/// The templates by name.
#[derive(Default)]
pub struct ChatTemplates(BTreeMap<String, String>);

impl ChatTemplates {
    /// `settings` is tokenizer_config.json. A later place wins over an earlier one.
    pub fn read(folder: &Folder, settings: &Json) -> Result<Self> {
        let mut templates = Self::default();
        templates.add_listed(&folder.json("chat_template.json")?).context("chat_template.json")?;
        templates.add_listed(settings).context("tokenizer_config.json")?;
        templates.add(DEFAULT, folder.text("chat_template.jinja")?);
        for file in folder.list(FOLDER)? {
            // macOS puts hidden files beside others on some file systems.
            if let Some(name) = file.strip_suffix(".jinja").filter(|name| !name.starts_with('.')) {
                templates.add(name, folder.text(&format!("{FOLDER}/{file}"))?);
            }
        }
        Ok(templates)
    }

    fn add(&mut self, name: &str, template: Option<impl Into<String>>) {
        let name = name.replace(|c: char| !c.is_ascii_alphanumeric(), "_");
        self.0.extend(template.map(|template| (name, template.into())));
    }

    fn add_listed(&mut self, file: &Json) -> Result<()> {
        match &file["chat_template"] {
            Json::Null => {}
            Json::String(template) => self.add(DEFAULT, Some(template)),
            Json::Array(entries) => {
                for entry in entries {
                    let named = entry["name"].as_str().zip(entry["template"].as_str());
                    let (name, template) = named.context("a chat template lacks its name or text")?;
                    self.add(name, Some(template));
                }
            }
            Json::Object(entries) => {
                for (name, template) in entries {
                    self.add(name, Some(template.as_str().context("a chat template is not a string")?));
                }
            }
            other => bail!("'chat_template' cannot be {other}"),
        }
        Ok(())
    }

    /// A template that the header has already, such as a reranker's, stays.
    pub fn write(&self, header: &mut Header) -> Result<()> {
        let mut names: Strings = header.get(NAMES_KEY).and_then(Value::as_strings).cloned().unwrap_or_default();
        for (name, template) in &self.0 {
            let key = format!("{KEY}.{name}");
            if name == DEFAULT {
                header.set(KEY, template.as_str())?;
            } else if header.get(&key).is_none() {
                header.set(key, template.as_str())?;
                names.push(name);
            }
        }
        if !names.is_empty() {
            header.set(NAMES_KEY, names)?;
        }
        Ok(())
    }
}
