//! One open file, and its mapping.

use std::fs::File;
use std::io::{self, BufReader, Read};
use std::ops::Range;
use std::path::Path;
use std::sync::{Arc, OnceLock};

use anyhow::{Context, Result, anyhow, ensure};
use ggml_gguf::{Header, TensorInfo};
use memmap2::{MmapOptions, MmapRaw};

/// How a mapped range will be read.
#[derive(Clone, Copy)]
pub(crate) enum Access {
    Soon,
    Random,
    /// Its pages are mapped at once.
    #[cfg(target_os = "linux")]
    Now,
}

pub(crate) struct Shard {
    file: File,
    /// The bytes of the file from where the GGUF starts.
    extent: Range<u64>,
    map: OnceLock<io::Result<Arc<MmapRaw>>>,
}

/// Reads without moving the file's position, which the caller's own descriptor may share.
struct Cursor<'a>(&'a File, u64);

impl Read for Cursor<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        ggml_os::read_at(self.0, buffer, self.1).inspect(|&len| self.1 += len as u64)
    }
}

impl Shard {
    pub fn open(path: &Path) -> Result<(Self, Header)> {
        let opened = File::open(path).map_err(Into::into).and_then(|file| Self::read(file, 0));
        opened.with_context(|| path.display().to_string())
    }

    pub fn read(file: File, start: u64) -> Result<(Self, Header)> {
        let metadata = file.metadata()?;
        ensure!(metadata.is_file(), "it is not a regular file");
        let extent = start..metadata.len().max(start);
        let header = Header::read(BufReader::with_capacity(1 << 16, Cursor(&file, start)), extent.end - start)?;
        Ok((Self { file, extent, map: OnceLock::new() }, header))
    }

    pub fn locate(&self, header: &Header, tensor: &TensorInfo) -> Result<Range<usize>> {
        let Range { start, end } = header.tensor_range(tensor, self.extent.end - self.extent.start)?;
        Ok(usize::try_from(self.extent.start + start)?..usize::try_from(self.extent.start + end)?)
    }

    pub fn read_at(&self, offset: usize, data: &mut [u8]) -> io::Result<()> {
        Cursor(&self.file, offset as u64).read_exact(data)
    }

    pub fn map(&self) -> Result<&Arc<MmapRaw>> {
        let map = || MmapOptions::new().len(self.extent.end as usize).map_raw_read_only(&self.file).map(Arc::new);
        self.map.get_or_init(map).as_ref().map_err(|error| anyhow!("cannot map the file: {error}"))
    }

    pub fn mapped(&self, range: Range<usize>) -> Result<&[u8]> {
        let map = self.map()?;
        // SAFETY: the mapping lives as long as `self`. Changing a file while it is loaded is ruled out in the manual.
        Ok(&unsafe { std::slice::from_raw_parts(map.as_ptr(), map.len()) }[range])
    }

    /// Tells the kernel how a mapped range will be read. It is only a hint, so a refusal is no error.
    #[cfg_attr(not(unix), expect(unused_variables))]
    pub fn advise(&self, access: Access, range: &Range<usize>) {
        #[cfg(unix)]
        if let Some(Ok(map)) = self.map.get() {
            let advice = match access {
                Access::Soon => memmap2::Advice::WillNeed,
                Access::Random => memmap2::Advice::Random,
                #[cfg(target_os = "linux")]
                Access::Now => memmap2::Advice::PopulateRead,
            };
            let _ = map.advise_range(advice, range.start, range.len());
        }
    }

    /// Takes a mapped range out of this process's resident memory.
    #[cfg_attr(not(unix), expect(unused_variables))]
    pub fn release(&self, range: &Range<usize>) {
        #[cfg(unix)]
        if let Some(Ok(map)) = self.map.get() {
            // SAFETY: the pages are the file's and were never written, so they read the same afterwards.
            let _ = unsafe { map.unchecked_advise_range(memmap2::UncheckedAdvice::DontNeed, range.start, range.len()) };
        }
    }

    /// Takes a range out of the system's page cache.
    #[cfg_attr(not(target_os = "linux"), expect(unused_variables))]
    pub fn evict(&self, range: &Range<usize>) {
        #[cfg(target_os = "linux")]
        // SAFETY: the descriptor is open, and the call is only a hint.
        unsafe {
            use std::os::fd::AsRawFd;
            libc::posix_fadvise(self.file.as_raw_fd(), range.start as _, range.len() as _, libc::POSIX_FADV_DONTNEED);
        }
    }
}
