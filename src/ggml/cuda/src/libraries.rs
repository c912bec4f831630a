//! Where NVIDIA's libraries may be: on the library path, in the toolkit, or where conda or pip has put them.

use std::ffi::{OsString, c_int};
use std::path::{Path, PathBuf};
use std::{env, fs};

/// One of the toolkit's libraries.
pub struct Component {
    /// It names the library's path, and then nothing else is tried.
    variable: &'static str,
    name: &'static str,
    /// Its folder in pip's packages for CUDA 12. Later versions share one.
    pip_folder: &'static str,
    /// What follows the major version in its name on Windows.
    windows_suffix: &'static str,
}

pub const NVRTC: Component =
    Component { variable: "GUANACO_NVRTC", name: "nvrtc", pip_folder: "cuda_nvrtc", windows_suffix: "0_0" };
pub const CUBLAS_LT: Component =
    Component { variable: "GUANACO_CUBLASLT", name: "cublasLt", pip_folder: "cublas", windows_suffix: "" };

/// The folders that hold a `lib` of conda's or of a Python's, the active environments first.
fn prefixes() -> Vec<PathBuf> {
    let of_program = |program: PathBuf| Some(program.parent()?.parent()?.to_owned());
    let path = env::var_os("PATH").unwrap_or_default();
    let python = env::split_paths(&path).map(|folder| folder.join("python3")).find(|python| python.exists());
    let prefixes = [
        env::var_os("VIRTUAL_ENV").map(PathBuf::from),
        env::var_os("CONDA_PREFIX").map(PathBuf::from),
        // The Python of a virtual environment is a link, which only the name that it was started by still shows.
        env::args_os().next().map(PathBuf::from).and_then(of_program),
        env::current_exe().ok().and_then(of_program),
        python.and_then(of_program),
        env::home_dir().map(|home| home.join(".local")),
        Some("/usr/local".into()),
    ];
    // No library is loaded from wherever the program happens to run.
    prefixes.into_iter().flatten().filter(|prefix| prefix.is_absolute()).collect()
}

fn python_package_folders(prefix: &Path) -> Vec<PathBuf> {
    let entries = fs::read_dir(prefix.join("lib")).into_iter().flatten().flatten();
    let pythons = entries.filter(|entry| entry.file_name().as_encoded_bytes().starts_with(b"python3"));
    pythons.flat_map(|python| ["site-packages", "dist-packages"].map(|folder| python.path().join(folder))).collect()
}

impl Component {
    /// What to try to load for a major version, in this order.
    pub fn search_paths(&self, major: c_int) -> Vec<OsString> {
        if let Some(chosen) = env::var_os(self.variable).filter(|path| !path.is_empty()) {
            return vec![chosen];
        }
        if cfg!(windows) {
            return vec![format!("{}64_{major}{}.dll", self.name, self.windows_suffix).into()];
        }
        let pip_folder = if major == 12 { self.pip_folder.into() } else { format!("cu{major}") };
        let mut folders = vec![PathBuf::from("/usr/local/cuda/lib64")];
        for prefix in prefixes() {
            folders.push(prefix.join("lib"));
            for packages in python_package_folders(&prefix) {
                folders.push(packages.join("nvidia").join(&pip_folder).join("lib"));
            }
        }
        let file = format!("lib{}.so.{major}", self.name);
        let paths = folders.iter().map(|folder| folder.join(&file)).filter(|path| path.exists());
        [file.clone().into()].into_iter().chain(paths.map(OsString::from)).collect()
    }
}
