//! Loading back ends from shared libraries.

use std::env::consts::{DLL_PREFIX, DLL_SUFFIX};
use std::ffi::{c_int, c_void};
use std::path::{Path, PathBuf};

use ggml_abi::{GGML_BACKEND_API_VERSION, ggml_backend_init_t, ggml_backend_score_t};
use ggml_backend::{Registration, debug, info, warn};

use crate::Registry;

/// In order of preference: the `NAME` of `libggml-NAME.so`, and the name that the back end registers under.
const FAMILIES: [(&str, &str); 17] = [
    ("blas", "BLAS"),
    ("zendnn", "ZenDNN"),
    ("zdnn", "zDNN"),
    ("cann", "CANN"),
    ("cuda", "CUDA"),
    ("hip", "ROCm"),
    ("metal", "MTL"),
    ("rpc", "RPC"),
    ("sycl", "SYCL"),
    ("vulkan", "Vulkan"),
    ("virtgpu", "VirtGPU"),
    ("opencl", "OpenCL"),
    ("hexagon", "HTP"),
    ("musa", "MUSA"),
    ("openvino", "OPENVINO"),
    ("webgpu", "WebGPU"),
    ("cpu", "CPU"),
];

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
}

/// A library that is closed when dropped.
struct Library(ggml_os::Library);

impl Library {
    /// # Safety
    /// The library's code runs, so it must be trusted to keep the plug-in interface.
    unsafe fn open(path: &Path) -> Result<Self, PluginError> {
        // SAFETY: the caller's promise. Once anything of it is in use, it is never dropped.
        Ok(Self(unsafe { ggml_os::Library::open(path) }?))
    }

    /// The rank of a variant among those of its family: 0 if it cannot run here. `None` if it does not say.
    fn score(&self) -> Option<c_int> {
        // SAFETY: the interface fixes the type of this function.
        unsafe {
            std::mem::transmute::<*mut c_void, ggml_backend_score_t>(self.0.symbol(c"ggml_backend_score"))
                .map(|score| score())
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
        // SAFETY: it returns null or a registration that lasts, of which every version starts with its version.
        let registration = unsafe { Registration::from_raw(init()) }.ok_or(PluginError::Unsupported)?;
        match registration.api_version() {
            GGML_BACKEND_API_VERSION => Ok(registration),
            other => Err(PluginError::Version(other)),
        }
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
    // SAFETY: the caller's promise.
    let scored = variants
        .filter_map(|path| Some((unsafe { Library::open(path) }.ok()?.score().filter(|&score| score > 0)?, path)));
    let best = scored.min_by_key(|&(score, _)| -score).map(|(_, path)| path);
    best.or_else(|| files.iter().find(|path| variant(path).is_some_and(|variant| variant.is_empty()))).cloned()
}

impl Registry {
    /// Loads and registers a plug-in.
    ///
    /// # Safety
    /// The library's code runs, so it must be trusted to keep the plug-in interface.
    pub unsafe fn load(&self, path: &Path) -> Result<Registration, PluginError> {
        // SAFETY: the caller's promise.
        let registration = unsafe { Library::open(path) }?.start()?;
        info!("loaded the {} back end from {}", registration.name().to_string_lossy(), path.display());
        self.register(registration);
        Ok(registration)
    }

    /// Loads from these folders one plug-in of each family that is not registered yet.
    ///
    /// # Safety
    /// As for [`load`](Self::load), for every `libggml-*.so` in them.
    pub unsafe fn load_all(&self, folders: &[PathBuf]) {
        let entries = folders.iter().filter_map(|folder| folder.read_dir().ok()).flatten();
        let files: Vec<PathBuf> = entries.filter_map(|entry| Some(entry.ok()?.path())).collect();
        for (family, _) in FAMILIES.iter().filter(|(_, name)| self.registration_named(name.as_bytes()).is_none()) {
            // SAFETY: the caller's promise.
            let Some(path) = (unsafe { choose(family, &files) }) else { continue };
            // SAFETY: as above.
            match unsafe { self.load(&path) } {
                Ok(_) => {}
                Err(error @ PluginError::Version(_)) => warn!("cannot load {}: {error}", path.display()),
                // A missing driver is no fault.
                Err(error) => debug!("skipped {}: {error}", path.display()),
            }
        }
    }
}
