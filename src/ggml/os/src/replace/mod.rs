//! Saving to a path as `fopen` would, except that a failure leaves the old file whole.
//!
//! The new contents go to a temporary file, the draft, which is then renamed over the path. Where that would change
//! more than the contents, or is not possible, the file is rewritten in place.

mod draft;
mod in_place;
#[cfg(all(test, unix))]
mod tests;

use std::fs::{self, File};
use std::io::{self, BufWriter, Seek, Write};
use std::path::{Path, PathBuf};

use draft::Draft;
pub use in_place::MappedFileGuard;

/// Linux's limit for resolving one path.
const MAX_SYMLINKS: usize = 40;

/// Replaces the contents of the file at `path` with what `write` writes, or creates the file.
pub fn replace_file<T, E: From<io::Error>>(
    path: &Path,
    write: impl FnOnce(&mut dyn Write) -> Result<T, E>,
) -> Result<T, E> {
    // Opening it asks the system whether we may write to it, which a rename would not.
    let old = match File::options().write(true).open(path) {
        Ok(old) => old,
        Err(error) if error.kind() == io::ErrorKind::NotFound => {
            let target = directory_entry(path).ok_or(error)?;
            let mut draft = Draft::for_new_file(&target)?;
            let result = write_buffered(draft.file(), write)?;
            draft.rename_to(&target)?;
            return Ok(result);
        }
        Err(error) => return Err(error.into()),
    };
    if !old.metadata()?.is_file() {
        return write_buffered(&old, write);
    }
    let replacement = directory_entry(path).and_then(|target| Some((Draft::to_replace(&old, &target)?, target)));
    let Some((mut draft, target)) = replacement else { return in_place::rewrite(path, &old, write) };

    let result = write_buffered(draft.file(), write)?;
    // A network file system may say only now that the disk is full.
    draft.file().sync_data()?;
    if draft.rename_to(&target).is_err() {
        draft.file().rewind()?;
        in_place::rewrite(path, &old, |out| io::copy(&mut draft.file(), out))?;
    }
    Ok(result)
}

fn write_buffered<T, E: From<io::Error>>(
    file: &File,
    write: impl FnOnce(&mut dyn Write) -> Result<T, E>,
) -> Result<T, E> {
    let mut out = BufWriter::new(file);
    let result = write(&mut out)?;
    out.flush()?;
    Ok(result)
}

/// Where a path leads through its symbolic links, whether or not a file is there. `None` if it leads to a descriptor,
/// as `/dev/stdout` does, or into no folder.
fn directory_entry(path: &Path) -> Option<PathBuf> {
    let mut path = std::path::absolute(path).ok()?;
    for _ in 0..MAX_SYMLINKS {
        let folder = fs::canonicalize(path.parent()?).ok()?;
        if folder.ends_with("fd") && (folder.starts_with("/proc") || folder.starts_with("/dev/fd")) {
            return None;
        }
        match fs::read_link(&path) {
            Ok(link) => path = folder.join(link),
            Err(_) => return Some(path),
        }
    }
    None
}
