//! Reading and writing whole files.

use std::fmt::Display;
use std::fs;
use std::io::{self, BufReader, Read, Write};

use ::ggml_backend::exception::{Exception, catch};
use ggml_core::gguf::{File, Tensors};
use libc::FILE;

use crate::prelude::*;

/// A C stream that stays open while this is in use.
struct Stream(*mut FILE);

impl Read for Stream {
    fn read(&mut self, bytes: &mut [u8]) -> io::Result<usize> {
        // SAFETY: the stream is open, and the slice has room.
        match unsafe { (libc::fread(bytes.as_mut_ptr().cast(), 1, bytes.len(), self.0), libc::ferror(self.0)) } {
            (0, 1..) => Err(io::Error::last_os_error()),
            (count, _) => Ok(count),
        }
    }
}

impl Write for Stream {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        // SAFETY: the stream is open.
        let count = unsafe { libc::fwrite(bytes.as_ptr().cast(), 1, bytes.len(), self.0) };
        if count == bytes.len() { Ok(count) } else { Err(io::Error::last_os_error()) }
    }

    fn flush(&mut self) -> io::Result<()> {
        // SAFETY: the stream is open.
        if unsafe { libc::fflush(self.0) } == 0 { Ok(()) } else { Err(io::Error::last_os_error()) }
    }
}

impl Stream {
    /// The position, and the bytes after it.
    fn extent(&self) -> io::Result<(u64, u64)> {
        // SAFETY: the stream is open.
        unsafe {
            let start = ggml_os::ftello(self.0);
            let end = if start >= 0 && ggml_os::fseeko(self.0, 0, libc::SEEK_END) == 0 {
                ggml_os::ftello(self.0)
            } else {
                -1
            };
            if end < 0 || ggml_os::fseeko(self.0, start, libc::SEEK_SET) != 0 {
                return Err(io::Error::last_os_error());
            }
            Ok((start as u64, (end - start).max(0) as u64))
        }
    }
}

struct Fetcher<F> {
    fetch: F,
    position: u64,
    max_len: usize,
}

impl<F: FnMut(&mut [u8], u64) -> Result<usize, Exception>> Read for Fetcher<F> {
    fn read(&mut self, bytes: &mut [u8]) -> io::Result<usize> {
        let len = bytes.len().min(self.max_len);
        let count = if len == 0 {
            0
        } else {
            (self.fetch)(&mut bytes[..len], self.position).map_err(io::Error::other)?.min(len)
        };
        self.position += count as u64;
        Ok(count)
    }
}

/// Reads from a source, given with its position and the bytes after that. A failure is logged.
///
/// # Safety
/// `params.ctx` must be null or a place for a context.
unsafe fn read(
    what: impl Display,
    source: io::Result<(impl Read, (u64, u64))>,
    params: gguf_init_params,
) -> Option<Box<File>> {
    let tensors = match params {
        _ if params.ctx.is_null() => Tensors::Skip,
        gguf_init_params { no_alloc: true, .. } => Tensors::Describe,
        _ => Tensors::Load,
    };
    let result =
        source.map_err(ggml_gguf::Error::Io).and_then(|(source, (start, len))| File::read(source, start, len, tensors));
    let (file, context) = result.inspect_err(|error| error!("cannot read {what}: {error}")).ok()?;
    if let Some(context) = context {
        // SAFETY: `params.ctx` is a place for a context, as a context is made only if it is not null.
        unsafe { params.ctx.write(context.release().as_ptr().cast()) };
    }
    Some(Box::new(file))
}

/// A file without metadata or tensors, to be filled and written.
#[export]
pub extern "C" fn gguf_init_empty() -> Box<File> {
    Box::default()
}

/// Reads a file. On failure it logs the cause, and returns NULL.
#[export]
pub unsafe extern "C" fn gguf_init_from_file(fname: Arg<Text>, params: gguf_init_params) -> Option<Box<File>> {
    let source = fs::File::open(fname.path()).and_then(|file| {
        let len = file.metadata()?.len();
        Ok((BufReader::with_capacity(1 << 16, file), (0, len)))
    });
    // SAFETY: the header demands that `params.ctx` be null or a place for a context.
    unsafe { read(fname.path().display(), source, params) }
}

