//! Weights on disk, each in a file that is named after its hash.

use std::path::{Path, PathBuf};
use std::{fs, io, process, thread};

use crate::protocol::hash;

fn path(folder: &Path, hash: u64) -> PathBuf {
    folder.join(format!("{hash:016x}"))
}

/// A damaged file counts as missing.
pub fn load(folder: &Path, wanted: u64) -> Option<Vec<u8>> {
    fs::read(path(folder, wanted)).ok().filter(|bytes| hash(bytes) == wanted)
}

pub fn store(folder: &Path, bytes: &[u8]) -> io::Result<()> {
    let path = path(folder, hash(bytes));
    // Other clients and servers must never see a part of it.
    let partial = path.with_extension(format!("{}-{:?}", process::id(), thread::current().id()));
    fs::write(&partial, bytes).and_then(|()| fs::rename(&partial, path)).inspect_err(|_| _ = fs::remove_file(&partial))
}
