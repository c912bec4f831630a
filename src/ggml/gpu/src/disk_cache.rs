//! Compiled kernels on disk. A file that is missing, damaged or cannot be written costs only time.

use std::path::PathBuf;
use std::{env, fs, process, thread};

use xxhash_rust::xxh3::{xxh3_64, xxh3_128};

fn folder() -> Option<PathBuf> {
    if let Some(chosen) = env::var_os("GUANACO_KERNEL_CACHE") {
        return (!chosen.is_empty()).then(|| chosen.into());
    }
    let caches = env::var_os("XDG_CACHE_HOME").filter(|folder| !folder.is_empty()).map(PathBuf::from);
    Some(caches.or_else(|| Some(env::home_dir()?.join(".cache")))?.join("guanaco/kernels"))
}

/// One file of the cache.
pub struct CacheFile(Option<PathBuf>);

impl CacheFile {
    /// `key` must name all that the contents depend on: the source, the compiler and its target.
    pub fn new(key: &str) -> Self {
        Self(folder().map(|folder| folder.join(format!("{:032x}", xxh3_128(key.as_bytes())))))
    }

    pub fn read(&self) -> Option<Vec<u8>> {
        let file = fs::read(self.0.as_ref()?).ok()?;
        let (contents, checksum) = file.split_last_chunk()?;
        (xxh3_64(contents).to_le_bytes() == *checksum).then(|| contents.to_vec())
    }

    pub fn write(&self, contents: &[u8]) {
        let Some(path) = &self.0 else { return };
        let draft = path.with_extension(format!("{}-{:?}", process::id(), thread::current().id()));
        let written = fs::create_dir_all(path.with_file_name(""))
            .and_then(|()| fs::write(&draft, [contents, &xxh3_64(contents).to_le_bytes()].concat()))
            .and_then(|()| fs::rename(&draft, path));
        if written.is_err() {
            let _ = fs::remove_file(draft);
        }
    }

    pub fn remove(&self) {
        if let Some(path) = &self.0 {
            let _ = fs::remove_file(path);
        }
    }

    /// The file's contents, or else what `make` gives, which is kept.
    pub fn read_or<E>(&self, make: impl FnOnce() -> Result<Vec<u8>, E>) -> Result<Vec<u8>, E> {
        self.read().map_or_else(|| make().inspect(|contents| self.write(contents)), Ok)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_damaged_file_is_made_again() {
        let path = env::temp_dir().join(format!("guanaco-kernel-{}", process::id()));
        let file = CacheFile(Some(path.clone()));
        let read_or = |contents: &[u8]| file.read_or(|| Ok::<_, ()>(contents.to_vec())).unwrap();
        assert_eq!(read_or(b"first"), b"first");
        assert_eq!(read_or(b"second"), b"first");
        fs::write(&path, &fs::read(&path).unwrap()[1..]).unwrap();
        assert_eq!(read_or(b"third"), b"third");
        fs::remove_file(path).unwrap();
    }
}
