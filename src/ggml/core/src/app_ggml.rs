//! The libggml that an app came with, and that ours stands in for.
//!
//! In llama.cpp that library holds only the registry, and needs each backend that was linked. It is read and never
//! loaded. Those backends are opened one by one, and bind to our ggml.

use std::env;
use std::ffi::{CStr, c_void};
use std::mem::ManuallyDrop;
use std::path::{Path, PathBuf};

use ggml_abi::ggml_backend_init_t;
use ggml_backend::{info, warn};
use ggml_os::{APP_GGML_REQUEST, Library, ask_hook};

use crate::Registry;
use crate::plugins::start_backend;

/// A backend that llama.cpp can link.
struct Linkable {
    entry: &'static CStr,
    is_gpu: bool,
}

/// In llama.cpp's order, without the CPU and RPC, which we replace. HIP and MUSA have the entry of CUDA.
const LINKABLE: [Linkable; 14] = [
    Linkable { entry: c"ggml_backend_cuda_reg", is_gpu: true },
    Linkable { entry: c"ggml_backend_metal_reg", is_gpu: true },
    Linkable { entry: c"ggml_backend_sycl_reg", is_gpu: true },
    Linkable { entry: VULKAN, is_gpu: true },
    Linkable { entry: c"ggml_backend_webgpu_reg", is_gpu: true },
    Linkable { entry: c"ggml_backend_zdnn_reg", is_gpu: false },
    Linkable { entry: c"ggml_backend_virtgpu_reg", is_gpu: true },
    Linkable { entry: c"ggml_backend_opencl_reg", is_gpu: true },
    Linkable { entry: c"ggml_backend_zendnn_reg", is_gpu: false },
    Linkable { entry: c"ggml_backend_hexagon_reg", is_gpu: true },
    Linkable { entry: c"ggml_backend_cann_reg", is_gpu: true },
    Linkable { entry: c"ggml_backend_blas_reg", is_gpu: false },
    Linkable { entry: c"ggml_backend_openvino_reg", is_gpu: true },
    Linkable { entry: c"ggml_backend_et_reg", is_gpu: true },
];
const VULKAN: &CStr = c"ggml_backend_vk_reg";

/// libggml's other names.
const ALIASES: [&str; 3] = ["libggml-base.so.1", "libggml-cpu.so.1", "libggml-rpc.so.1"];

/// Loads libggml's other names for good. Without a hook, the app's backends would otherwise bring the app's own.
fn load_aliases() {
    let Some(folder) = ggml_os::own_folder() else { return };
    for alias in ALIASES {
        // SAFETY: these libraries of ours have no code.
        std::mem::forget(unsafe { Library::open(&folder.join(alias)) });
    }
}

/// The files of the backends that a libggml was linked with, but for those that we replace.
#[cfg(target_os = "linux")]
fn linked_backends(libggml: &Path) -> std::io::Result<Vec<PathBuf>> {
    let ggml_os::Dependencies { needed, mut folders } = ggml_os::Dependencies::read(libggml)?;
    folders.retain(|folder| !is_own_folder(folder));
    let mut files = Vec::new();
    for name in needed.iter().filter(|name| name.starts_with("libggml-") && !ALIASES.contains(&name.as_str())) {
        match folders.iter().map(|folder| folder.join(name)).find(|file| file.exists()) {
            Some(file) => files.push(file),
            None => warn!("cannot find {name}, which the app's own libggml needs"),
        }
    }
    Ok(files)
}

/// Libraries are swapped only on Linux.
#[cfg(not(target_os = "linux"))]
fn linked_backends(_: &Path) -> std::io::Result<Vec<PathBuf>> {
    Ok(Vec::new())
}

fn is_own_folder(folder: &Path) -> bool {
    folder.canonicalize().ok() == ggml_os::own_folder().and_then(|own| own.canonicalize().ok())
}

pub struct AppGgml {
    folder: PathBuf,
    /// They are never closed, since they may have threads.
    backends: ManuallyDrop<Vec<Library>>,
}

impl AppGgml {
    /// The one that the hook of `guanaco run` has replaced, or else the one that `GUANACO_APP_GGML` names.
    ///
    /// # Safety
    /// The code of its backends runs, so it must be trusted to be of llama.cpp 1.0.0.
    pub unsafe fn open() -> Option<Self> {
        let named = || env::var_os("GUANACO_APP_GGML").filter(|path| !path.is_empty()).map(PathBuf::from);
        let path = ask_hook(APP_GGML_REQUEST).map(PathBuf::from).or_else(named)?;
        let folder = path.parent().filter(|folder| !is_own_folder(folder))?.to_owned();
        let files =
            linked_backends(&path).inspect_err(|error| warn!("cannot read {}: {error}", path.display())).ok()?;
        if !files.is_empty() {
            load_aliases();
        }
        let mut backends = Vec::new();
        for file in files {
            // SAFETY: the caller trusts the app's backends.
            match unsafe { Library::open(&file) } {
                Ok(library) => backends.push(library),
                Err(error) => warn!("cannot load the app's own backend: {error}"),
            }
        }
        Some(Self { folder, backends: ManuallyDrop::new(backends) })
    }

    pub fn register_linked_backends(&self, registry: &Registry) {
        for Linkable { entry, is_gpu } in LINKABLE {
            let mut addresses = self.backends.iter().map(|library| library.symbol(entry));
            let address = addresses.find(|address| !address.is_null()).unwrap_or_default();
            // SAFETY: an entry has the type of a plug-in's `ggml_backend_init`.
            let function = unsafe { std::mem::transmute::<*mut c_void, ggml_backend_init_t>(address) };
            let Some(function) = function else { continue };
            if is_gpu && registry.refuses_app_gpus() {
                continue;
            }
            if entry == VULKAN && env::var_os("GGML_DISABLE_VULKAN").is_some() {
                continue;
            }
            // SAFETY: `open` was promised a library of llama.cpp 1.0.0, whose entries return a lasting registration.
            match unsafe { start_backend(function) } {
                Ok(registration) => {
                    info!("using the app's own {} backend", registration.name().to_string_lossy());
                    registry.register_for_app(registration);
                    registry.move_cpu_last();
                }
                Err(error) => warn!("the app's {} gives no backend: {error}", entry.to_string_lossy()),
            }
        }
    }

    /// Its own folder, and those under `ggml` there, which distributions choose as `GGML_BACKEND_DIR`.
    pub fn plugin_folders(&self) -> Vec<PathBuf> {
        let folder = self.folder.clone();
        let below = folder.join("ggml");
        let mut versions: Vec<_> = below.read_dir().into_iter().flatten().flatten().map(|entry| entry.path()).collect();
        versions.sort();
        [folder, below].into_iter().chain(versions.into_iter().rev()).collect()
    }
}
