//! A model's files, on disk or on the hub.

use std::fs;
use std::path::{Component, Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use serde_json::Value as Json;

use super::hub::Repository;

enum Location {
    Disk(PathBuf),
    Hub(Repository),
}

pub struct Folder {
    /// The model's name, without its owner.
    pub name: String,
    label: String,
    location: Location,
}

fn is_hub_name(text: &str) -> bool {
    let is_part = |part: &str| {
        part.starts_with(char::is_alphanumeric) && part.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c))
    };
    text.split_once('/').is_some_and(|(owner, name)| is_part(owner) && is_part(name))
}

impl Folder {
    pub fn open(source: &Path) -> Result<Self> {
        let label = source.display().to_string();
        let location = if source.is_dir() {
            Location::Disk(source.canonicalize()?)
        } else if source.exists() {
            bail!("{label} is a file; give the folder that holds config.json");
        } else {
            ensure!(
                is_hub_name(&label),
                "{label} is neither a folder nor a name on the hub, such as openai-community/gpt2"
            );
            Location::Hub(Repository::open(&label)?)
        };
        let path = if let Location::Disk(path) = &location { path } else { source };
        Ok(Self { name: path.file_name().unwrap_or("model".as_ref()).to_string_lossy().into(), label, location })
    }

    /// Where a file is on disk, after fetching it if need be. `None` if the model has no such file.
    pub fn find(&self, name: &str) -> Result<Option<PathBuf>> {
        // Some names come from the model's own files, such as the safetensors index, and cannot be trusted.
        let stays_inside = Path::new(name).components().all(|part| matches!(part, Component::Normal(_)));
        ensure!(stays_inside, "{} refers to '{name}', which is outside it", self.label);
        match &self.location {
            Location::Disk(folder) => Ok(Some(folder.join(name)).filter(|path| path.exists())),
            Location::Hub(repository) => {
                repository.fetch(name).with_context(|| format!("cannot fetch {name} of {}", self.label))
            }
        }
    }

    pub fn missing(&self, name: &str) -> String {
        format!("{} has no {name}", self.label)
    }

    pub fn bytes(&self, name: &str) -> Result<Option<Vec<u8>>> {
        self.find(name)?
            .map(|path| fs::read(&path).with_context(|| format!("cannot read {}", path.display())))
            .transpose()
    }

    /// Without a byte-order mark, and with Unix line ends.
    pub fn text(&self, name: &str) -> Result<Option<String>> {
        let text = self
            .bytes(name)?
            .map(String::from_utf8)
            .transpose()
            .ok()
            .with_context(|| format!("{name} is not UTF-8"))?;
        Ok(text.map(|text| text.trim_start_matches('\u{FEFF}').replace("\r\n", "\n")))
    }

    /// `Null` if there is no such file.
    pub fn json(&self, name: &str) -> Result<Json> {
        let parsed = self.text(name)?.map(|text| serde_json::from_str(&text)).transpose();
        Ok(parsed.with_context(|| format!("{name} is not valid JSON"))?.unwrap_or_default())
    }

    pub fn required_json(&self, name: &str) -> Result<Json> {
        Some(self.json(name)?).filter(|json| !json.is_null()).with_context(|| self.missing(name))
    }
}
