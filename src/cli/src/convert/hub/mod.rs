//! Fetches a model's files from the Hugging Face Hub, as huggingface_hub does and into the same cache.
//!
//! The hf-hub crate would add tokio, reqwest and the Xet client to the build.

mod cache;
mod http;

use std::cell::RefCell;
use std::collections::BTreeSet;
use std::fs::File;
use std::io::{self, Seek};
use std::path::PathBuf;

use anyhow::{Context, Result, anyhow, bail, ensure};
use cache::{Cache, Listing};
use http::{Client, Transient, with_retries};
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use serde_json::Value as Json;

use crate::output::note;

const ESCAPED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'_').remove(b'.').remove(b'~');
const ESCAPED_IN_PATH: &AsciiSet = &ESCAPED.remove(b'/');
/// A page lists 1,000 files.
const MAX_PAGES: usize = 100;

fn variable(name: &str) -> Option<String> {
    std::env::var(name).ok().filter(|value| !value.is_empty())
}

fn is_true(value: String) -> bool {
    ["1", "on", "yes", "true"].contains(&value.to_lowercase().as_str())
}

fn is_offline() -> bool {
    variable("HF_HUB_OFFLINE").or_else(|| variable("TRANSFORMERS_OFFLINE")).is_some_and(is_true)
}

fn is_commit(text: &str) -> bool {
    text.len() == 40 && text.bytes().all(|byte| byte.is_ascii_hexdigit())
}

/// The hub's answer to a HEAD request for a file.
enum Lookup {
    Found(Metadata),
    /// `is_final` if the hub said that the commit has no such file. A bare 404 may be a proxy's or a mirror's.
    Missing {
        is_final: bool,
    },
}

struct Metadata {
    commit: Option<String>,
    etag: Option<String>,
    len: Option<u64>,
}

/// One commit of one model.
pub struct Repository {
    name: String,
    client: Client,
    cache: Cache,
    commit: String,
    /// Why only the cache is used, if so.
    offline_cause: Option<String>,
    /// The commit's files, unless a mirror does not list them.
    listing: Option<Listing>,
    /// The files of which neither the hub nor the cache could say whether they exist.
    assumed_missing: RefCell<BTreeSet<String>>,
}

impl Repository {
    /// `revision` is a branch, a tag or a commit.
    pub fn open(name: &str, revision: &str) -> Result<Self> {
        ensure!(super::folder::stays_inside(revision), "'{revision}' is not a branch, a tag or a commit");
        let mut repository = Self {
            name: name.into(),
            client: Client::new(cache::token())?,
            cache: Cache::of(name)?,
            commit: String::new(),
            offline_cause: None,
            listing: None,
            assumed_missing: RefCell::default(),
        };
        repository.pin(revision).with_context(|| format!("{name} is no folder, and cannot be fetched"))?;
        repository.listing = repository.cache.listing(&repository.commit);
        if repository.listing.is_none() && repository.offline_cause.is_none() {
            // Without a listing, each file is asked for.
            repository.listing = repository.fetch_listing().ok();
        }
        Ok(repository)
    }

    /// Finds the revision's commit: the newest or, if the hub does not answer, the one that was fetched last.
    fn pin(&mut self, revision: &str) -> Result<()> {
        let cached = self.cache.commit_of(revision);
        let look_up = || self.look_up(revision, "config.json");
        let answer = match &cached {
            _ if is_offline() => Err(anyhow!("HF_HUB_OFFLINE is set")),
            Some(_) => look_up(),
            None => with_retries(look_up),
        };
        match (answer, cached) {
            (Ok(Lookup::Found(Metadata { commit, .. })), _) => {
                self.commit = commit.context("the server names no commit (X-Repo-Commit); check HF_ENDPOINT")?;
                self.cache.set_commit_of(revision, &self.commit)
            }
            (Ok(Lookup::Missing { .. }), _) => bail!("the hub has no such model with a config.json at '{revision}'"),
            (Err(cause), Some(commit)) => {
                if !is_offline() {
                    note!("using the cached commit {commit}, since the hub cannot be asked: {cause:#}");
                }
                self.commit = commit;
                self.offline_cause = Some(format!("{cause:#}"));
                Ok(())
            }
            (Err(cause), None) => Err(cause.context("it is not in the cache")),
        }
    }

    fn file_url(&self, revision: &str, name: &str) -> String {
        let revision = utf8_percent_encode(revision, ESCAPED);
        let name = utf8_percent_encode(name, ESCAPED_IN_PATH);
        format!("{}/{}/resolve/{revision}/{name}", self.client.endpoint(), self.name)
    }

    fn look_up(&self, revision: &str, name: &str) -> Result<Lookup> {
        // The hub describes a large file in its redirect to the file's storage.
        let is_described = |response: &ureq::Response| response.has("x-linked-etag") && response.has("x-linked-size");
        let responses = self.client.follow("HEAD", &self.file_url(revision, name), None, is_described)?;
        let first_header = |name| responses.iter().find_map(|response| response.header(name));
        let last = responses.last().context("there is no response")?;
        let commit = first_header("x-repo-commit").filter(|commit| is_commit(commit)).map(str::to_owned);
        if last.status() == 404 {
            let is_final = commit.is_some() && last.header("x-error-code") == Some("EntryNotFound");
            return Ok(Lookup::Missing { is_final });
        }
        // The ETag becomes a file's name.
        let etag = first_header("x-linked-etag")
            .or(last.header("etag"))
            .map(|etag| etag.trim_start_matches("W/").trim_matches('"'))
            .filter(|etag| etag.len() >= 40 && etag.len() <= 128 && etag.bytes().all(|byte| byte.is_ascii_hexdigit()));
        let len = first_header("x-linked-size").or(last.header("content-length")).and_then(|len| len.parse().ok());
        Ok(Lookup::Found(Metadata { commit, etag: etag.map(str::to_owned), len }))
    }

