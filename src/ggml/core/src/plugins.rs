//! Loading backends from shared libraries.

use std::env::consts::{DLL_PREFIX, DLL_SUFFIX};
use std::ffi::{c_int, c_void};
use std::path::{Path, PathBuf};

use ggml_abi::{
    GGML_BACKEND_API_VERSION, ggml_backend_dev_type, ggml_backend_init_t, ggml_backend_reg_t, ggml_backend_score_t,
};
use ggml_backend::{Registration, debug, info, warn};
use ggml_exception::MayThrow;

use crate::Registry;

/// A backend that llama.cpp has.
struct Family {
    /// The `NAME` of `libggml-NAME.so`.
    file: &'static str,
    /// What it registers under.
    name: &'static str,
    /// Whether its devices take a model's layers.
    is_gpu: bool,
}

/// In order of preference.
const FAMILIES: [Family; 18] = [
    Family { file: "blas", name: "BLAS", is_gpu: false },
    Family { file: "zendnn", name: "ZenDNN", is_gpu: false },
    Family { file: "zdnn", name: "zDNN", is_gpu: false },
    Family { file: "cann", name: "CANN", is_gpu: true },
    Family { file: "cuda", name: "CUDA", is_gpu: true },
    Family { file: "hip", name: "ROCm", is_gpu: true },
    Family { file: "metal", name: "MTL", is_gpu: true },
    Family { file: "rpc", name: "RPC", is_gpu: false },
    Family { file: "sycl", name: "SYCL", is_gpu: true },
    Family { file: "vulkan", name: "Vulkan", is_gpu: true },
    Family { file: "virtgpu", name: "ggml-virtgpu", is_gpu: true },
    Family { file: "opencl", name: "OpenCL", is_gpu: true },
    Family { file: "hexagon", name: "HTP", is_gpu: true },
    Family { file: "musa", name: "MUSA", is_gpu: true },
    Family { file: "openvino", name: "OPENVINO", is_gpu: true },
    Family { file: "webgpu", name: "WebGPU", is_gpu: true },
    Family { file: "et", name: "ET", is_gpu: true },
    Family { file: "cpu", name: "CPU", is_gpu: false },
];

/// The plug-ins that Guanaco ships.
const GUANACO_GPU_FILES: [&str; 3] = ["cuda", "metal", "vulkan"];

/// Whether a backend is for GPUs. One whose devices are hidden or absent counts too.
pub(crate) fn is_gpu_backend(registration: Registration) -> bool {
    use ggml_backend_dev_type::{GPU, IGPU};
    match FAMILIES.iter().find(|family| family.name.as_bytes() == registration.name().to_bytes()) {
        Some(family) => family.is_gpu,
        None => registration.devices().any(|device| matches!(device.kind().get(), Some(GPU | IGPU))),
    }
}

