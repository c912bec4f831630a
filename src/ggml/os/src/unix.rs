//! Linux and macOS.

use std::ffi::{CStr, CString, OsStr, c_int, c_void};
use std::fs::File;
use std::io;
use std::mem::MaybeUninit;
use std::os::fd::BorrowedFd;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::ptr::{self, NonNull};
use std::time::Duration;

/// Seeking in a `FILE *`, with 64-bit offsets.
pub use libc::{fseeko, ftello};

/// A path as C gives it.
pub fn path(bytes: &[u8]) -> &Path {
    OsStr::from_bytes(bytes).as_ref()
}

/// Reads some bytes at an offset. Threads may share the file.
pub fn read_at(file: &File, bytes: &mut [u8], offset: u64) -> io::Result<usize> {
    file.read_at(bytes, offset)
}

/// Duplicates a file descriptor of the C library, so that the file stays open after that is closed.
///
/// # Safety
/// The descriptor must be open.
pub unsafe fn duplicate(descriptor: c_int) -> io::Result<File> {
    // SAFETY: the caller promises that the descriptor is open, and it is borrowed only for this call.
    unsafe { BorrowedFd::borrow_raw(descriptor) }.try_clone_to_owned().map(File::from)
}

/// Uninitialised memory. The alignment is a power of two, and no less than a pointer's size.
pub fn allocate(size: usize, alignment: usize) -> Option<NonNull<c_void>> {
    let mut memory = ptr::null_mut();
    // SAFETY: `memory` is a local for the function to write, and a bad alignment is only an error.
    let status = unsafe { libc::posix_memalign(&mut memory, alignment, size) };
    if status == 0 { NonNull::new(memory) } else { None }
}

/// # Safety
/// The memory must come from [`allocate`], or be null, and not be used again.
pub unsafe fn deallocate(memory: *mut c_void) {
    // SAFETY: the caller promises that the memory is null or from `posix_memalign`, and is not used again.
    unsafe { libc::free(memory) }
}

/// Keeps a range from being paged out.
pub fn lock(range: *const [u8]) -> io::Result<()> {
    // SAFETY: the system checks the range, and changes none of its bytes.
    if unsafe { libc::mlock(range.cast(), range.len()) } == 0 { Ok(()) } else { Err(io::Error::last_os_error()) }
}

fn clock(id: libc::clockid_t) -> Duration {
    let mut time = libc::timespec { tv_sec: 0, tv_nsec: 0 };
    // SAFETY: `time` is a local for the function to write.
    unsafe { libc::clock_gettime(id, &mut time) };
    Duration::new(time.tv_sec as u64, time.tv_nsec as u32)
}

/// A clock that never goes back.
pub fn monotonic_time() -> Duration {
    clock(libc::CLOCK_MONOTONIC)
}

/// The CPU time of all threads of the process.
pub fn processor_time() -> Duration {
    clock(libc::CLOCK_PROCESS_CPUTIME_ID)
}

/// The folder of the library or program that this code is linked into.
pub fn own_folder() -> Option<PathBuf> {
    folder_of(own_folder as *const c_void)
}

/// The folder of the library or program that holds an address.
#[allow(clippy::not_unsafe_ptr_arg_deref, reason = "the address is only compared")]
fn folder_of(address: *const c_void) -> Option<PathBuf> {
    let mut info = MaybeUninit::uninit();
    // SAFETY: on success, `dladdr` has stored the name of the file that holds the address.
    let name = unsafe {
        (libc::dladdr(address, info.as_mut_ptr()) != 0).then(|| CStr::from_ptr(info.assume_init().dli_fname))
    };
    path(name?.to_bytes()).parent().map(Path::to_owned)
}

/// A shared library that is closed when dropped.
pub struct Library(NonNull<c_void>);

impl Library {
    /// # Safety
    /// The library's code runs, so it must be trusted. Nothing that came from it may be used once it is dropped.
    pub unsafe fn open(path: &Path) -> io::Result<Self> {
        let path = CString::new(path.as_os_str().as_bytes())?;
        // SAFETY: the caller trusts the library's initializers, and `path` is a C string. After a failure, `dlerror`
        // has a message.
        unsafe {
            NonNull::new(libc::dlopen(path.as_ptr(), libc::RTLD_NOW | libc::RTLD_LOCAL))
                .map(Self)
                .ok_or_else(|| io::Error::other(CStr::from_ptr(libc::dlerror()).to_string_lossy()))
        }
    }

    /// Null if there is none of this name.
    pub fn symbol(&self, name: &CStr) -> *mut c_void {
        // SAFETY: the library is open.
        unsafe { libc::dlsym(self.0.as_ptr(), name.as_ptr()) }
    }
}

impl Drop for Library {
    fn drop(&mut self) {
        // SAFETY: the handle is open, and the caller of `open` promised to use nothing from it after this.
        unsafe { libc::dlclose(self.0.as_ptr()) };
    }
}