/// `gguf_init_from_file` from the position of an open stream, which must be able to seek.
#[export]
pub unsafe extern "C" fn gguf_init_from_file_ptr(file: *mut FILE, params: gguf_init_params) -> Option<Box<File>> {
    let stream = (!file.is_null()).then_some(Stream(file))?;
    // SAFETY: the header demands that `params.ctx` be null or a place for a context.
    unsafe { read("a GGUF stream", stream.extent().map(|extent| (stream, extent)), params) }
}

/// `gguf_init_from_file` from memory, which is not used after the call.
#[export]
pub unsafe extern "C" fn gguf_init_from_buffer(
    data: *const c_void,
    size: usize,
    params: gguf_init_params,
) -> Option<Box<File>> {
    let size = if data.is_null() { 0 } else { size };
    // SAFETY: the caller has that many bytes.
    unsafe { read("a GGUF buffer", Ok((array(data.cast::<u8>(), size), (0, size as u64))), params) }
}

/// `gguf_init_from_file` through `callback`, which is asked for at most `max_chunk_read` bytes at a time (any number if
/// that is 0), and for none beyond `max_expected_size`.
#[export]
pub unsafe extern "C" fn gguf_init_from_callback(
    callback: gguf_reader_callback_t,
    userdata: *mut c_void,
    max_chunk_read: usize,
    max_expected_size: u64,
    params: gguf_init_params,
) -> Option<Box<File>> {
    let callback = callback?;
    let fetch = |bytes: &mut [u8], offset| {
        // SAFETY: the caller vouches for its callback.
        catch(|| unsafe { callback.may_throw()(userdata, bytes.as_mut_ptr().cast(), offset, bytes.len()) })
    };
    let source = Fetcher { fetch, position: 0, max_len: if max_chunk_read == 0 { usize::MAX } else { max_chunk_read } };
    // SAFETY: the header demands that `params.ctx` be null or a place for a context.
    unsafe { read("a GGUF stream", Ok((source.take(max_expected_size), (0, max_expected_size))), params) }
}

/// Frees a file's metadata. A context of its tensors is freed on its own.
#[export]
pub extern "C" fn gguf_free(ctx: Option<Box<File>>) {
    drop(ctx);
}

/// The version of the format.
#[export]
pub extern "C" fn gguf_get_version(ctx: Arg<&File>) -> u32 {
    ctx.header.version()
}

/// The alignment of tensor data.
#[export]
pub extern "C" fn gguf_get_alignment(ctx: Arg<&File>) -> usize {
    ctx.header.alignment()
}

/// Where the tensor data starts in what was read.
#[export]
pub extern "C" fn gguf_get_data_offset(ctx: Arg<&File>) -> usize {
    ctx.data_offset() as usize
}

/// Writes a file: its metadata and, unless `only_meta`, the data of its tensors. On failure it logs the cause, and
/// returns false: a file that was there is then as before.
#[export]
pub extern "C" fn gguf_write_to_file(ctx: Arg<&File>, fname: Arg<Text>, only_meta: bool) -> bool {
    let written = ggml_os::replace_file(fname.path(), |out| ctx.write(out, only_meta));
    written.inspect_err(|error| error!("cannot write {}: {error}", fname.path().display())).is_ok()
}

/// `gguf_write_to_file` at the position of an open stream.
#[export]
pub unsafe extern "C" fn gguf_write_to_file_ptr(ctx: Arg<&File>, file: *mut FILE, only_meta: bool) -> bool {
    !file.is_null()
        && ctx.write(Stream(file), only_meta).inspect_err(|error| error!("cannot write a GGUF stream: {error}")).is_ok()
}

/// The bytes of a file up to its tensor data.
#[export]
pub extern "C" fn gguf_get_meta_size(ctx: Arg<&File>) -> usize {
    ctx.header.to_bytes().len()
}

/// Stores those bytes in `data`.
#[export]
pub unsafe extern "C" fn gguf_get_meta_data(ctx: Arg<&File>, data: *mut c_void) {
    let bytes = ctx.header.to_bytes();
    // SAFETY: the caller has room for them.
    unsafe { array_mut(data.cast(), bytes.len()) }.copy_from_slice(&bytes);
}
