//! The libggml that an app came with, and that ours stands in for.
//!
//! In llama.cpp that library holds only the registry, and needs each backend that was linked. Opening it makes the
//! loader find those as it always has, and bind them to our ggml. None of its own functions is called.

use std::env;
use std::ffi::{CStr, c_void};
use std::mem::ManuallyDrop;
use std::path::PathBuf;

use ggml_abi::ggml_backend_init_t;
use ggml_backend::{info, warn};
use ggml_os::{APP_GGML_REQUEST, Library};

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

/// Loads libggml's other names for good. Without a hook, the app's backends would otherwise bring the app's own.
fn load_aliases() {
    let Some(folder) = ggml_os::own_folder() else { return };
    for alias in ["libggml-base.so.1", "libggml-cpu.so.1", "libggml-rpc.so.1"] {
        // SAFETY: these libraries of ours have no code.
        std::mem::forget(unsafe { Library::open(&folder.join(alias)) });
    }
}

/// It is never closed, since its backends may have threads.
pub struct AppGgml(ManuallyDrop<Library>);

impl AppGgml {
    /// The one that the hook of `guanaco run` has replaced, or else the one that `GUANACO_APP_GGML` names.
    ///
    /// # Safety
    /// The code of its backends runs, so it must be trusted to be of llama.cpp 1.0.0.
    pub unsafe fn open() -> Option<Self> {
        // This comes first: the hook, if there is one, gives our own library for it, and notes which was meant.
        let named = env::var_os("GUANACO_APP_GGML").filter(|path| !path.is_empty());
        if named.is_some() {
            load_aliases();
        }
        // SAFETY: the caller trusts the library.
        let named = named.map(|path| unsafe { Library::open(path.as_ref()) });
        // SAFETY: as above.
        let replaced = cfg!(target_os = "linux").then(|| unsafe { Library::open(APP_GGML_REQUEST.as_ref()) });
        let was_answered = |outcome: &std::io::Result<Library>| {
            !outcome.as_ref().is_err_and(|error| error.to_string().starts_with(APP_GGML_REQUEST))
        };
        let library = replaced.filter(was_answered).or(named)?;
        let library = library.inspect_err(|error| warn!("cannot load the app's own backends: {error}")).ok()?;
        let app = Self(ManuallyDrop::new(library));
        (app.folder() != ggml_os::own_folder()).then_some(app)
    }

    fn folder(&self) -> Option<PathBuf> {
        ggml_os::folder_of(self.0.symbol(c"ggml_backend_load_all"))
    }

    pub fn register_linked_backends(&self, registry: &Registry) {
        for Linkable { entry, is_gpu } in LINKABLE {
            // SAFETY: an entry has the type of a plug-in's `ggml_backend_init`.
            let function = unsafe { std::mem::transmute::<*mut c_void, ggml_backend_init_t>(self.0.symbol(entry)) };
            let Some(function) = function.filter(|_| !(is_gpu && registry.refuses_app_gpus())) else { continue };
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
        let Some(folder) = self.folder() else { return Vec::new() };
        let below = folder.join("ggml");
        let mut versions: Vec<_> = below.read_dir().into_iter().flatten().flatten().map(|entry| entry.path()).collect();
        versions.sort();
        [folder, below].into_iter().chain(versions.into_iter().rev()).collect()
    }
}
