//! The process's backends and devices.

use std::cell::Cell;
use std::env;
use std::path::{Path, PathBuf};
use std::sync::{LazyLock, Once, OnceLock};

use ::ggml_backend::warn;
use ggml_core::{AppGgml, Registry};

use crate::prelude::*;

static REGISTRY: LazyLock<Registry> = LazyLock::new(Registry::default);
/// Where the app may have plug-ins. It is set only if this library stands in for a libggml of the app's.
static APP_FOLDERS: OnceLock<Vec<PathBuf>> = OnceLock::new();

/// Runs a step of filling the registry once. A backend that looks at the registry while it starts sees it as it is.
fn fill_once(step: &Once, fill: impl FnOnce()) {
    thread_local!(static IS_FILLING: Cell<bool> = const { Cell::new(false) });

    struct Filling;
    impl Drop for Filling {
        fn drop(&mut self) {
            IS_FILLING.set(false);
        }
    }

    if !step.is_completed() && !IS_FILLING.replace(true) {
        // If a backend throws, the next call tries again.
        let _filling = Filling;
        step.call_once_force(|_| fill());
    }
}

fn prefers_guanaco_gpus() -> bool {
    match env::var_os("GUANACO_GPU_BACKEND").filter(|choice| !choice.is_empty()) {
        Some(choice) if choice.eq_ignore_ascii_case("guanaco") => true,
        Some(choice) if !choice.eq_ignore_ascii_case("app") => {
            warn!("GUANACO_GPU_BACKEND is ignored: it is `app` or `guanaco`, not `{}`", choice.display());
            false
        }
        _ => false,
    }
}

fn load_guanaco_gpus() {
    if let Some(folder) = ggml_os::own_folder() {
        // SAFETY: whoever can put a file beside this library can also replace it.
        unsafe { REGISTRY.load_guanaco_gpus(&folder) };
    }
}

fn program_folder() -> Option<PathBuf> {
    Some(env::current_exe().ok()?.parent()?.to_owned())
}

/// The registry to load the app's plug-ins into. It has the built-in backends and those that the app links. Guanaco's
/// GPU backends wait, unless they are asked for, since the app may be about to load its own.
fn registry_for_loading() -> &'static Registry {
    static STEP: Once = Once::new();
    fill_once(&STEP, || {
        REGISTRY.register(crate::rpc::ggml_backend_rpc_reg());
        REGISTRY.register(ggml_cpu::registration());
        // It is opened before our plug-ins, which the loader would take for its backends of the same sonames.
        // SAFETY: the app would have run that library itself.
        let app = unsafe { AppGgml::open() };
        if prefers_guanaco_gpus() {
            REGISTRY.prefer_guanaco_gpus();
            load_guanaco_gpus();
        }
        if let Some(app) = app {
            app.register_linked_backends(&REGISTRY);
            APP_FOLDERS.get_or_init(|| app.plugin_folders());
        }
        if let Some(folder) = ggml_os::own_folder() {
            // SAFETY: whoever can put a file beside this library can also replace it.
            unsafe { REGISTRY.load_added_plugins(&folder) };
        }
    });
    &REGISTRY
}

/// On first use, it looks for a GPU backend if there is none yet: bindings never ask for plug-ins.
pub fn registry() -> &'static Registry {
    static STEP: Once = Once::new();
    let registry = registry_for_loading();
    fill_once(&STEP, || {
        if !registry.has_gpu_backend() && APP_FOLDERS.get().is_some() {
            // SAFETY: llama.cpp's `llama_backend_init` would have loaded from the app's folders too.
            unsafe { registry.load_all(&default_folders()) };
        }
        if !registry.has_gpu_backend() {
            load_guanaco_gpus();
        }
    });
    registry
}

fn default_folders() -> Vec<PathBuf> {
    program_folder().into_iter().chain(APP_FOLDERS.get().into_iter().flatten().cloned()).collect()
}

/// # Safety
/// The library's code runs, so it must be trusted.
unsafe fn load(path: &Path) -> Option<Registration> {
    // SAFETY: the caller trusts the library.
    unsafe { registry_for_loading().load(path) }
        .inspect_err(|error| error!("cannot load the backend {}: {error}", path.display()))
        .ok()
}

