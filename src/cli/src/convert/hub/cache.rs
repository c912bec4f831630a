//! huggingface_hub's cache. A file's bytes are in `blobs/ETAG`, and `snapshots/COMMIT/NAME` links to them.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use serde_json::{Map, Value as Json, json};

use super::{is_commit, variable};

/// The paths of a commit's files.
pub type Listing = BTreeSet<String>;

/// The version of the files in `trees/`.
const LISTING_FORMAT: u32 = 1;

/// A path from a variable, in which a first `~` is the home folder.
fn path_variable(name: &str) -> Option<PathBuf> {
    let path = PathBuf::from(variable(name)?);
    match path.strip_prefix("~") {
        Ok(rest) => Some(std::env::home_dir()?.join(rest)),
        Err(_) => Some(path),
    }
}

fn hf_home() -> Option<PathBuf> {
    let caches = || path_variable("XDG_CACHE_HOME").or_else(|| Some(std::env::home_dir()?.join(".cache")));
    path_variable("HF_HOME").or_else(|| Some(caches()?.join("huggingface")))
}

/// The access token, from the environment or from `hf auth login`.
pub fn token() -> Option<String> {
    let stored = || fs::read_to_string(path_variable("HF_TOKEN_PATH").or_else(|| Some(hf_home()?.join("token")))?).ok();
    let token = variable("HF_TOKEN").or_else(|| variable("HUGGING_FACE_HUB_TOKEN")).or_else(stored)?;
    Some(token.trim_start_matches('\u{FEFF}').trim().to_owned()).filter(|token| !token.is_empty())
}

fn create_parent(path: &Path) -> io::Result<()> {
    path.parent().map_or(Ok(()), fs::create_dir_all)
}

/// Other processes see the old contents or the new.
fn write_whole(path: &Path, text: &str) -> io::Result<()> {
    create_parent(path)?;
    ggml_os::replace_file(path, |out| out.write_all(text.as_bytes()))
}

/// Opens a file as it is, or creates it.
fn open_to_write(path: &Path) -> Result<File> {
    let file = create_parent(path).and_then(|()| File::options().write(true).create(true).truncate(false).open(path));
    file.with_context(|| format!("cannot write {}", path.display()))
}

/// One model's part of the cache.
pub struct Cache {
    folder: PathBuf,
    locks: PathBuf,
}

impl Cache {
    pub fn of(model: &str) -> Result<Self> {
        let root = path_variable("HF_HUB_CACHE")
            .or_else(|| path_variable("HUGGINGFACE_HUB_CACHE"))
            .or_else(|| Some(hf_home()?.join("hub")))
            .context("set HF_HOME to a folder for downloads")?;
        let name = format!("models--{}", model.replace('/', "--"));
        Ok(Self { folder: root.join(&name), locks: root.join(".locks").join(&name) })
    }

    /// The commit that a revision stood for when it was last fetched.
    pub fn commit_of(&self, revision: &str) -> Option<String> {
        let named = fs::read_to_string(self.folder.join("refs").join(revision));
        let commit = named.as_deref().map_or(revision, str::trim);
        (is_commit(commit) && self.snapshot_path(commit, "config.json").exists()).then(|| commit.to_owned())
    }

    pub fn set_commit_of(&self, revision: &str, commit: &str) -> Result<()> {
        // A cache that is up to date may be read-only.
        if revision == commit || self.commit_of(revision).as_deref() == Some(commit) {
            return Ok(());
        }
        let path = self.folder.join("refs").join(revision);
        write_whole(&path, commit).with_context(|| format!("cannot write {}", path.display()))
    }

    fn listing_path(&self, commit: &str) -> PathBuf {
        self.folder.join("trees").join(format!("{commit}.json"))
    }