#[derive(Debug, thiserror::Error)]
pub enum PluginError {
    #[error("{0}")]
    Open(#[from] std::io::Error),
    #[error("it has no function ggml_backend_init")]
    NotAPlugin,
    #[error("it cannot run on this machine")]
    Unsupported,
    #[error("it has API version {0}, and this library has version {GGML_BACKEND_API_VERSION}")]
    Version(c_int),
    #[error("it is built for an earlier release of llama.cpp, which numbers ggml's operators differently")]
    EarlierRelease,
    #[error("{0}")]
    Threw(#[from] ggml_exception::Exception),
}

/// The API version does not tell: v0.7 to v0.9 report ours. The libggml-base that a plug-in needs does.
#[cfg(target_os = "linux")]
fn is_for_earlier_release(plugin: &Path) -> bool {
    let Ok(ggml_os::Dependencies { needed, folders }) = ggml_os::Dependencies::read(plugin) else { return false };
    needed.iter().filter(|name| name.starts_with("libggml-base") && *name != "libggml-base.so.1").any(|name| {
        // Removing this operator changed the numbers last.
        let has_add1 = folders.iter().find_map(|folder| ggml_os::file_exports(&folder.join(name), "ggml_add1").ok());
        has_add1.unwrap_or(true)
    })
}

#[cfg(not(target_os = "linux"))]
fn is_for_earlier_release(_: &Path) -> bool {
    false
}

/// A library that is closed when dropped.
struct Library(ggml_os::Library);

impl Library {
    /// # Safety
    /// The library's code runs, so it must be trusted to keep the plug-in interface.
    unsafe fn open(path: &Path) -> Result<Self, PluginError> {
        if is_for_earlier_release(path) {
            return Err(PluginError::EarlierRelease);
        }
        // SAFETY: the caller trusts the library. Once anything of it is in use, it is never dropped.
        Ok(Self(unsafe { ggml_os::Library::open(path) }?))
    }

    /// The rank of a variant among those of its family: 0 if it cannot run here. `None` if it does not say.
    fn score(&self) -> Option<c_int> {
        // SAFETY: the interface fixes the type of this function.
        unsafe {
            std::mem::transmute::<*mut c_void, ggml_backend_score_t>(self.0.symbol(c"ggml_backend_score"))
                .map(|score| ggml_exception::catch(|| score.may_throw()()).unwrap_or(0))
        }
    }

    fn start(self) -> Result<Registration, PluginError> {
        if self.score() == Some(0) {
            return Err(PluginError::Unsupported);
        }
        // SAFETY: the interface fixes the type of this function.
        let init =
            unsafe { std::mem::transmute::<*mut c_void, ggml_backend_init_t>(self.0.symbol(c"ggml_backend_init")) };
        let init = init.ok_or(PluginError::NotAPlugin)?;
        // Once started it may have threads, so it stays loaded whatever it answers.
        std::mem::forget(self);
        // SAFETY: `open` was promised that the library keeps the plug-in interface.
        unsafe { start_backend(init) }
    }
}

/// # Safety
/// The function must return null or a registration that lasts, of any API version.
pub(crate) unsafe fn start_backend(
    entry: unsafe extern "C" fn() -> ggml_backend_reg_t,
) -> Result<Registration, PluginError> {
    // SAFETY: the caller promises a lasting registration, and that of every version starts with its version.
    let registration = ggml_exception::catch(|| unsafe { Registration::from_raw(entry.may_throw()()) })?
        .ok_or(PluginError::Unsupported)?;
    match registration.api_version() {
        GGML_BACKEND_API_VERSION => Ok(registration),
        other => Err(PluginError::Version(other)),
    }
}

/// The best variant `libggml-FAMILY-*.so` that can run here, or else the first `libggml-FAMILY.so`.
///
/// # Safety
/// As for [`Library::open`].
unsafe fn choose(family: &str, files: &[PathBuf]) -> Option<PathBuf> {
    let variant = |path: &&PathBuf| {
        let name = path.file_name()?.to_str()?.strip_prefix(DLL_PREFIX)?.strip_prefix("ggml-")?.strip_prefix(family)?;
        // On macOS, llama.cpp's plug-ins end with `.so` too.
        name.strip_suffix(DLL_SUFFIX).or(name.strip_suffix(".so")).map(str::to_owned)
    };
    let variants = files.iter().filter(|path| variant(path).is_some_and(|variant| variant.starts_with('-')));
    // SAFETY: the caller trusts the code in these files.
    let scored = variants
        .filter_map(|path| Some((unsafe { Library::open(path) }.ok()?.score().filter(|&score| score > 0)?, path)));
    let best = scored.min_by_key(|&(score, _)| -score).map(|(_, path)| path);
    best.or_else(|| files.iter().find(|path| variant(path).is_some_and(|variant| variant.is_empty()))).cloned()
}

/// # Safety
/// As for [`Library::open`].
unsafe fn start_plugin(path: &Path) -> Result<Registration, PluginError> {
    // SAFETY: the caller trusts the library.
    let registration = unsafe { Library::open(path) }?.start()?;
    info!("loaded the {} backend from {}", registration.name().to_string_lossy(), path.display());
    Ok(registration)
}

/// Starts the best of a backend's plug-ins among some files.
///
/// # Safety
/// As for [`Library::open`], for every `libggml-*.so` among them.
unsafe fn start_best(family: &str, files: &[PathBuf]) -> Option<Registration> {
    // SAFETY: the caller trusts the files.
    let path = unsafe { choose(family, files) }?;
    // SAFETY: it is one of those files.
    match unsafe { start_plugin(&path) } {
        Ok(registration) => return Some(registration),
        Err(error @ (PluginError::Version(_) | PluginError::EarlierRelease | PluginError::Threw(_))) => {
            warn!("cannot load {}: {error}", path.display())
        }
        // A missing driver is no fault.
        Err(error) => debug!("skipped {}: {error}", path.display()),
    }
    None
}

fn files_in(folders: &[PathBuf]) -> Vec<PathBuf> {
    let entries = folders.iter().filter_map(|folder| folder.read_dir().ok()).flatten();
    entries.filter_map(|entry| Some(entry.ok()?.path())).collect()
}

impl Registry {
    /// Loads and registers a plug-in of the app's.
    ///
    /// # Safety
    /// The library's code runs, so it must be trusted to keep the plug-in interface.
    pub unsafe fn load(&self, path: &Path) -> Result<Registration, PluginError> {
        // SAFETY: the caller trusts the library.
        let registration = unsafe { start_plugin(path) }?;
        self.register_for_app(registration);
        Ok(registration)
    }

    /// Loads from these folders one plug-in of each backend that the app does not have yet.
    ///
    /// # Safety
    /// As for [`load`](Self::load), for every `libggml-*.so` in them.
    pub unsafe fn load_all(&self, folders: &[PathBuf]) {
        // SAFETY: the caller trusts the folders.
        unsafe { self.load_families(folders, &[]) }
    }

    /// The same for Guanaco's own folder, where a user may have put other plug-ins beside those that it ships.
    ///
    /// # Safety
    /// As for [`load_all`](Self::load_all).
    pub unsafe fn load_added_plugins(&self, guanaco_folder: &Path) {
        // SAFETY: the caller trusts the folder.
        unsafe { self.load_families(&[guanaco_folder.into()], &GUANACO_GPU_FILES) }
    }

    /// Loads the GPU plug-ins that Guanaco ships.
    ///
    /// # Safety
    /// As for [`load_all`](Self::load_all).
    pub unsafe fn load_guanaco_gpus(&self, guanaco_folder: &Path) {
        let files = files_in(&[guanaco_folder.into()]);
        for family in GUANACO_GPU_FILES {
            if family == "vulkan" && std::env::var_os("GGML_DISABLE_VULKAN").is_some() {
                continue;
            }
            // SAFETY: the caller trusts the folder.
            if let Some(registration) = unsafe { start_best(family, &files) } {
                self.register_guanaco_gpu(registration);
                self.move_cpu_last();
            }
        }
    }

    /// # Safety
    /// As for [`load_all`](Self::load_all).
    unsafe fn load_families(&self, folders: &[PathBuf], excluded: &[&str]) {
        let files = files_in(folders);
        for family in FAMILIES.iter().filter(|family| !excluded.contains(&family.file)) {
            let known = self.registration_named(family.name.as_bytes());
            if known.is_some_and(|known| !self.is_guanaco_gpu(known)) || family.is_gpu && self.refuses_app_gpus() {
                continue;
            }
            // SAFETY: the caller trusts the folders.
            if let Some(registration) = unsafe { start_best(family.file, &files) } {
                self.register_for_app(registration);
                self.move_cpu_last();
            }
        }
    }
}