    fn fetch_listing(&self) -> Result<Listing> {
        let mut url =
            format!("{}/api/models/{}/tree/{}?recursive=true", self.client.endpoint(), self.name, self.commit);
        let mut entries = Vec::new();
        for _ in 0..MAX_PAGES {
            let response = with_retries(|| self.client.get(&url, None))?;
            let next = response.header("link").and_then(next_page).map(str::to_owned);
            entries.extend(serde_json::from_reader::<_, Vec<Json>>(io::BufReader::new(response.into_reader()))?);
            match next {
                Some(next) => url = next,
                None => return self.cache.set_listing(&self.commit, &entries),
            }
        }
        bail!("the model has too many files to list")
    }

    /// The names of the files in one of the model's folders.
    pub fn list(&self, folder: &str) -> Result<Vec<String>> {
        let Some(listing) = &self.listing else {
            let cached = super::folder::file_names(&self.cache.snapshot_path(&self.commit, folder))?;
            if cached.is_empty() {
                self.assumed_missing.borrow_mut().insert(format!("{folder}/"));
            }
            return Ok(cached);
        };
        let names = listing.iter().filter_map(|path| path.strip_prefix(folder)?.strip_prefix('/'));
        Ok(names.filter(|name| !name.contains('/')).map(str::to_owned).collect())
    }

    /// Where a file is in the cache. `None` if the model has no such file.
    pub fn fetch(&self, name: &str) -> Result<Option<PathBuf>> {
        let path = self.cache.snapshot_path(&self.commit, name);
        if path.exists() {
            return Ok(Some(path));
        }
        let is_listed = self.listing.as_ref().map(|listing| listing.contains(name));
        if is_listed == Some(false) {
            return Ok(None);
        }
        if let Some(cause) = &self.offline_cause {
            ensure!(is_listed.is_none(), "it is not in the cache, and {cause}");
            if !self.cache.is_marked_missing(&self.commit, name) {
                self.assumed_missing.borrow_mut().insert(name.into());
            }
            return Ok(None);
        }
        let look_up = || match self.look_up(&self.commit, name)? {
            Lookup::Missing { .. } if is_listed.is_some() => bail!(Transient::new("the hub lists it, but answers 404")),
            lookup => Ok(lookup),
        };
        match with_retries(look_up)? {
            Lookup::Missing { is_final } => {
                if is_final {
                    self.cache.mark_missing(&self.commit, name);
                } else {
                    self.assumed_missing.borrow_mut().insert(name.into());
                }
                Ok(None)
            }
            Lookup::Found(Metadata { etag, len, .. }) => {
                let blob = etag.unwrap_or_else(|| format!("{}-{}", self.commit, utf8_percent_encode(name, ESCAPED)));
                self.cache.add(&self.commit, name, &blob, |partial| self.download(name, len, partial))?;
                Ok(Some(path))
            }
        }
    }

    /// Completes `partial`, which has what an earlier run fetched.
    fn download(&self, name: &str, len: Option<u64>, partial: &mut File) -> Result<()> {
        let style = ProgressStyle::with_template("fetching   [{bar:30}] {bytes}/{total_bytes} {eta:>3} {wide_msg}")?;
        let bar = ProgressBar::new(len.unwrap_or(0))
            .with_style(style.progress_chars("=> "))
            .with_message(name.to_owned())
            .with_finish(ProgressFinish::AndClear);
        let mut furthest = partial.metadata()?.len();
        loop {
            let outcome = with_retries(|| self.download_rest(name, len, partial, &bar));
            // Only attempts that get no further use up the retries.
            let reached = partial.metadata()?.len();
            if !outcome.as_ref().is_err_and(|error| error.is::<Transient>()) || reached <= furthest {
                return outcome;
            }
            furthest = reached;
        }
    }

    fn download_rest(&self, name: &str, len: Option<u64>, partial: &mut File, bar: &ProgressBar) -> Result<()> {
        let n_present = partial.metadata()?.len();
        if len == Some(n_present) {
            return Ok(());
        }
        let resumed_at = len.and_then(|len| (1..len).contains(&n_present).then_some(n_present));
        let response = self.client.get(&self.file_url(&self.commit, name), resumed_at)?;
        // A server may ignore the range, and send the whole file.
        let start = resumed_at.filter(|_| response.status() == 206).unwrap_or(0);
        let is_asked_range = |range: &str| range.starts_with(&format!("bytes {start}-"));
        ensure!(response.header("content-range").is_none_or(is_asked_range), "the server sent the wrong part of it");
        partial.set_len(start)?;
        partial.seek(io::SeekFrom::Start(start))?;
        bar.set_position(start);
        let n_bytes = start + http::copy_body(response, &mut bar.wrap_write(&mut *partial))?;
        match len {
            Some(len) if len != n_bytes => bail!(Transient::new(format!("{n_bytes} bytes came, not {len}"))),
            _ => Ok(()),
        }
    }

    /// Says which files the conversion did without, though the model may have them.
    pub fn report_assumptions(&self) {
        let names = Vec::from_iter(self.assumed_missing.take()).join(", ");
        if !names.is_empty() {
            let cause = self.offline_cause.as_deref().unwrap_or("the server does not list the model's files");
            note!("{cause}, so these are taken to be absent: {names}");
        }
    }
}

/// The next page's URL in a `Link` header.
fn next_page(links: &str) -> Option<&str> {
    let link = links.split(',').find(|link| link.contains("rel=\"next\""))?;
    Some(link.split_once('<')?.1.split_once('>')?.0)
}
