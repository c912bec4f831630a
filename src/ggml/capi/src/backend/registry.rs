//! The process's back ends and devices.

use std::cell::Cell;
use std::path::Path;
use std::sync::{LazyLock, Once};

use ggml_core::Registry;

use crate::prelude::*;

/// The back ends in this library, the CPU last.
fn built_in() -> Vec<Registration> {
    vec![crate::rpc::ggml_backend_rpc_reg(), ggml_cpu::registration()]
}

/// On first use, it also loads the plug-ins that lie beside this library: bindings never ask for them.
pub fn registry() -> &'static Registry {
    static REGISTRY: LazyLock<Registry> = LazyLock::new(Registry::default);
    static FILLED: Once = Once::new();
    thread_local!(static IS_FILLING: Cell<bool> = const { Cell::new(false) });

    // A plug-in may look at the registry while it starts.
    if !FILLED.is_completed() && !IS_FILLING.replace(true) {
        FILLED.call_once(|| {
            let built_in = built_in();
            built_in.iter().for_each(|&registration| REGISTRY.register(registration));
            // SAFETY: whoever can put a file beside this library can also replace it.
            unsafe { REGISTRY.load_all(ggml_os::own_folder().as_slice()) };
            // Programs expect the devices in order of preference.
            for registration in built_in {
                REGISTRY.unregister(registration);
                REGISTRY.register(registration);
            }
        });
    }
    &REGISTRY
}

/// # Safety
/// The library's code runs, so it must be trusted.
unsafe fn load(path: &Path) -> Option<Registration> {
    // SAFETY: the caller's promise.
    unsafe { registry().load(path) }
        .inspect_err(|error| error!("cannot load the back end {}: {error}", path.display()))
        .ok()
}

/// Adds a family and its devices.
#[unsafe(no_mangle)]
pub extern "C-unwind" fn ggml_backend_register(reg: Option<Registration>) {
    if let Some(reg) = reg {
        registry().register(reg);
    }
}

/// Adds one device.
#[unsafe(no_mangle)]
pub extern "C-unwind" fn ggml_backend_device_register(device: Arg<Device>) {
    registry().register_device(*device);
}

/// How many families there are.
#[unsafe(no_mangle)]
pub extern "C-unwind" fn ggml_backend_reg_count() -> usize {
    registry().registrations().len()
}

/// One of them, or NULL.
#[unsafe(no_mangle)]
pub extern "C-unwind" fn ggml_backend_reg_get(index: usize) -> Option<Registration> {
    registry().registrations().get(index).copied()
}

/// The family of this name, in either case, or NULL.
#[unsafe(no_mangle)]
pub extern "C-unwind" fn ggml_backend_reg_by_name(name: Arg<Text>) -> Option<Registration> {
    registry().registration_named(name.bytes())
}

/// How many devices there are.
#[unsafe(no_mangle)]
pub extern "C-unwind" fn ggml_backend_dev_count() -> usize {
    registry().devices().len()
}

/// One of them, or NULL.
#[unsafe(no_mangle)]
pub extern "C-unwind" fn ggml_backend_dev_get(index: usize) -> Option<Device> {
    registry().devices().get(index).copied()
}

/// The device of this name, in either case, or NULL.
#[unsafe(no_mangle)]
pub extern "C-unwind" fn ggml_backend_dev_by_name(name: Arg<Text>) -> Option<Device> {
    registry().device_named(name.c_str())
}

/// The first device of this kind, or NULL.
#[unsafe(no_mangle)]
pub extern "C-unwind" fn ggml_backend_dev_by_type(r#type: CEnum<ggml_backend_dev_type>) -> Option<Device> {
    registry().first_device(r#type)
}

/// A new back end on the device of this name, or NULL.
#[unsafe(no_mangle)]
pub extern "C-unwind" fn ggml_backend_init_by_name(name: Arg<Text>, params: Option<Text>) -> Option<Owned<Backend>> {
    registry().device_named(name.c_str())?.init(params.as_ref().map(Text::c_str))
}

/// A new back end on the first device of this kind, or NULL.
#[unsafe(no_mangle)]
pub extern "C-unwind" fn ggml_backend_init_by_type(
    r#type: CEnum<ggml_backend_dev_type>,
    params: Option<Text>,
) -> Option<Owned<Backend>> {
    registry().first_device(r#type)?.init(params.as_ref().map(Text::c_str))
}

/// A new back end on a discrete GPU, else an integrated one, else the CPU.
#[unsafe(no_mangle)]
pub extern "C-unwind" fn ggml_backend_init_best() -> Option<Owned<Backend>> {
    registry().best_device()?.init(None)
}

/// Loads and registers a plug-in. On failure it logs why, and returns NULL.
#[unsafe(no_mangle)]
pub unsafe extern "C-unwind" fn ggml_backend_load(path: Arg<Text>) -> Option<Registration> {
    // SAFETY: the caller trusts the library.
    unsafe { load(path.path()) }
}

/// Forgets a family and its devices. A plug-in's code stays loaded.
#[unsafe(no_mangle)]
pub extern "C-unwind" fn ggml_backend_unload(reg: Option<Registration>) {
    if let Some(reg) = reg {
        registry().unregister(reg);
    }
}

/// `ggml_backend_load_all_from_path` for the folder of the program. The current directory is not searched.
#[unsafe(no_mangle)]
pub unsafe extern "C-unwind" fn ggml_backend_load_all() {
    // SAFETY: the caller trusts its own folder.
    unsafe { ggml_backend_load_all_from_path(None) }
}

/// Loads from a folder one `libggml-NAME.so` for each family that is not registered yet, and then the file that
/// `GGML_BACKEND_PATH` names. Plug-ins beside libggml are loaded without any call.
#[unsafe(no_mangle)]
pub unsafe extern "C-unwind" fn ggml_backend_load_all_from_path(dir_path: Option<Text>) {
    let programs = || Some(std::env::current_exe().ok()?.parent()?.to_owned());
    let folder = dir_path.map(|folder| folder.path().to_owned()).or_else(programs);
    // SAFETY: the caller trusts the folder, and the user the variable.
    unsafe {
        registry().load_all(folder.as_slice());
        std::env::var_os("GGML_BACKEND_PATH").filter(|path| !path.is_empty()).and_then(|path| load(path.as_ref()));
    }
}
