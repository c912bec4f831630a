//! Recognising the release of an app's libraries. They must run for that, so it happens in a child process.

use std::collections::BTreeSet;
use std::env;
use std::ffi::{CStr, CString, c_char, c_int, c_void};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::{Context, Result, bail, ensure};
use ggml_abi::{Enumeration, ggml_op, ggml_tensor};
use guanaco_redirect::{LIBLLAMA, Role};
use guanaco_releases::{MAX_SIZE, Release, Struct, UNWRITTEN};
use libloading::os::unix::{Library, RTLD_GLOBAL, RTLD_LAZY};

use crate::output::outln;

/// A GPU driver may take long to start.
const TIMEOUT_SECONDS: u32 = 60;

/// Starts each line of the child's answer, since a library may print too.
const PREFIX: &str = "guanaco probe: ";

/// What an app's libraries turn out to be.
#[derive(Default)]
pub struct Findings {
    /// `None` if the app has libggml alone.
    pub release: Option<Release>,
    /// Whether ggml's operators have the numbers that they have in ours.
    pub has_our_operators: bool,
    /// The name of a GPU that one of its backends finds here.
    pub gpu: Option<String>,
}

/// Probes some libraries, and those of llama.cpp's beside them. `app_folder` may have plug-ins.
pub fn probe(libraries: &[PathBuf], app_folder: &Path) -> Result<Findings> {
    let folder = libraries.first().and_then(|library| library.parent()).context("there is no library")?;
    // libggml is all but sure to be asked for first, and the hook's verdict on it holds for the libllama beside it.
    let mut all = libraries.to_vec();
    let is_libllama =
        |path: &PathBuf| Role::of(&path.file_name().unwrap_or_default().to_string_lossy()) == Role::Core(LIBLLAMA);
    if !all.iter().any(is_libllama) {
        let siblings: BTreeSet<_> =
            folder.read_dir()?.flatten().map(|entry| entry.path()).filter(is_libllama).collect();
        all.extend(siblings.into_iter().next());
    }
    let mut child = Command::new(env::current_exe()?);
    // llama.cpp looks for plug-ins in the current directory too.
    child.arg("probe").arg(app_folder).args(all).current_dir(folder).env_remove("LD_AUDIT").stdin(Stdio::null());
    let output = child.env("LD_LIBRARY_PATH", super::binary::library_path_with(folder)?).output()?;

    let mut findings = Findings::default();
    let mut is_complete = false;
    for line in String::from_utf8_lossy(&output.stdout).lines().filter_map(|line| Some(line.split_once(PREFIX)?.1)) {
        match line.split_once(' ').unwrap_or((line, "")) {
            ("release", name) => findings.release = Release::from_name(name),
            ("our-operators", _) => findings.has_our_operators = true,
            ("gpu", name) => findings.gpu = Some(name.into()),
            ("unknown", reason) => bail!("{reason}"),
            _ => is_complete = true,
        }
    }
    ensure!(is_complete, "loading them to find out which ended with {}", output.status);
    Ok(findings)
}

/// Load an app's libraries, and print what they are
#[derive(clap::Args)]
pub struct Probe {
    app_folder: PathBuf,
    libraries: Vec<PathBuf>,
}

/// # Safety
/// `F` must be the type of the function, if the loaded libraries have one of this name.
unsafe fn function<F: Copy>(name: &CStr) -> Result<F> {
    // SAFETY: the caller names the type, and the libraries are never closed.
    let symbol = unsafe { Library::this().get::<F>(name) };
    symbol.map(|symbol| *symbol).ok().with_context(|| format!("there is no {}", name.to_string_lossy()))
}

fn exports(name: &str) -> bool {
    // SAFETY: the address is not used.
    CString::new(name).is_ok_and(|name| unsafe { function::<*const c_void>(&name) }.is_ok())
}

/// The bytes that the source of a struct writes, among others that it leaves [`UNWRITTEN`].
fn defaults(of: Struct) -> Result<Vec<u8>> {
    // It has room for a far larger struct of a later release.
    let mut words = vec![u64::from_ne_bytes([UNWRITTEN; 8]); MAX_SIZE];
    // SAFETY: the function takes nothing or NULL, and returns a struct through the hidden pointer, which is the first
    // argument on x86-64 and in x8 on Arm.
    unsafe {
        let source = function::<unsafe extern "C" fn(*mut u64, *const c_void)>(of.source())?;
        #[cfg(target_arch = "aarch64")]
        std::arch::asm!("blr {}", in(reg) source, in("x8") words.as_mut_ptr(), in("x0") 0usize, clobber_abi("C"));
        #[cfg(not(target_arch = "aarch64"))]
        source(words.as_mut_ptr(), std::ptr::null());
    }
    Ok(words.into_iter().flat_map(u64::to_ne_bytes).collect())
}

