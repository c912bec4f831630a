//! Rewriting a file that must keep its inode.
//!
//! The new contents are first appended to the old, and moved to the start only once they are whole. So a full disk or
//! a failing source shows while the old contents are intact, and no second file is needed.

use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom, Write};
use std::path::Path;
use std::sync::{Arc, Mutex, PoisonError, Weak};

use same_file::Handle;

use super::write_buffered;

const MOVE_BYTES: usize = 1 << 20;

static MAPPED_FILES: Mutex<Vec<Weak<Handle>>> = Mutex::new(Vec::new());

/// While it lives, this library refuses to rewrite a file in place, which would change it under its mappings.
pub struct MappedFileGuard {
    _file: Arc<Handle>,
}

impl MappedFileGuard {
    pub fn new(file: &File) -> io::Result<Self> {
        let file = Arc::new(Handle::from_file(file.try_clone()?)?);
        let mut mapped = MAPPED_FILES.lock().unwrap_or_else(PoisonError::into_inner);
        mapped.retain(|other| other.strong_count() > 0);
        mapped.push(Arc::downgrade(&file));
        Ok(Self { _file: file })
    }
}

fn is_mapped(file: &File) -> io::Result<bool> {
    let file = Handle::from_file(file.try_clone()?)?;
    let mapped = MAPPED_FILES.lock().unwrap_or_else(PoisonError::into_inner);
    Ok(mapped.iter().filter_map(Weak::upgrade).any(|other| *other == file))
}

/// `file` is `path`, open for writing.
pub fn rewrite<T, E: From<io::Error>>(
    path: &Path,
    mut file: &File,
    write: impl FnOnce(&mut dyn Write) -> Result<T, E>,
) -> Result<T, E> {
    if is_mapped(file)? {
        let cause = "a model is mapped from it, and it can be changed only in place";
        return Err(io::Error::new(io::ErrorKind::ResourceBusy, cause).into());
    }
    let old_len = file.seek(SeekFrom::End(0))?;
    let reader = if old_len > 0 { Some(File::open(path)?) } else { None };
    let append = || {
        let result = write_buffered(file, write)?;
        // A network file system may say only now that the disk is full.
        file.sync_data()?;
        Ok::<_, E>(result)
    };
    let result = append();
    if result.is_err() {
        // The first error is the one to report.
        let _ = file.set_len(old_len);
    }
    let result = result?;
    if let Some(reader) = reader {
        move_to_start(&reader, file, old_len)?;
    }
    Ok(result)
}

/// Drops the first `offset` bytes of a file. The two handles may share one position, as `/dev/fd` has it on macOS.
fn move_to_start(mut reader: &File, mut writer: &File, offset: u64) -> io::Result<()> {
    let mut buffer = vec![0; MOVE_BYTES];
    let mut moved = 0;
    loop {
        reader.seek(SeekFrom::Start(offset + moved))?;
        let len = reader.read(&mut buffer)?;
        if len == 0 {
            return writer.set_len(moved);
        }
        writer.seek(SeekFrom::Start(moved))?;
        writer.write_all(&buffer[..len])?;
        moved += len as u64;
    }
}
