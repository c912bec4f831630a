//! Where the loader would have found an app's own libraries.
//!
//! The hook cannot let the loader search and answer only then: the loader would record our library under the app's
//! path, and resolve its `$ORIGIN` there.

use std::ffi::{CStr, c_char, c_uint, c_void};
use std::fs;
use std::path::{self, Path, PathBuf};

use ggml_os::Dependencies;
use goblin::elf::Elf;

use crate::{LIBGGML, LIBLLAMA, map};

pub const LIBSTDCXX: &str = "libstdc++.so.6";

/// `Dl_serpath`, of dlinfo(3).
#[repr(C)]
struct SearchPath {
    name: *const c_char,
    flags: c_uint,
}

/// The start of `Dl_serinfo`. Its paths follow, and then their names.
#[repr(C)]
#[derive(Clone, Copy, Default)]
struct SearchInfo {
    size: usize,
    count: c_uint,
}

/// The folders in which the loader looks for what an object needs, in its order.
///
/// # Safety
/// `object` must be the link map of a loaded object.
pub unsafe fn search_folders(object: *mut c_void) -> Vec<PathBuf> {
    let mut header = SearchInfo::default();
    // SAFETY: the caller promises a link map, which glibc takes as a handle. This request stores only the header.
    if unsafe { libc::dlinfo(object, libc::RTLD_DI_SERINFOSIZE, (&raw mut header).cast()) } != 0 {
        return Vec::new();
    }
    let mut info = vec![header; 1 + header.size.div_ceil(size_of::<SearchInfo>())];
    // SAFETY: the buffer starts with the header, and has the size that the header gives.
    if unsafe { libc::dlinfo(object, libc::RTLD_DI_SERINFO, info.as_mut_ptr().cast()) } != 0 {
        return Vec::new();
    }
    // SAFETY: the loader has stored `header.count` paths after the header.
    let paths = unsafe { std::slice::from_raw_parts(info.as_ptr().add(1).cast::<SearchPath>(), header.count as usize) };
    // SAFETY: each name is a C string in the buffer.
    paths.iter().map(|path| ggml_os::path(unsafe { CStr::from_ptr(path.name) }.to_bytes()).to_owned()).collect()
}

/// Whether a file is llama.cpp's library, and not ours, which does not need libggml-base.
fn is_from_llama_cpp(path: &Path) -> bool {
    map(path).is_ok_and(|file| Elf::parse(&file).is_ok_and(|elf| elf.libraries.contains(&"libggml-base.so.1")))
}

/// Looks in some folders, and then in the cache of `ldconfig`, which has each library's path as a C string.
pub fn find(name: &str, folders: &[PathBuf], is_wanted: fn(&Path) -> bool) -> Option<PathBuf> {
    let is_match = |path: &Path| path.is_file() && is_wanted(path);
    folders.iter().map(|folder| folder.join(name)).find(|path| is_match(path)).or_else(|| {
        let cache = fs::read("/etc/ld.so.cache").ok()?;
        let mut paths = cache.split(|&byte| byte == 0).map(ggml_os::path);
        paths.find(|path| path.is_absolute() && path.ends_with(name) && is_match(path)).map(Path::to_owned)
    })
}

/// The folder of the C++ runtime that an app's library would load, if that is newer than the one in `own_folders`.
///
/// A process has only one libstdc++, and the app's other libraries may need all of its own, as in a conda environment.
pub fn newer_runtime_folder(app_library: &Path, app_folders: &[PathBuf], own_folders: &[PathBuf]) -> Option<PathBuf> {
    // The real name is `libstdc++.so.6.0.N`.
    let version = |file: &Path| file.canonicalize().ok()?.extension()?.to_str()?.parse::<u32>().ok();
    let app_folders = [&Dependencies::read(app_library).ok()?.folders, app_folders].concat();
    let theirs = find(LIBSTDCXX, &app_folders, |_| true)?;
    let ours = find(LIBSTDCXX, own_folders, |_| true);
    if version(&theirs) > ours.as_deref().and_then(version) { Some(theirs.parent()?.into()) } else { None }
}

/// The libggml that comes with a library that we replace. `wanted` is that library's name or path, and `folders` are
/// where a name would be looked for.
pub fn find_app_ggml(soname: &'static str, wanted: &Path, folders: &[PathBuf]) -> Option<PathBuf> {
    if ![LIBLLAMA, LIBGGML].contains(&soname) {
        return None;
    }
    let is_name = wanted.file_name() == Some(wanted.as_os_str());
    let replaced = if is_name { find(wanted.to_str()?, folders, is_from_llama_cpp)? } else { wanted.to_owned() };
    // The process may change its directory before libggml asks.
    let replaced = path::absolute(replaced).ok().filter(|path| is_from_llama_cpp(path))?;
    if soname == LIBGGML {
        return Some(replaced);
    }
    let folders = [&Dependencies::read(&replaced).ok()?.folders, folders].concat();
    path::absolute(find(LIBGGML, &folders, is_from_llama_cpp)?).ok()
}
