//! The library that gives libllama and libggml the interface of another release of llama.cpp.
//!
//! It is loaded in place of each of an app's own libraries, and needs ours. So the loader looks here first, and finds in
//! ours whatever has not changed. The exports are in `shim/`, since many have C++ names. This half knows the app's
//! release, and copies structs between its layouts and ours.
#![cfg(target_os = "linux")]

use std::ffi::{CStr, c_char, c_void};
use std::sync::OnceLock;
use std::{env, slice};

use ggml_os::Library;
use guanaco_releases::{Layout, Release, Struct};

const LOAD_MODE_AUTO: i64 = -1;
const LOAD_MODE_NONE: i64 = 0;
const LOAD_MODE_MLOCK: i64 = 2;
const LOAD_MODE_MMAP_MLOCK: i64 = 3;
const LOAD_MODE_DIRECT_IO: i64 = 4;

/// The hook of `guanaco run` knows it, or else `guanaco.activate()` has set the variable. There is none while the app has
/// loaded libggml alone.
fn known_release() -> Option<Release> {
    static RELEASE: OnceLock<Release> = OnceLock::new();
    if let Some(&release) = RELEASE.get() {
        return Some(release);
    }
    let answer = ggml_os::ask_hook(ggml_os::APP_RELEASE_REQUEST).or_else(|| env::var("GUANACO_APP_RELEASE").ok())?;
    let release = Release::from_name(answer.rsplit('/').next()?)?;
    Some(*RELEASE.get_or_init(|| release))
}

fn release() -> Release {
    // Without it no struct can be read, and the functions that return one have no way to fail.
    known_release().expect("the release of the app is not known: start it with `guanaco run`")
}

/// A function of libllama or libggml itself, which this library may hide behind one of the same name.
#[unsafe(no_mangle)]
unsafe extern "C" fn guanaco_engine_function(name: *const c_char) -> *mut c_void {
    // SAFETY: the shim passes a literal.
    let name = unsafe { CStr::from_ptr(name) };
    let file = if name.to_bytes().starts_with(b"ggml_") { "libggml.so.1" } else { "libllama.so.1" };
    // SAFETY: it is our own library, which this one needs, and so keeps loaded.
    let library = unsafe { Library::open(&ggml_os::own_folder().unwrap_or_default().join(file)) };
    library.expect("it lies beside this library").symbol(name)
}

/// Whether the app's release is known to be older than the one of this name.
#[unsafe(no_mangle)]
unsafe extern "C" fn guanaco_app_is_before(name: *const c_char) -> bool {
    // SAFETY: the shim passes a literal.
    let name = unsafe { CStr::from_ptr(name) }.to_string_lossy();
    let other = Release::from_name(&name).expect("the shim names only releases of the table");
    known_release().is_some_and(|release| release < other)
}

/// The fields of ours that stand for several, or for one of another type, in the app's struct.
fn convert_replaced_fields(theirs: &Layout, from: &[u8], ours: &Layout, to: &mut [u8]) {
    let flag = |name| theirs.get(from, name).map(|bits| bits != 0);
    if let Some(use_mmap) = flag("use_mmap") {
        let load_mode = match (use_mmap, flag("use_mlock") == Some(true)) {
            (true, true) => LOAD_MODE_MMAP_MLOCK,
            (false, true) => LOAD_MODE_MLOCK,
            _ if flag("use_direct_io") == Some(true) => LOAD_MODE_DIRECT_IO,
            (true, false) => LOAD_MODE_AUTO,
            (false, false) => LOAD_MODE_NONE,
        };
        ours.set(to, "load_mode", load_mode);
        // These releases have MTP contexts, and always load the weights for them.
        ours.set(to, "load_mtp", (release() >= Release::B9222).into());
    }
    if let Some(flash_attn) = flag("flash_attn") {
        ours.set(to, "flash_attn_type", flash_attn.into());
    }
    if let Some(tensor_types) = theirs.get(from, "tensor_types") {
        ours.set(to, "tt_overrides", tensor_types.cast_signed());
    }
}

/// The number that stands for no type is one past the last, and so differs between releases.
fn convert_absent_types(layout: &Layout, bytes: &mut [u8], from: Release, to: Release) {
    for name in ["output_tensor_type", "token_embedding_type"] {
        if layout.get(bytes, name).is_some_and(|ty| ty >= from.row().n_types.into()) {
            layout.set(bytes, name, to.row().n_types.into());
        }
    }
}

/// Overwrites the fields of one of our structs with those that the app's has.
#[unsafe(no_mangle)]
unsafe extern "C" fn guanaco_from_app(of: Struct, from: *const u8, to: *mut u8) {
    let theirs = of.layout(release());
    let ours = of.layout(Release::CURRENT);
    // SAFETY: the shim passes the app's struct of this kind.
    let from = unsafe { slice::from_raw_parts(from, theirs.size) };
    // SAFETY: the shim passes its own struct of this kind.
    let to = unsafe { slice::from_raw_parts_mut(to, ours.size) };
    theirs.copy(from, &ours, to);
    convert_replaced_fields(&theirs, from, &ours, to);
    convert_absent_types(&ours, to, release(), Release::CURRENT);
}

/// Writes one of the app's structs, and not a byte more. A field that ours lacks gets its default.
#[unsafe(no_mangle)]
unsafe extern "C" fn guanaco_to_app(of: Struct, from: *const u8, to: *mut u8) {
    let theirs = of.layout(release());
    let ours = of.layout(Release::CURRENT);
    // SAFETY: the shim passes its own struct of this kind.
    let from = unsafe { slice::from_raw_parts(from, ours.size) };
    // SAFETY: the shim passes the app's room for a struct of this kind.
    let to = unsafe { slice::from_raw_parts_mut(to, theirs.size) };
    theirs.write_defaults(to);
    ours.copy(from, &theirs, to);
    convert_absent_types(&theirs, to, Release::CURRENT, release());
}
