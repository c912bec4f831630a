//! The hook, which glibc's loader calls when `LD_AUDIT` names it. See rtld-audit(7).
//!
//! `LD_LIBRARY_PATH` yields to an RPATH, and `LD_PRELOAD` does not reach a library that is opened by its path. Worse, a
//! preloaded library would also resolve the symbols of any child process, whichever release that was built for.

use std::ffi::{CStr, CString, c_char, c_long, c_uint, c_void};
use std::io::Write;
use std::os::unix::ffi::OsStrExt;
use std::path::{self, Path, PathBuf};
use std::sync::{LazyLock, OnceLock};
use std::{env, io};

use goblin::elf::Elf;

use crate::search::{LIBSTDCXX, find, find_app_ggml, newer_runtime_folder, search_folders};
use crate::verdict::{self, Verdict};
use crate::{Role, SONAMES, STRICT_VARIABLE, TRANSLATOR, has_static_ggml, is_current, map};

/// `la_objsearch` is asked about a name as it was requested, and then about each place where it is looked for.
const LA_SER_ORIG: c_uint = 1;

static OWN_FOLDER: LazyLock<PathBuf> = LazyLock::new(|| ggml_os::own_folder().unwrap_or_default());

/// The answer to [`ggml_os::APP_GGML_REQUEST`]: the libggml that this process would have had without us.
static APP_GGML: OnceLock<PathBuf> = OnceLock::new();

/// The first library that was replaced, and where its requester looks for libraries.
static REPLACED: OnceLock<(PathBuf, Vec<PathBuf>)> = OnceLock::new();

/// The start of `struct link_map`.
#[repr(C)]
struct LinkMap {
    address: usize,
    name: *const c_char,
}

impl LinkMap {
    fn path(&self) -> PathBuf {
        // SAFETY: the loader keeps a C string there, which is empty for the program.
        let name = unsafe { CStr::from_ptr(self.name) };
        if name.is_empty() { env::current_exe().unwrap_or_default() } else { ggml_os::path(name.to_bytes()).into() }
    }
}

/// Says that this process keeps its own llama.cpp, and under `--strict` ends it.
pub fn report_kept(reason: &str) {
    let is_strict = env::var_os(STRICT_VARIABLE).is_some_and(|value| !value.is_empty());
    let outcome = if is_strict { "is stopped by --strict" } else { "keeps its own libraries" };
    let program = env::current_exe().unwrap_or_default();
    let name = program.file_name().unwrap_or_default().display();
    let _ = io::stderr().write_all(format!("guanaco: {name} {outcome}: {reason}\n").as_bytes());
    if is_strict {
        // SAFETY: it only ends the process. Exit handlers must not run in the middle of loading.
        unsafe { libc::_exit(1) }
    }
}

/// The name by which a library asks to be known. `None` for what is left to ask for the libraries that it needs: a
/// plug-in, or a forwarder of ours.
fn soname(file: &Path) -> Option<String> {
    let bytes = map(file).ok()?;
    let elf = Elf::parse(&bytes).ok()?;
    if elf.libraries.contains(&TRANSLATOR) {
        return None;
    }
    match elf.soname {
        None if ggml_os::exports(&elf, "llama_decode") => Some(file.file_name()?.to_str()?.into()),
        soname => soname.map(String::from),
    }
}

/// Only files with such names are read, since some libraries are vast.
fn suggests_llama_cpp(name: &str) -> bool {
    ["llama", "ggml", "whisper"].iter().any(|word| name.contains(word))
}

