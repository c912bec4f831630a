//! The library as a whole: starting it, and what it can do.

use std::ffi::{CString, c_char};
use std::sync::{Mutex, PoisonError};

use anyhow::Context;
use ggml_abi::{CEnum, ggml_backend_dev_type, ggml_numa_strategy};
use ggml_client::{Device, Registry, sys};

use crate::boundary::{guard, known};

pub(crate) const MAX_DEVICES: usize = 16;

/// The release of llama.cpp whose interface this library has.
#[unsafe(no_mangle)]
pub extern "C" fn llama_version() -> *const c_char {
    c"1.0.0".as_ptr()
}

/// The release of Guanaco, such as `0.1.0`. llama.cpp lacks this function, so look it up with `dlsym` to tell them apart.
#[unsafe(no_mangle)]
pub extern "C" fn guanaco_version() -> *const c_char {
    concat!(env!("CARGO_PKG_VERSION"), "\0").as_ptr().cast()
}

/// Loads ggml's backends, unless the program has done so. Call it once, before loading a model.
#[unsafe(no_mangle)]
pub extern "C" fn llama_backend_init() {
    sys::ggml_time_init();
    guard((), || {
        Registry::load_if_empty();
        Ok(())
    });
}

/// Frees the tables that quantizing made.
#[unsafe(no_mangle)]
pub extern "C" fn llama_backend_free() {
    // SAFETY: the tables are made again when they are next needed.
    unsafe { sys::ggml_quantize_free() }
}

/// Chooses how the CPU's threads are placed on a machine with several NUMA nodes.
#[unsafe(no_mangle)]
pub extern "C" fn llama_numa_init(numa: CEnum<ggml_numa_strategy>) {
    guard((), || {
        let strategy = known(numa, "the strategy")?;
        if strategy != ggml_numa_strategy::DISABLED {
            Device::cpu().context("no CPU backend is loaded")?.init_numa(strategy);
        }
        Ok(())
    });
}

/// Microseconds on a clock that never goes back.
#[unsafe(no_mangle)]
pub extern "C" fn llama_time_us() -> i64 {
    ggml_client::time_us()
}

/// The length of `tensor_split`.
#[unsafe(no_mangle)]
pub extern "C" fn llama_max_devices() -> usize {
    MAX_DEVICES
}

/// The largest `n_seq_max`.
#[unsafe(no_mangle)]
pub extern "C" fn llama_max_parallel_sequences() -> usize {
    llama_models::MAX_SEQUENCES
}

/// A size for `tensor_buft_overrides` that is enough for any model. Longer lists work too.
#[unsafe(no_mangle)]
pub extern "C" fn llama_max_tensor_buft_overrides() -> usize {
    4096
}

/// Whether a model file can be mapped with `mmap`.
#[unsafe(no_mangle)]
pub extern "C" fn llama_supports_mmap() -> bool {
    cfg!(unix)
}

/// Whether weights can be locked in memory with `mlock`.
#[unsafe(no_mangle)]
pub extern "C" fn llama_supports_mlock() -> bool {
    cfg!(unix)
}

/// Whether there is a GPU, or a way to reach a remote one.
#[unsafe(no_mangle)]
pub extern "C" fn llama_supports_gpu_offload() -> bool {
    let is_gpu =
        |device: Device| matches!(device.kind(), Some(ggml_backend_dev_type::GPU | ggml_backend_dev_type::IGPU));
    llama_supports_rpc() || guard(false, || Ok(Device::all().any(is_gpu)))
}

/// Whether ggml has its RPC backend.
#[unsafe(no_mangle)]
pub extern "C" fn llama_supports_rpc() -> bool {
    guard(false, || {
        Registry::load_if_empty();
        Ok(Registry::all().any(|registry| registry.name() == "RPC"))
    })
}

/// Guanaco's release and each backend's features, as `Guanaco : VERSION = 0.1.0 | CPU : AVX2 = 1 | ...`. The text lasts as
/// long as the library.
#[unsafe(no_mangle)]
pub extern "C" fn llama_print_system_info() -> *const c_char {
    static ANSWERS: Mutex<Vec<CString>> = Mutex::new(Vec::new());
    let describe = |registry: Registry| {
        let features: String =
            registry.features()?.iter().map(|(name, value)| format!("{name} = {value} | ")).collect();
        Some(format!("{} : {features}", registry.name()))
    };
    let text = guard(CString::default(), || {
        let backends: String = Registry::all().filter_map(describe).collect();
        Ok(CString::new(format!("Guanaco : VERSION = {} | {backends}", env!("CARGO_PKG_VERSION")))?)
    });
    let mut answers = ANSWERS.lock().unwrap_or_else(PoisonError::into_inner);
    if answers.last() != Some(&text) {
        answers.push(text);
    }
    answers[answers.len() - 1].as_ptr()
}
