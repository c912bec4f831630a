//! Reading a GGUF file from a C stream.

use std::io;
use std::ptr::NonNull;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use anyhow::{Context, Result};
use libc::FILE;
use llama_runtime::{ModelFile, ReadAt};

/// A stream with no descriptor, as from `fmemopen` or `fopencookie`. `None` once the call that lent it has returned.
struct LentStream(Mutex<Option<NonNull<FILE>>>);

// SAFETY: any thread may use a C stream, and the lock keeps a seek and its read together.
unsafe impl Send for LentStream {}
// SAFETY: as for `Send`.
unsafe impl Sync for LentStream {}

impl LentStream {
    fn lock(&self) -> MutexGuard<'_, Option<NonNull<FILE>>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl ReadAt for LentStream {
    fn read_at(&self, buffer: &mut [u8], offset: u64) -> io::Result<usize> {
        let stream = self.lock();
        let file = stream.ok_or_else(|| io::Error::other("its stream could be read only while it was loaded"))?;
        // SAFETY: the stream is open until its `Loan` ends, and `buffer` has the length that is given.
        unsafe {
            seek(file, offset as i64, libc::SEEK_SET)?;
            let len = libc::fread(buffer.as_mut_ptr().cast(), 1, buffer.len(), file.as_ptr());
            if len == 0 && libc::ferror(file.as_ptr()) != 0 { Err(io::Error::last_os_error()) } else { Ok(len) }
        }
    }
}

/// Gives the stream back, at the position that it had, when it is dropped.
struct Loan {
    stream: Arc<LentStream>,
    position: u64,
}

impl Drop for Loan {
    fn drop(&mut self) {
        if let Some(file) = self.stream.lock().take() {
            // SAFETY: a loan ends before the call that was given the stream returns.
            let _ = unsafe { seek(file, self.position as i64, libc::SEEK_SET) };
        }
    }
}

/// Returns the new position.
///
/// # Safety
/// The stream must be open.
unsafe fn seek(file: NonNull<FILE>, offset: i64, origin: libc::c_int) -> io::Result<u64> {
    // SAFETY: the stream is open.
    let position = unsafe {
        if ggml_os::fseeko(file.as_ptr(), offset, origin) == 0 { ggml_os::ftello(file.as_ptr()) } else { -1 }
    };
    u64::try_from(position).map_err(|_| io::Error::last_os_error())
}

/// Gives `load` the GGUF that starts at a stream's position, which stays where it is.
///
/// # Safety
/// `file` must be null or an open stream.
pub(crate) unsafe fn with_stream<T>(file: *mut FILE, load: impl FnOnce(ModelFile) -> Result<T>) -> Result<T> {
    let file = NonNull::new(file).context("the file is NULL")?;
    // SAFETY: the stream is open. Seeking also flushes it, so that its descriptor shows what was written to it.
    let position = unsafe { seek(file, 0, libc::SEEK_CUR) }.context("the stream cannot seek")?;
    // SAFETY: the stream is open.
    let descriptor = unsafe { libc::fileno(file.as_ptr()) };
    if descriptor >= 0 {
        // SAFETY: the descriptor of an open stream is open.
        return load(ModelFile::from_file(unsafe { ggml_os::duplicate(descriptor) }?, position)?);
    }
    let loan = Loan { stream: Arc::new(LentStream(Mutex::new(Some(file)))), position };
    // SAFETY: the stream is open.
    let end = unsafe { seek(file, 0, libc::SEEK_END) }.context("the stream cannot seek to its end")?;
    load(ModelFile::from_stream(loan.stream.clone(), position..end)?)
}