/// Adds a registration and its devices.
#[export]
pub extern "C-unwind" fn ggml_backend_register(reg: Option<Registration>) {
    if let Some(reg) = reg {
        registry().register_for_app(reg);
    }
}

/// Adds one device.
#[export]
pub extern "C-unwind" fn ggml_backend_device_register(device: Arg<Device>) {
    registry().register_device(*device);
}

/// How many registrations there are.
#[export]
pub extern "C-unwind" fn ggml_backend_reg_count() -> usize {
    registry().registrations().len()
}

/// One of them, or NULL.
#[export]
pub extern "C-unwind" fn ggml_backend_reg_get(index: usize) -> Option<Registration> {
    registry().registrations().get(index).copied()
}

/// The registration of this name, in either case, or NULL.
#[export]
pub extern "C-unwind" fn ggml_backend_reg_by_name(name: Arg<Text>) -> Option<Registration> {
    registry().registration_named(name.bytes())
}

/// How many devices there are.
#[export]
pub extern "C-unwind" fn ggml_backend_dev_count() -> usize {
    registry().devices().len()
}

/// One of them, or NULL.
#[export]
pub extern "C-unwind" fn ggml_backend_dev_get(index: usize) -> Option<Device> {
    registry().devices().get(index).copied()
}

/// The device of this name, in either case, or NULL.
#[export]
pub extern "C-unwind" fn ggml_backend_dev_by_name(name: Arg<Text>) -> Option<Device> {
    registry().device_named(name.c_str())
}

/// The first device of this kind, or NULL.
#[export]
pub extern "C-unwind" fn ggml_backend_dev_by_type(r#type: CEnum<ggml_backend_dev_type>) -> Option<Device> {
    registry().first_device(r#type)
}

/// A new backend on the device of this name, or NULL.
#[export]
pub extern "C-unwind" fn ggml_backend_init_by_name(name: Arg<Text>, params: Option<Text>) -> Option<Owned<Backend>> {
    registry().device_named(name.c_str())?.init(params.as_ref().map(Text::c_str))
}

/// A new backend on the first device of this kind, or NULL.
#[export]
pub extern "C-unwind" fn ggml_backend_init_by_type(
    r#type: CEnum<ggml_backend_dev_type>,
    params: Option<Text>,
) -> Option<Owned<Backend>> {
    registry().first_device(r#type)?.init(params.as_ref().map(Text::c_str))
}

/// A new backend on a discrete GPU, else an integrated one, else the CPU.
#[export]
pub extern "C-unwind" fn ggml_backend_init_best() -> Option<Owned<Backend>> {
    registry().best_device()?.init(None)
}

/// Loads and registers a plug-in. On failure it logs why, and returns NULL.
#[export]
pub unsafe extern "C-unwind" fn ggml_backend_load(path: Arg<Text>) -> Option<Registration> {
    // SAFETY: the caller trusts the library.
    unsafe { load(path.path()) }
}

/// Forgets a registration and its devices. A plug-in's code stays loaded.
#[export]
pub extern "C-unwind" fn ggml_backend_unload(reg: Option<Registration>) {
    if let Some(reg) = reg {
        registry().unregister(reg);
    }
}

/// `ggml_backend_load_all_from_path` for the folder of the program, and for that of the libggml which this one
/// replaces. The current directory is not searched.
#[export]
pub unsafe extern "C-unwind" fn ggml_backend_load_all() {
    // SAFETY: the caller trusts its own folder.
    unsafe { ggml_backend_load_all_from_path(None) }
}

/// Loads from a folder one `libggml-NAME.so` for each backend that the program does not have yet, and then the file
/// that `GGML_BACKEND_PATH` names. A program that has no GPU backend gets Guanaco's without any call.
#[export]
pub unsafe extern "C-unwind" fn ggml_backend_load_all_from_path(dir_path: Option<Text>) {
    let registry = registry_for_loading();
    let folders = dir_path.map_or_else(default_folders, |folder| vec![folder.path().to_owned()]);
    // SAFETY: the caller trusts the folder, and the user the variable.
    unsafe {
        registry.load_all(&folders);
        env::var_os("GGML_BACKEND_PATH").filter(|path| !path.is_empty()).and_then(|path| load(path.as_ref()));
    }
}
