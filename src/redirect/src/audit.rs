//! The hook, which glibc's loader calls when `LD_AUDIT` names it. See rtld-audit(7).
//!
//! `LD_LIBRARY_PATH` yields to an RPATH, and `LD_PRELOAD` does not reach a library that is opened by its path. Worse, a
//! preloaded library would also resolve the symbols of any child process, whichever release that was built for.

use std::ffi::{CStr, CString, c_char, c_uint, c_void};
use std::io::Write;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::sync::{LazyLock, Once, OnceLock};

use goblin::elf::Elf;

use crate::search::{find_app_ggml, search_folders};
use crate::{Role, SONAMES, map, split_soname};

/// The path of each of [`SONAMES`]. The loader keeps what we return, so it must last.
static OURS: LazyLock<Option<[CString; SONAMES.len()]>> = LazyLock::new(|| {
    let folder = ggml_os::own_folder()?;
    Some(SONAMES.map(|soname| CString::new(folder.join(soname).as_os_str().as_bytes()).unwrap_or_default()))
});

/// The answer to [`ggml_os::APP_GGML_REQUEST`]: the libggml that this process would have had without us.
static APP_GGML: OnceLock<CString> = OnceLock::new();

/// `wanted` is a name to search for, or a path.
fn role(wanted: &Path) -> Option<Role> {
    let name = wanted.file_name()?.to_str()?;
    let (_, version) = split_soname(name)?;
    if wanted.as_os_str() == name {
        // A plain `libllama.so` may be of any release. We are asked again about each place where it is looked for.
        return (!version.is_empty()).then(|| Role::of(name, None));
    }
    let file = map(wanted).ok()?;
    // A library without a soname, such as a plug-in or a forwarder, is left to ask for what it needs.
    Some(Role::of(Elf::parse(&file).ok()?.soname?, Some(wanted)))
}

/// `la_objsearch` is the same in versions 1 and 2. On aarch64, glibc 2.35 and later ignore a hook of version 1.
#[unsafe(no_mangle)]
extern "C" fn la_version(newest: c_uint) -> c_uint {
    newest.min(2)
}

/// Returns what the loader is to open in place of `name`.
#[unsafe(no_mangle)]
unsafe extern "C" fn la_objsearch(name: *const c_char, cookie: *mut *mut c_void, _stage: c_uint) -> *const c_char {
    static WARNING: Once = Once::new();
    // SAFETY: the loader passes a C string.
    let wanted = ggml_os::path(unsafe { CStr::from_ptr(name) }.to_bytes());
    if wanted.as_os_str() == ggml_os::APP_GGML_REQUEST {
        return APP_GGML.get().map_or(name, |path| path.as_ptr());
    }
    match role(wanted) {
        Some(Role::Replaced(soname)) => {
            if APP_GGML.get().is_none() {
                // SAFETY: a cookie starts as its object's link map, and we have no `la_objopen` to change it.
                let folders = unsafe { search_folders(*cookie) };
                let found = find_app_ggml(soname, wanted, &folders);
                let answer = |path: &Path| [path.as_os_str().as_bytes(), ggml_os::APP_GGML_END.as_bytes()].concat();
                if let Some(answer) = found.and_then(|path| CString::new(answer(&path)).ok()) {
                    APP_GGML.get_or_init(|| answer);
                }
            }
            let paths = OURS.iter().flatten();
            paths.zip(SONAMES).find(|&(_, ours)| ours == soname).map_or(name, |(path, _)| path.as_ptr())
        }
        Some(Role::OtherRelease(library)) => {
            let line =
                format!("guanaco: {library} is not of llama.cpp 1.0.0, so its program keeps its own libraries\n");
            WARNING.call_once(|| drop(std::io::stderr().write_all(line.as_bytes())));
            name
        }
        Some(Role::Unrelated) | None => name,
    }
}
