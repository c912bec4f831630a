//! A model's files, on disk or on the hub.

use std::cell::RefCell;
use std::fs;
use std::path::{Component, Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use serde_json::Value as Json;

use super::config::Config;
use super::hub::Repository;

enum Location {
    Disk(PathBuf),
    Hub(Box<Repository>),
}

pub struct Folder {
    /// The model's name, without its owner.
    pub name: String,
    label: String,
    location: Location,
    /// The files that have been looked up.
    found: RefCell<Vec<PathBuf>>,
}

fn is_hub_name(text: &str) -> bool {
    let is_part = |part: &str| {
        part.starts_with(char::is_alphanumeric) && part.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c))
    };
    text.split_once('/').is_some_and(|(owner, name)| is_part(owner) && is_part(name))
}

/// Whether a relative path leads nowhere above its start.
pub fn stays_inside(name: &str) -> bool {
    !name.is_empty() && Path::new(name).components().all(|part| matches!(part, Component::Normal(_)))
}

/// The names in a folder, in order. One that does not exist has none.
pub fn file_names(folder: &Path) -> Result<Vec<String>> {
    if !folder.is_dir() {
        return Ok(Vec::new());
    }
    let mut names = Vec::new();
    for entry in fs::read_dir(folder).with_context(|| format!("cannot read {}", folder.display()))? {
        names.push(entry?.file_name().to_string_lossy().into_owned());
    }
    names.sort();
    Ok(names)
}

impl Folder {
    pub fn open(source: &Path, revision: Option<&str>) -> Result<Self> {
        let label = source.display().to_string();
        let location = if source.is_dir() {
            ensure!(revision.is_none(), "--revision is for a model on the hub, and {label} is a folder");
            Location::Disk(source.canonicalize()?)
        } else if source.exists() {
            bail!("{label} is a file, and not GGUF; give the folder that holds config.json");
        } else {
            ensure!(
                is_hub_name(&label),
                "{label} is neither a folder nor a name on the hub, such as openai-community/gpt2"
            );
            Location::Hub(Box::new(Repository::open(&label, revision.unwrap_or("main"))?))
        };
        let path = if let Location::Disk(path) = &location { path } else { source };
        let name = path.file_name().unwrap_or("model".as_ref()).to_string_lossy().into();
        Ok(Self { name, label, location, found: RefCell::default() })
    }

    pub fn is_on_disk(&self) -> bool {
        matches!(self.location, Location::Disk(_))
    }

    /// The names of the files in a subfolder.
    pub fn list(&self, subfolder: &str) -> Result<Vec<String>> {
        match &self.location {
            Location::Disk(folder) => file_names(&folder.join(subfolder)),
            Location::Hub(repository) => repository.list(subfolder),
        }
    }

    /// What the output must not replace: the files that were looked up, and all beside them but GGUF files.
    pub fn source_files(&self) -> Result<Vec<PathBuf>> {
        let mut files = self.found.borrow().clone();
        if let Location::Disk(folder) = &self.location {
            let others = file_names(folder)?.into_iter().filter(|name| !name.ends_with(".gguf"));
            files.extend(others.map(|name| folder.join(name)).filter(|path| !super::is_gguf(path)));
        }
        Ok(files)
    }

    pub fn report_assumptions(&self) {
        if let Location::Hub(repository) = &self.location {
            repository.report_assumptions();
        }
    }

    /// Where a file is on disk, after fetching it if need be. `None` if the model has no such file.
    pub fn find(&self, name: &str) -> Result<Option<PathBuf>> {
        // Some names come from the model's own files, such as the safetensors index, and cannot be trusted.
        ensure!(stays_inside(name), "{} refers to '{name}', which is outside it", self.label);
        let path = match &self.location {
            // A broken link counts as a file, so that reading it fails.
            Location::Disk(folder) => Some(folder.join(name)).filter(|path| path.symlink_metadata().is_ok()),
            Location::Hub(repository) => {
                repository.fetch(name).with_context(|| format!("cannot fetch {name} of {}", self.label))?
            }
        };
        self.found.borrow_mut().extend(path.clone());
        Ok(path)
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

    /// It is empty if there is no such file.
    pub fn config(&self, name: &str) -> Result<Config> {
        Config::new(name, self.json(name)?)
    }

    pub fn required_config(&self, name: &str) -> Result<Config> {
        ensure!(self.find(name)?.is_some(), self.missing(name));
        self.config(name)
    }
}
