//! How to load a model.

use std::ffi::{CStr, c_char};
use std::ptr;

use anyhow::{Context, Result};
use ggml_abi::{CEnum, Enumeration};
use ggml_client::{BufferType, Device};
use llama_abi::*;
use llama_runtime::{DeviceParams, LoadParams, MmapMode, SplitMode};

use crate::boundary::{array, c_str, guard, known, terminated};
use crate::library::MAX_DEVICES;

/// Every layer on the GPUs, a mapped file, and repacking.
#[unsafe(no_mangle)]
pub extern "C" fn llama_model_default_params() -> llama_model_params {
    llama_model_params {
        devices: ptr::null_mut(),
        tensor_buft_overrides: ptr::null(),
        n_gpu_layers: -1,
        split_mode: llama_split_mode::LAYER.into(),
        load_mode: llama_load_mode::AUTO.into(),
        lazy_mode: llama_lazy_mode::AUTO.into(),
        main_gpu: 0,
        tensor_split: ptr::null(),
        progress_callback: None,
        progress_callback_user_data: ptr::null_mut(),
        kv_overrides: ptr::null(),
        vocab_only: false,
        check_tensors: false,
        use_extra_bufts: true,
        no_host: false,
        no_alloc: false,
        load_mtp: false,
    }
}

/// # Safety
/// `devices` and `tensor_split` must be as their fields say.
unsafe fn device_params(params: &llama_model_params) -> Result<DeviceParams> {
    let split_mode = match known(params.split_mode, "split_mode")? {
        llama_split_mode::NONE => SplitMode::Single(params.main_gpu),
        llama_split_mode::LAYER => SplitMode::Layers,
        llama_split_mode::ROW => SplitMode::Rows,
        llama_split_mode::TENSOR => SplitMode::Tensors,
    };
    // SAFETY: `devices` ends with null, and the others are live devices.
    let devices: Option<Vec<_>> = (!params.devices.is_null()).then(|| unsafe {
        terminated(params.devices, |it| it.is_null()).iter().filter_map(|&it| Device::from_raw(it)).collect()
    });
    // Programs often pass a share for each device that they have, and no more.
    let n_gpus = || Device::all().filter(|&device| Some(device) != Device::cpu()).count();
    let n_shares = if params.tensor_split.is_null() { 0 } else { devices.as_ref().map_or_else(n_gpus, Vec::len) };
    Ok(DeviceParams {
        devices,
        split_mode,
        // SAFETY: `tensor_split` has a share for each device.
        tensor_split: unsafe { array(params.tensor_split, n_shares.min(MAX_DEVICES), "tensor_split") }?.to_vec(),
        n_gpu_layers: usize::try_from(params.n_gpu_layers).unwrap_or(usize::MAX),
        use_extra_bufts: params.use_extra_bufts,
        use_pinned_memory: !params.no_host,
    })
}

/// # Safety
/// The pointers must be as the fields say.
pub(super) unsafe fn convert(params: &llama_model_params) -> Result<LoadParams> {
    let (mapping, lock) = match known(params.load_mode, "load_mode")? {
        llama_load_mode::AUTO => (MmapMode::Auto, false),
        llama_load_mode::NONE => (MmapMode::Never, false),
        llama_load_mode::MMAP => (MmapMode::Always, false),
        llama_load_mode::MLOCK => (MmapMode::Never, true),
        llama_load_mode::MMAP_MLOCK => (MmapMode::Always, true),
        llama_load_mode::DIRECT_IO => (MmapMode::Uncached, false),
    };
    let lazy_from = match known(params.lazy_mode, "lazy_mode")? {
        llama_lazy_mode::OFF => usize::MAX,
        llama_lazy_mode::AUTO => LoadParams::DEFAULT_LAZY_FROM,
        llama_lazy_mode::ON => 0,
    };
    // SAFETY: `devices` and `tensor_split` are as their fields say.
    let devices = unsafe { device_params(params) }?;
    let mut overrides = Vec::new();
    // SAFETY: the list is null or ends with a null pattern. The other patterns are C strings, beside live buffer types.
    unsafe {
        for it in terminated(params.tensor_buft_overrides, |it| it.pattern.is_null()) {
            let pattern = CStr::from_ptr(it.pattern).to_string_lossy().into_owned();
            overrides.push((pattern, BufferType::from_raw(it.buft).context("a tensor override has no buffer type")?));
        }
    }
    let llama_model_params { vocab_only, check_tensors, no_alloc, .. } = *params;
    Ok(LoadParams {
        load_mtp: params.load_mtp,
        devices,
        tensor_buft_overrides: overrides,
        mapping,
        use_mlock: lock,
        lazy_from,
        vocab_only,
        check_tensors,
        no_alloc,
    })
}

fn load_mode_name(mode: llama_load_mode) -> &'static CStr {
    match mode {
        llama_load_mode::AUTO => c"auto",
        llama_load_mode::NONE => c"none",
        llama_load_mode::MMAP => c"mmap",
        llama_load_mode::MLOCK => c"mlock",
        llama_load_mode::MMAP_MLOCK => c"mmap+mlock",
        llama_load_mode::DIRECT_IO => c"dio",
    }
}

/// A load mode's name on a command line, or "unknown".
#[unsafe(no_mangle)]
pub extern "C" fn llama_load_mode_name(load_mode: CEnum<llama_load_mode>) -> *const c_char {
    load_mode.get().map_or(c"unknown", load_mode_name).as_ptr()
}

/// The load mode with this name. An unknown name is logged, and gives `LLAMA_LOAD_MODE_AUTO`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn llama_load_mode_from_str(name: *const c_char) -> llama_load_mode {
    guard(llama_load_mode::AUTO, || {
        // SAFETY: the name is null or a C string.
        let name = unsafe { c_str(name, "the name") }?;
        llama_load_mode::ALL
            .iter()
            .copied()
            .find(|&mode| load_mode_name(mode) == name)
            .with_context(|| format!("there is no load mode {name:?}"))
    })
}