fn check_ggml() -> Result<()> {
    // A tensor follows a header of this size in its context.
    const OBJECT_SIZE: usize = 32;
    // SAFETY: every release declares it so.
    let overhead = unsafe { function::<extern "C" fn() -> usize>(c"ggml_tensor_overhead") }?();
    ensure!(overhead == OBJECT_SIZE + size_of::<ggml_tensor>(), "ggml_tensor has another layout there");
    // It is the newest function that the oldest release has. Before that, functions had other arguments.
    ensure!(exports("ggml_add_id"), "that release is older than {}", Release::OLDEST);
    Ok(())
}

fn has_our_operators() -> Result<bool> {
    // SAFETY: every release declares it so.
    let op_name = unsafe { function::<extern "C" fn(c_int) -> *const c_char>(c"ggml_op_name") }?;
    // SAFETY: it gives a C string for each operator. Every list ends with the same one, so this stops within a shorter.
    Ok(ggml_op::ALL.iter().all(|&op| unsafe { CStr::from_ptr(op_name(op as c_int)) } == op.c_name()))
}

/// A device with memory of its own. The numbers of device types differ between releases.
fn find_gpu(app_folder: &Path) -> Result<Option<String>> {
    type Handle = *mut c_void;
    if !exports("ggml_backend_dev_count") {
        return Ok(None);
    }
    let app_folder = CString::new(app_folder.as_os_str().as_bytes())?;
    // SAFETY: every release declares these functions so, and each handle comes from one of them.
    unsafe {
        let count = function::<extern "C" fn() -> usize>(c"ggml_backend_dev_count")?;
        let device = function::<extern "C" fn(usize) -> Handle>(c"ggml_backend_dev_get")?;
        let buffer_type = function::<extern "C" fn(Handle) -> Handle>(c"ggml_backend_dev_buffer_type")?;
        let is_host = function::<extern "C" fn(Handle) -> bool>(c"ggml_backend_buft_is_host")?;
        let name = function::<extern "C" fn(Handle) -> *const c_char>(c"ggml_backend_dev_name")?;
        function::<extern "C" fn()>(c"ggml_backend_load_all")?();
        function::<extern "C" fn(*const c_char)>(c"ggml_backend_load_all_from_path")?(app_folder.as_ptr());
        let gpu = (0..count()).map(|index| device(index)).find(|&device| !is_host(buffer_type(device)));
        Ok(gpu.map(|gpu| CStr::from_ptr(name(gpu)).to_string_lossy().into_owned()))
    }
}

impl Probe {
    fn print_findings(&self) -> Result<()> {
        for path in &self.libraries {
            // SAFETY: the app would run this code itself, and here it has a process of its own.
            let library = unsafe { Library::open(Some(path), RTLD_LAZY | RTLD_GLOBAL) };
            std::mem::forget(library.context("the loader cannot load them")?);
        }
        check_ggml()?;
        if exports("llama_decode") {
            let defaults = Struct::ALL.into_iter().map(|of| Ok((of, defaults(of)?))).collect::<Result<Vec<_>>>()?;
            let release = Release::recognise(&defaults, exports)
                .context("its structs are those of no release that Guanaco knows")?;
            outln!("{PREFIX}release {release}");
        }
        if has_our_operators()? {
            outln!("{PREFIX}our-operators");
        }
        if !super::prefers_guanaco_gpus()
            && let Some(name) = find_gpu(&self.app_folder)?
        {
            outln!("{PREFIX}gpu {name}");
        }
        Ok(())
    }

    pub fn run(self) -> Result<()> {
        // SAFETY: it only sets a timer, whose signal ends the process.
        unsafe { libc::alarm(TIMEOUT_SECONDS) };
        match self.print_findings() {
            Ok(()) => outln!("{PREFIX}done"),
            Err(error) => outln!("{PREFIX}unknown {}", format!("{error:#}").replace('\n', " ")),
        }
        // SAFETY: it only ends the process, without the exit handlers of the app's libraries.
        unsafe { libc::_exit(0) }
    }
}
