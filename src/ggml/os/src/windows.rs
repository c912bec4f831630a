//! Windows. `unix.rs` documents each function, and what makes it safe to call.
#![allow(clippy::missing_safety_doc)]

use std::ffi::{CStr, OsString, c_int, c_void};
use std::fs::File;
use std::io;
use std::os::windows::ffi::{OsStrExt, OsStringExt};
use std::os::windows::fs::FileExt;
use std::os::windows::io::{BorrowedHandle, RawHandle};
use std::path::{Path, PathBuf};
use std::ptr::{self, NonNull};
use std::time::Duration;

use windows_sys::Win32::Foundation::{FILETIME, FreeLibrary};
use windows_sys::Win32::System::LibraryLoader::{
    GET_MODULE_HANDLE_EX_FLAG_FROM_ADDRESS, GET_MODULE_HANDLE_EX_FLAG_UNCHANGED_REFCOUNT, GetModuleFileNameW,
    GetModuleHandleExW, GetProcAddress, LoadLibraryW,
};
use windows_sys::Win32::System::Memory::VirtualLock;
use windows_sys::Win32::System::Performance::{QueryPerformanceCounter, QueryPerformanceFrequency};
use windows_sys::Win32::System::Threading::{GetCurrentProcess, GetProcessTimes};

unsafe extern "C" {
    #[link_name = "_fseeki64"]
    pub fn fseeko(stream: *mut libc::FILE, offset: i64, origin: c_int) -> c_int;
    #[link_name = "_ftelli64"]
    pub fn ftello(stream: *mut libc::FILE) -> i64;
}

/// Paths are UTF-8. Other bytes give the empty path, which names no file.
pub fn path(bytes: &[u8]) -> &Path {
    str::from_utf8(bytes).unwrap_or_default().as_ref()
}

/// Here this also moves the file's position.
pub fn read_at(file: &File, bytes: &mut [u8], offset: u64) -> io::Result<usize> {
    file.seek_read(bytes, offset)
}

pub unsafe fn duplicate(descriptor: c_int) -> io::Result<File> {
    // SAFETY: the caller promises that the descriptor is open, so it has an open handle.
    unsafe { BorrowedHandle::borrow_raw(libc::get_osfhandle(descriptor) as RawHandle) }
        .try_clone_to_owned()
        .map(File::from)
}

pub fn allocate(size: usize, alignment: usize) -> Option<NonNull<c_void>> {
    // SAFETY: the function checks the alignment.
    NonNull::new(unsafe { libc::aligned_malloc(size, alignment) })
}

pub unsafe fn deallocate(memory: *mut c_void) {
    // SAFETY: the caller promises that the memory is null or from `aligned_malloc`, and is not used again.
    unsafe { libc::aligned_free(memory) }
}

pub fn lock(range: *const [u8]) -> io::Result<()> {
    // SAFETY: the system checks the range, and changes none of its bytes.
    if unsafe { VirtualLock(range.cast(), range.len()) } != 0 { Ok(()) } else { Err(io::Error::last_os_error()) }
}

pub fn monotonic_time() -> Duration {
    let mut ticks = 0;
    let mut per_second = 1;
    // SAFETY: the pointers are to locals, for the system to write.
    unsafe { (QueryPerformanceCounter(&mut ticks), QueryPerformanceFrequency(&mut per_second)) };
    Duration::from_nanos((ticks as u128 * 1_000_000_000 / per_second as u128) as u64)
}

pub fn processor_time() -> Duration {
    let [mut start, mut end, mut kernel, mut user] = [FILETIME::default(); 4];
    // SAFETY: the pointers are to locals, for the system to write.
    unsafe { GetProcessTimes(GetCurrentProcess(), &mut start, &mut end, &mut kernel, &mut user) };
    let ticks = |time: FILETIME| u64::from(time.dwHighDateTime) << 32 | u64::from(time.dwLowDateTime);
    Duration::from_nanos(100 * (ticks(kernel) + ticks(user)))
}

pub fn own_folder() -> Option<PathBuf> {
    folder_of(own_folder as *const c_void)
}

#[allow(clippy::not_unsafe_ptr_arg_deref, reason = "the address is only compared")]
fn folder_of(address: *const c_void) -> Option<PathBuf> {
    let flags = GET_MODULE_HANDLE_EX_FLAG_FROM_ADDRESS | GET_MODULE_HANDLE_EX_FLAG_UNCHANGED_REFCOUNT;
    let mut module = ptr::null_mut();
    let mut name = vec![0; 1 << 15];
    // SAFETY: with these flags the name is any address in the module, and the buffer has the length that is given.
    let len = unsafe {
        (GetModuleHandleExW(flags, address.cast(), &mut module) != 0)
            .then(|| GetModuleFileNameW(module, name.as_mut_ptr(), name.len() as u32))
    };
    Path::new(&OsString::from_wide(&name[..len? as usize])).parent().map(Path::to_owned)
}

pub struct Library(NonNull<c_void>);

impl Library {
    pub unsafe fn open(path: &Path) -> io::Result<Self> {
        let path: Vec<u16> = path.as_os_str().encode_wide().chain([0]).collect();
        // SAFETY: the caller trusts the library's initializers, and the path ends with NUL.
        NonNull::new(unsafe { LoadLibraryW(path.as_ptr()) }).map(Self).ok_or_else(io::Error::last_os_error)
    }

    pub fn symbol(&self, name: &CStr) -> *mut c_void {
        // SAFETY: the library is open.
        unsafe { GetProcAddress(self.0.as_ptr(), name.as_ptr().cast()) }.map_or(ptr::null_mut(), |address| address as _)
    }
}

impl Drop for Library {
    fn drop(&mut self) {
        // SAFETY: the handle is open, and the caller of `open` promised to use nothing from it after this.
        unsafe { FreeLibrary(self.0.as_ptr()) };
    }
}