/// The file that the loader is to open when `requester` asks for `wanted`, which is a name or a path.
///
/// # Safety
/// `requester` must be the link map of a loaded object.
unsafe fn replacement(wanted: &Path, requester: *mut LinkMap) -> Option<PathBuf> {
    let name = wanted.file_name()?.to_str()?;
    let is_name = wanted.as_os_str() == name;
    // A file that is opened by its path may have been renamed.
    let inner_name = if !is_name && suggests_llama_cpp(name) { soname(wanted) } else { None };
    let role = Role::of(inner_name.as_deref().unwrap_or(name));
    let is_runtime = is_name && [LIBSTDCXX, "libgcc_s.so.1"].contains(&name);
    if role == Role::Unrelated && !is_runtime {
        return None;
    }
    // SAFETY: the caller promises a link map.
    let folders = unsafe { search_folders(requester.cast()) };
    // SAFETY: the caller promises a link map.
    let requester = unsafe { &*requester }.path();
    if is_runtime {
        let (app_library, app_folders) = REPLACED.get()?;
        if !requester.starts_with(&*OWN_FOLDER) {
            return None;
        }
        return Some(newer_runtime_folder(app_library, app_folders, &folders)?.join(name)).filter(|file| file.exists());
    }
    let found = if is_name { find(name, &folders, |_| true) } else { Some(wanted.to_owned()) };
    let Some(file) = found.and_then(|file| path::absolute(file).ok()) else {
        return SONAMES.contains(&name).then(|| OWN_FOLDER.join(name));
    };
    let Role::Core(ours) = role else {
        // A program may link the backends that its libggml has. They go with that.
        return (is_name && verdict::is_translated(&file)).then(|| OWN_FOLDER.join(TRANSLATOR));
    };
    let soname = soname(&file)?;
    let verdict =
        if is_current(&soname, Some(&file)) { Verdict::Replace } else { verdict::of(&file, &requester, &OWN_FOLDER) };
    if verdict == Verdict::Keep {
        return None;
    }
    if verdict == Verdict::Replace
        && APP_GGML.get().is_none()
        && let Some(app_ggml) = find_app_ggml(ours, wanted, &folders)
    {
        APP_GGML.get_or_init(|| app_ggml);
    }
    REPLACED.get_or_init(|| (file, folders));
    Some(OWN_FOLDER.join(if verdict == Verdict::Replace { ours } else { TRANSLATOR }))
}

/// `la_objsearch` is the same in versions 1 and 2. On aarch64, glibc 2.35 and later ignore a hook of version 1.
#[unsafe(no_mangle)]
extern "C" fn la_version(newest: c_uint) -> c_uint {
    newest.min(2)
}

/// Returns what the loader is to open in place of `name`.
#[unsafe(no_mangle)]
unsafe extern "C" fn la_objsearch(name: *const c_char, cookie: *mut *mut LinkMap, stage: c_uint) -> *const c_char {
    if stage != LA_SER_ORIG {
        return name;
    }
    // SAFETY: the loader passes a C string.
    let wanted = ggml_os::path(unsafe { CStr::from_ptr(name) }.to_bytes());
    let answer = |path: &Path| [path.as_os_str().as_bytes(), ggml_os::ANSWER_END.as_bytes()].concat();
    let path = match wanted.to_str() {
        Some(ggml_os::APP_GGML_REQUEST) => APP_GGML.get().map(|path| answer(path)),
        Some(ggml_os::APP_RELEASE_REQUEST) => verdict::release().map(|name| answer(&Path::new("/dev/null").join(name))),
        // SAFETY: a cookie starts as its object's link map, and `la_objopen` leaves it so.
        _ => unsafe { replacement(wanted, *cookie) }.map(|file| file.as_os_str().as_bytes().into()),
    };
    // The loader may keep the pointer, and asks only a few times in a process.
    path.and_then(|path| CString::new(path).ok()).map_or(name, |path| path.into_raw())
}

/// Reports an object that has llama.cpp linked into it.
#[unsafe(no_mangle)]
unsafe extern "C" fn la_objopen(object: *mut LinkMap, _namespace: c_long, _cookie: *mut c_void) -> c_uint {
    // SAFETY: the loader passes the link map of the object that it has just loaded.
    let path = unsafe { &*object }.path();
    let name = path.file_name().unwrap_or_default().to_string_lossy();
    let is_suspect = Role::of(&name) == Role::Unrelated && suggests_llama_cpp(&name);
    if is_suspect && map(&path).is_ok_and(|bytes| has_static_ggml(&bytes)) {
        report_kept(&format!("llama.cpp is linked into {name} statically, so there is no library to replace"));
    }
    // No symbol is to be audited.
    0
}