    pub fn listing(&self, commit: &str) -> Option<Listing> {
        let tree: Json = serde_json::from_slice(&fs::read(self.listing_path(commit)).ok()?).ok()?;
        let files = tree["files"].as_object().filter(|_| tree["format_version"] == LISTING_FORMAT)?;
        Some(files.keys().cloned().collect())
    }

    /// `entries` are those of the hub's `tree` endpoint.
    pub fn set_listing(&self, commit: &str, entries: &[Json]) -> Result<Listing> {
        let mut files = Map::new();
        for entry in entries.iter().filter(|entry| entry["type"] == "file") {
            let fields = [
                ("size", &entry["size"]),
                ("blob_id", &entry["oid"]),
                ("lfs_sha256", &entry["lfs"]["oid"]),
                ("lfs_size", &entry["lfs"]["size"]),
                ("xet_hash", &entry["xetHash"]),
            ];
            let given = fields.into_iter().filter(|(_, value)| !value.is_null());
            let path = entry["path"].as_str().context("a file has no path")?;
            files.insert(path.into(), given.map(|(key, value)| (key, value.clone())).collect());
        }
        ensure!(files.contains_key("config.json"), "the listing lacks a file that the model has");
        let listing = files.keys().cloned().collect();
        // Without the file, the next run asks again.
        _ = write_whole(
            &self.listing_path(commit),
            &json!({"format_version": LISTING_FORMAT, "files": files}).to_string(),
        );
        Ok(listing)
    }

    pub fn snapshot_path(&self, commit: &str, name: &str) -> PathBuf {
        self.folder.join("snapshots").join(commit).join(name)
    }

    fn missing_marker(&self, commit: &str, name: &str) -> PathBuf {
        self.folder.join(".no_exist").join(commit).join(name)
    }

    pub fn is_marked_missing(&self, commit: &str, name: &str) -> bool {
        self.missing_marker(commit, name).is_file()
    }

    pub fn mark_missing(&self, commit: &str, name: &str) {
        // Without the marker, the next run asks again.
        _ = write_whole(&self.missing_marker(commit, name), "");
    }

    /// Adds a file to a snapshot. Unless the blob is there already, `download` completes its partial file.
    pub fn add(
        &self,
        commit: &str,
        name: &str,
        blob: &str,
        download: impl FnOnce(&mut File) -> Result<()>,
    ) -> Result<()> {
        // huggingface_hub takes the same lock.
        let lock = open_to_write(&self.locks.join(format!("{blob}.lock")))?;
        // Some network file systems have no locks.
        if let Err(error) = lock.lock()
            && error.kind() != io::ErrorKind::Unsupported
        {
            return Err(error).context("cannot lock the cache");
        }
        let path = self.snapshot_path(commit, name);
        if path.exists() {
            return Ok(());
        }
        let blob_path = self.folder.join("blobs").join(blob);
        if !blob_path.exists() {
            let partial_path = self.folder.join("blobs").join(format!("{blob}.incomplete"));
            let mut partial = open_to_write(&partial_path)?;
            download(&mut partial)?;
            partial.sync_data()?;
            drop(partial);
            fs::rename(partial_path, &blob_path)?;
        }
        create_parent(&path)?;
        // A link whose blob was deleted may be in the way. A marker would make transformers skip the file.
        _ = fs::remove_file(&path);
        _ = fs::remove_file(self.missing_marker(commit, name));
        let mut target = PathBuf::from_iter(Path::new(name).components().map(|_| ".."));
        target.extend(["..", "blobs", blob]);
        // Like huggingface_hub, keep the file itself in the snapshot where there can be no links.
        let linked = symlink(&target, &path).or_else(|_| fs::rename(&blob_path, &path));
        linked.with_context(|| format!("cannot write {}", path.display()))
    }
}

fn symlink(target: &Path, link: &Path) -> io::Result<()> {
    #[cfg(unix)]
    return std::os::unix::fs::symlink(target, link);
    #[cfg(windows)]
    return std::os::windows::fs::symlink_file(target, link);
}
