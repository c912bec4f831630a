//! Fetches a model's files into the cache that Hugging Face's own tools use.
//!
//! The hf-hub crate would do this, but its small versions need headers on a partial response that mirrors leave out,
//! and its later ones take longer to build than all of Guanaco.

use std::fs;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, bail};
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use ureq::{Agent, AgentBuilder, RedirectAuthHeaders, Response};

use super::temp_file_in;

pub struct Repository {
    agent: Agent,
    url: String,
    token: Option<String>,
    cache: PathBuf,
    /// All files come from one commit.
    revision: String,
}

fn variable(name: &str) -> Option<String> {
    std::env::var(name).ok().filter(|value| !value.is_empty())
}

fn write_creating_folders(path: &Path, text: &str) -> Result<()> {
    path.parent().map_or(Ok(()), fs::create_dir_all)?;
    fs::write(path, text).with_context(|| format!("cannot write {}", path.display()))
}

impl Repository {
    pub fn open(name: &str) -> Result<Self> {
        let caches =
            variable("XDG_CACHE_HOME").map(PathBuf::from).or_else(|| Some(std::env::home_dir()?.join(".cache")));
        let home = variable("HF_HOME").map(PathBuf::from).or(caches.map(|caches| caches.join("huggingface")));
        let home = home.context("set HF_HOME to a folder for downloads")?;
        let models = variable("HF_HUB_CACHE").map_or_else(|| home.join("hub"), PathBuf::from);
        let endpoint = variable("HF_ENDPOINT").unwrap_or_else(|| "https://huggingface.co".into());
        let agent = AgentBuilder::new().timeout_read(Duration::from_secs(300));
        #[cfg(any(windows, target_vendor = "apple"))]
        let agent = agent.tls_connector(std::sync::Arc::new(ureq::native_tls::TlsConnector::new()?));
        let mut repository = Self {
            agent: agent.redirect_auth_headers(RedirectAuthHeaders::SameHost).build(),
            url: format!("{}/{name}/resolve", endpoint.trim_end_matches('/')),
            token: variable("HF_TOKEN").or_else(|| fs::read_to_string(home.join("token")).ok()),
            cache: models.join(format!("models--{}", name.replace('/', "--"))),
            revision: "main".into(),
        };
        repository.pin().with_context(|| format!("{name} is no folder, and cannot be fetched"))?;
        Ok(repository)
    }

    /// Pins the revision to the newest commit or, if the hub does not answer, to the one that was fetched last.
    fn pin(&mut self) -> Result<()> {
        let reference = self.cache.join("refs/main");
        let commit = match self.request("HEAD", "config.json") {
            Ok(None) => bail!("the hub has no such model with a config.json"),
            Ok(Some(response)) => response.header("x-repo-commit").map(str::to_owned),
            Err(error) => Some(fs::read_to_string(&reference).map_err(|_| error)?),
        };
        if let Some(commit) =
            commit.filter(|commit| commit.len() == 40 && commit.chars().all(|c| c.is_ascii_hexdigit()))
        {
            write_creating_folders(&reference, &commit)?;
            self.revision = commit;
        }
        Ok(())
    }

    /// `None` if there is no such file.
    fn request(&self, method: &str, name: &str) -> Result<Option<Response>> {
        let mut request = self.agent.request(method, &format!("{}/{}/{name}", self.url, self.revision));
        if let Some(token) = &self.token {
            request = request.set("Authorization", &format!("Bearer {}", token.trim()));
        }
        match request.call() {
            Ok(response) => Ok(Some(response)),
            Err(ureq::Error::Status(404, _)) => Ok(None),
            Err(ureq::Error::Status(401 | 403, _)) => bail!("the hub has no such model, or wants a token in HF_TOKEN"),
            Err(error) => bail!("{error}"),
        }
    }

    /// Where a file is in the cache. `None` if the model has no such file.
    pub fn fetch(&self, name: &str) -> Result<Option<PathBuf>> {
        let path = self.cache.join("snapshots").join(&self.revision).join(name);
        let missing_marker = self.cache.join(".no_exist").join(&self.revision).join(name);
        if path.exists() || missing_marker.exists() {
            return Ok(path.exists().then_some(path));
        }
        let Some(response) = self.request("GET", name)? else {
            write_creating_folders(&missing_marker, "")?;
            return Ok(None);
        };
        let len = response.header("content-length").and_then(|len| len.parse().ok()).unwrap_or(0);
        let style = ProgressStyle::with_template("fetching   [{bar:30}] {bytes}/{total_bytes} {eta:>3} {wide_msg}")?;
        let bar = ProgressBar::new(len).with_style(style.progress_chars("=> ")).with_finish(ProgressFinish::AndClear);
        let folder = path.parent().unwrap_or(&self.cache);
        fs::create_dir_all(folder)?;
        let mut temp_file = temp_file_in(folder)?;
        std::io::copy(&mut bar.with_message(name.to_owned()).wrap_read(response.into_reader()), &mut temp_file)?;
        temp_file.persist(&path).map_err(|error| error.error)?;
        Ok(Some(path))
    }
}
