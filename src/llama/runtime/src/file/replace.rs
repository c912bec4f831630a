//! Writing a file so that a failure leaves the old one whole.

use std::fs::{self, File};
use std::io::{BufWriter, Write};
use std::path::Path;
use std::sync::atomic::{AtomicU32, Ordering};

use anyhow::{Context, Result};

/// Lets `write` fill a new file, which then takes the place of `path`. Whoever has the old one mapped keeps it.
pub fn replace_file<T>(path: &Path, write: impl FnOnce(&mut dyn Write) -> Result<T>) -> Result<T> {
    static DRAFTS: AtomicU32 = AtomicU32::new(0);
    let fill = |file: File| {
        let mut out = BufWriter::new(file);
        let result = write(&mut out)?;
        anyhow::Ok((result, out.into_inner().map_err(|error| error.into_error())?))
    };
    let replace = || {
        let target = fs::canonicalize(path).unwrap_or_else(|_| path.to_owned());
        let old = fs::metadata(&target).ok();
        if old.as_ref().is_some_and(|old| !old.is_file()) {
            return Ok(fill(File::create(&target)?)?.0);
        }
        let number = DRAFTS.fetch_add(1, Ordering::Relaxed);
        let draft = target.with_file_name(format!(".llama-{}-{number}.part", std::process::id()));
        let finish = |(result, file): (T, File)| {
            old.map(|old| file.set_permissions(old.permissions())).transpose()?;
            fs::rename(&draft, &target)?;
            anyhow::Ok(result)
        };
        fill(File::create_new(&draft)?).and_then(finish).inspect_err(|_| _ = fs::remove_file(&draft))
    };
    replace().with_context(|| format!("cannot write {}", path.display()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_failed_write_leaves_the_old_file_and_nothing_else() {
        let folder = std::env::temp_dir().join(format!("llama-replace-{}", std::process::id()));
        fs::create_dir_all(&folder).unwrap();
        let path = folder.join("state");
        replace_file(&path, |out| Ok(out.write_all(b"old")?)).unwrap();
        let failed = replace_file(&path, |out| -> Result<()> {
            out.write_all(b"new")?;
            anyhow::bail!("the disk is full")
        });
        assert!(format!("{:#}", failed.unwrap_err()).ends_with("state: the disk is full"));
        assert_eq!((fs::read(&path).unwrap(), fs::read_dir(&folder).unwrap().count()), (b"old".to_vec(), 1));
        fs::remove_dir_all(folder).unwrap();
    }
}
