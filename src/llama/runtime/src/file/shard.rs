//! One GGUF file of a model, and mappings of its parts.

use std::fs::File;
use std::io::{self, BufReader, Read};
use std::ops::Range;
use std::path::Path;
use std::sync::{Arc, OnceLock};
use std::time::SystemTime;

use anyhow::{Context, Result, anyhow, bail, ensure};
use ggml_gguf::{Header, TensorInfo};
use ggml_os::MappedFileGuard;
use memmap2::{MmapOptions, MmapRaw};

/// Bytes that are no file, and so cannot be mapped.
pub trait ReadAt: Send + Sync {
    /// Returns how many bytes it has read, which is 0 at the end.
    fn read_at(&self, buffer: &mut [u8], offset: u64) -> io::Result<usize>;
}

enum Source {
    File { file: File, modified: Option<SystemTime> },
    Stream(Arc<dyn ReadAt>),
}

/// Reads without moving the file's position, which the caller's own descriptor may share.
struct Cursor<'a> {
    source: &'a Source,
    offset: u64,
}

impl Read for Cursor<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let len = match self.source {
            Source::File { file, .. } => ggml_os::read_at(file, buffer, self.offset)?,
            Source::Stream(stream) => stream.read_at(buffer, self.offset)?,
        };
        self.offset += len as u64;
        Ok(len)
    }
}

pub(crate) struct Shard {
    source: Source,
    /// The bytes of the source from where the GGUF starts.
    extent: Range<u64>,
    whole: OnceLock<Result<MappedRange>>,
    guard: OnceLock<MappedFileGuard>,
}

impl Shard {
    pub fn open(path: &Path) -> Result<(Self, Header)> {
        let opened = File::open(path).map_err(Into::into).and_then(|file| Self::from_file(file, 0));
        opened.with_context(|| path.display().to_string())
    }

    pub fn from_file(file: File, start: u64) -> Result<(Self, Header)> {
        let metadata = file.metadata()?;
        ensure!(metadata.is_file(), "it is not a regular file");
        Self::new(Source::File { file, modified: metadata.modified().ok() }, start..metadata.len())
    }

    pub fn from_stream(stream: Arc<dyn ReadAt>, extent: Range<u64>) -> Result<(Self, Header)> {
        Self::new(Source::Stream(stream), extent)
    }

    fn new(source: Source, extent: Range<u64>) -> Result<(Self, Header)> {
        let extent = extent.start..extent.end.max(extent.start);
        let reader = BufReader::with_capacity(1 << 16, Cursor { source: &source, offset: extent.start });
        let header = Header::read(reader, extent.end - extent.start)?;
        Ok((Self { source, extent, whole: OnceLock::new(), guard: OnceLock::new() }, header))
    }

    pub fn locate(&self, header: &Header, tensor: &TensorInfo) -> Result<Range<usize>> {
        let Range { start, end } = header.tensor_range(tensor, self.extent.end - self.extent.start)?;
        Ok(usize::try_from(self.extent.start + start)?..usize::try_from(self.extent.start + end)?)
    }

    /// Fails if the file has been overwritten, since the offset then means nothing.
    pub fn read_at(&self, offset: usize, data: &mut [u8]) -> Result<()> {
        self.check_unchanged()?;
        Ok(Cursor { source: &self.source, offset: offset as u64 }.read_exact(data)?)
    }

    fn check_unchanged(&self) -> Result<()> {
        if let Source::File { file, modified } = &self.source {
            let now = file.metadata()?;
            let is_same = now.len() >= self.extent.end && now.modified().ok() == *modified;
            ensure!(is_same, "the file has changed since it was opened");
        }
        Ok(())
    }

    pub fn is_file(&self) -> bool {
        matches!(self.source, Source::File { .. })
    }

    fn file(&self) -> Result<&File> {
        let Source::File { file, .. } = &self.source else { bail!("a stream with no descriptor cannot be mapped") };
        Ok(file)
    }

    /// Maps a range in order to copy it.
    pub fn map_briefly(&self, range: Range<usize>) -> Result<MappedRange> {
        self.check_unchanged()?;
        let map = MmapOptions::new().offset(range.start as u64).len(range.len()).map_raw_read_only(self.file()?);
        Ok(MappedRange { map: Arc::new(map.context("cannot map the file")?), start: range.start })
    }

    /// Maps a range that stays in use.
    pub fn map(&self, range: Range<usize>) -> Result<MappedRange> {
        let mapped = self.map_briefly(range)?;
        if self.guard.get().is_none() {
            let _ = self.guard.set(MappedFileGuard::new(self.file()?)?);
        }
        Ok(mapped)
    }

    /// A mapping of all of the file, which is made once.
    pub fn whole(&self) -> Result<&MappedRange> {
        let whole = self.whole.get_or_init(|| self.map(0..self.extent.end as usize));
        whole.as_ref().map_err(|error| anyhow!("{error:#}"))
    }

    /// Takes a range out of the system's page cache.
    #[cfg_attr(not(target_os = "linux"), expect(unused_variables))]
    pub fn evict(&self, range: &Range<usize>) {
        #[cfg(target_os = "linux")]
        if let Source::File { file, .. } = &self.source {
            let descriptor = std::os::fd::AsRawFd::as_raw_fd(file);
            // SAFETY: the descriptor is open, and the call is only a hint.
            unsafe { libc::posix_fadvise(descriptor, range.start as _, range.len() as _, libc::POSIX_FADV_DONTNEED) };
        }
    }
}

/// How a mapped range will be read.
#[derive(Clone, Copy)]
pub(crate) enum Access {
    Soon,
    Random,
    /// Its pages are mapped at once.
    #[cfg(target_os = "linux")]
    Now,
}

/// A read-only mapping of a part of a file. Its methods take offsets in the file.
#[derive(Clone)]
pub(crate) struct MappedRange {
    pub map: Arc<MmapRaw>,
    pub start: usize,
}

impl MappedRange {
    pub fn bytes(&self, range: &Range<usize>) -> &[u8] {
        // SAFETY: the mapping lives as long as `self`. The manual rules out changing a file while it is mapped.
        let all = unsafe { std::slice::from_raw_parts(self.map.as_ptr(), self.map.len()) };
        &all[range.start - self.start..][..range.len()]
    }

    /// It is only a hint, so a refusal is no error.
    #[cfg_attr(not(unix), expect(unused_variables))]
    pub fn advise(&self, access: Access, range: &Range<usize>) {
        #[cfg(unix)]
        {
            let advice = match access {
                Access::Soon => memmap2::Advice::WillNeed,
                Access::Random => memmap2::Advice::Random,
                #[cfg(target_os = "linux")]
                Access::Now => memmap2::Advice::PopulateRead,
            };
            let _ = self.map.advise_range(advice, range.start - self.start, range.len());
        }
    }
}
