//! `guanaco doctor`: which backends work on this machine, and how fast.

mod api;
mod bandwidth;
mod bench;
mod graph;
mod model;
mod operators;
mod tune;

use std::env::consts::DLL_SUFFIX;
use std::ffi::{CStr, c_char, c_void};
use std::path::{Path, PathBuf};
use std::sync::{Mutex, PoisonError};
use std::{env, mem, ptr};

use anyhow::{Result, ensure};
use api::{Api, Device};
use ggml_abi::{CEnum, ggml_log_level};
use indicatif::HumanBytes;

use crate::output::outln;

/// Our GPU backends: the name that each registers, and the one that people and its plug-in's file use.
const GPU_BACKENDS: [(&str, &str); 3] = [("CUDA", "CUDA"), ("Vulkan", "Vulkan"), ("MTL", "Metal")];

/// List the backends, say why any is absent, and check and time each device
#[derive(clap::Args)]
pub struct Doctor {
    /// Also run a seeded model of 1.2 billion weights. It takes 2.5 GB of the temporary folder
    #[arg(long)]
    bench: bool,

    /// In place of the checks, try all of CUDA's kernels on this model's shapes, keep the fastest, and print their times
    #[arg(long, value_name = "MODEL", conflicts_with = "bench")]
    tune: Option<PathBuf>,

    /// Check only this device, such as CUDA0
    #[arg(long, value_name = "NAME")]
    device: Option<String>,
}

static LOG: Mutex<Vec<(Option<ggml_log_level>, String)>> = Mutex::new(Vec::new());

unsafe extern "C" fn keep(level: CEnum<ggml_log_level>, text: *const c_char, _: *mut c_void) {
    // SAFETY: the log passes a C string.
    let text = unsafe { CStr::from_ptr(text) }.to_string_lossy().trim_end().to_owned();
    LOG.lock().unwrap_or_else(PoisonError::into_inner).push((level.get(), text));
}

fn take_log() -> Vec<(Option<ggml_log_level>, String)> {
    mem::take(&mut LOG.lock().unwrap_or_else(PoisonError::into_inner))
}

/// A failure, with the errors that the libraries have logged for it.
fn explain(failure: &anyhow::Error) -> String {
    let errors = take_log().into_iter().filter(|(level, _)| *level == Some(ggml_log_level::ERROR));
    errors.fold(format!("FAILED: {failure:#}"), |text, (_, line)| format!("{text}\n    {line}"))
}

/// Says what each backend has found. The plug-ins give their reasons to the log as they start.
fn list_backends(devices: &[Device], folder: &Path, log: &[(Option<ggml_log_level>, String)]) {
    let names = |backend_name: &str| -> Vec<_> {
        devices.iter().filter(|device| device.backend_name == backend_name).map(|device| device.name.as_str()).collect()
    };
    let mut backends = GPU_BACKENDS.to_vec();
    for device in devices {
        if !backends.iter().any(|(name, _)| *name == device.backend_name) {
            backends.push((&device.backend_name, &device.backend_name));
        }
    }
    for (backend_name, title) in backends {
        let found = names(backend_name).join(", ");
        let file = format!("libggml-{}{DLL_SUFFIX}", title.to_lowercase());
        let state = if !found.is_empty() {
            found
        } else if title == "Metal" && !cfg!(target_os = "macos") {
            "no device: it needs macOS".into()
        } else if !folder.join(&file).exists() {
            format!("no device: {file} is not in {}", folder.display())
        } else {
            "no device".into()
        };
        outln!("{title:<8}{state}");
        let is_about_it = |line: &str| {
            let names_it = line.contains(title) || line.contains(&file) || title == "Vulkan" && line.contains("_VK_");
            // libggml adds that to a plug-in's own reason.
            names_it && !line.ends_with("it cannot run on this machine")
        };
        for (level, line) in log {
            let is_remark = match level {
                Some(ggml_log_level::INFO) => false,
                Some(ggml_log_level::DEBUG) => names(backend_name).is_empty(),
                _ => true,
            };
            if is_remark && is_about_it(line) {
                outln!("        {line}");
            }
        }
    }
}

/// Prints a line of the report, and gives the value if there is one.
fn report<T>(title: &str, outcome: Result<T>, describe: impl FnOnce(&T) -> String) -> Option<T> {
    outln!("  {title:<34}{}", outcome.as_ref().map_or_else(explain, describe));
    take_log();
    outcome.ok()
}

impl Doctor {
    pub fn run(self) -> Result<()> {
        if self.tune.is_some() {
            // SAFETY: the process has no other thread yet.
            unsafe { env::set_var(tune::VARIABLE, "1") };
        }
        let folder = crate::installation::library_folder([api::LIBLLAMA])?;
        let api = Api::load(&folder)?;
        // SAFETY: the callback takes no data, and may be called from any thread.
        unsafe { (api.llama_log_set)(Some(keep), ptr::null_mut()) };
        let mut devices = Device::all(&api);
        let log = take_log();
        list_backends(&devices, &folder, &log);
        if let Some(name) = &self.device {
            devices.retain(|device| device.name.eq_ignore_ascii_case(name));
            ensure!(!devices.is_empty(), "there is no device {name}");
        }
        if self.tune.is_some() {
            devices.retain(|device| device.backend_name == "CUDA");
            ensure!(!devices.is_empty(), "there is no device to tune: only CUDA has variants of its kernels");
        }
        let failed: Vec<_> = devices.iter().filter(|device| !self.examine(device)).map(|it| it.name.as_str()).collect();
        ensure!(failed.is_empty(), "not all is well with {}", failed.join(" and "));
        let has_failed_self_test = log.iter().any(|(_, line)| line.contains("the self-test"));
        ensure!(self.device.is_some() || !has_failed_self_test, "a GPU has failed the self-test");
        outln!("\nall is well");
        Ok(())
    }

    /// Whether all went well.
    fn examine(&self, device: &Device) -> bool {
        let [free, total] = device.memory().map(|bytes| HumanBytes(bytes as u64));
        outln!("\n{}: {}, {free} free of {total}", device.name, device.description);
        if let Some(model) = &self.tune {
            let describe = |&count: &usize| match count {
                0 => "none: this device uses only the shared kernels".into(),
                _ => format!("{count}, with a star at the fastest kernel for each"),
            };
            return report("shapes tuned", tune::search(device, model), describe).is_some();
        }
        let mut is_well = true;
        for case in operators::cases() {
            let describe =
                |error: &Option<f64>| error.map_or("left to the CPU".into(), |it| format!("ok, error {it:.0e}"));
            is_well &= report(&case.name, case.compare(device), describe).is_some();
        }
        let measured = report("memory bandwidth", bandwidth::measure(device), |rate| format!("{:.1} GB/s", rate / 1e9));
        let Some(bandwidth) = measured else { return false };
        if !self.bench {
            return is_well;
        }
        for file_type in &model::FILE_TYPES {
            let describe = |speed: &bench::Speed| speed.describe(bandwidth);
            is_well &= report(&format!("1B model in {}", file_type.name), bench::measure(device, file_type), describe)
                .is_some();
        }
        is_well
    }
}
