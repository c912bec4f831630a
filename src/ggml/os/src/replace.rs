//! Writing a file so that a failure leaves the old one whole.

use std::fs::{self, File};
use std::io::{self, BufWriter, Write};
use std::path::Path;
use std::sync::atomic::{AtomicU32, Ordering};

/// Lets `write` fill a new file, which then takes the place of `path`. Whoever has the old one mapped keeps it.
pub fn replace_file<T, E: From<io::Error>>(
    path: &Path,
    write: impl FnOnce(&mut dyn Write) -> Result<T, E>,
) -> Result<T, E> {
    static DRAFTS: AtomicU32 = AtomicU32::new(0);
    let fill = |file: File| {
        let mut out = BufWriter::new(file);
        let result = write(&mut out)?;
        Ok::<_, E>((result, out.into_inner().map_err(|error| error.into_error())?))
    };
    let target = fs::canonicalize(path).unwrap_or_else(|_| path.to_owned());
    let old = fs::metadata(&target).ok();
    if old.as_ref().is_some_and(|old| !old.is_file()) {
        return Ok(fill(File::create(&target)?)?.0);
    }
    let number = DRAFTS.fetch_add(1, Ordering::Relaxed);
    let draft = target.with_file_name(format!(".llama-{}-{number}.part", std::process::id()));
    let finish = |(result, file): (T, File)| {
        if let Some(old) = old {
            file.set_permissions(old.permissions())?;
            // A network file system may say only now that the disk is full.
            file.sync_data()?;
        }
        fs::rename(&draft, &target)?;
        Ok(result)
    };
    fill(File::create_new(&draft)?).and_then(finish).inspect_err(|_| _ = fs::remove_file(&draft))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_failed_write_leaves_the_old_file_and_nothing_else() {
        let folder = std::env::temp_dir().join(format!("llama-replace-{}", std::process::id()));
        fs::create_dir_all(&folder).unwrap();
        let path = folder.join("state");
        replace_file(&path, |out| out.write_all(b"old")).unwrap();
        let failed = replace_file(&path, |out| -> io::Result<()> {
            out.write_all(b"new")?;
            Err(io::ErrorKind::StorageFull.into())
        });
        assert_eq!(failed.unwrap_err().kind(), io::ErrorKind::StorageFull);
        assert_eq!((fs::read(&path).unwrap(), fs::read_dir(&folder).unwrap().count()), (b"old".to_vec(), 1));
        fs::remove_dir_all(folder).unwrap();
    }
}
