//! How to load a model.

use std::ffi::{CStr, c_char, c_void};
use std::ptr;

use anyhow::{Context, Result};
use ggml_abi::{CEnum, Enumeration, enumeration, ggml_backend_buffer_type_t, ggml_backend_dev_t};
use ggml_client::{BufferType, Device};
use llama_runtime::{DeviceParams, LoadParams, Mapping, SplitMode};

use crate::boundary::{array, c_str, guard, known, terminated};
use crate::library::MAX_DEVICES;
use crate::types::llama_model_kv_override;

/// Under `LLAMA_LAZY_MODE_AUTO`, the size from which a table is left on disk.
const LAZY_BYTES: u64 = 4 << 30;

/// How a model is spread over several devices.
/// cbindgen:prefix-with-name
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum llama_split_mode {
    /// It is not: `main_gpu` has it.
    NONE = 0,
    /// Each device has some of the layers, with their caches.
    LAYER = 1,
    /// As `LAYER`, and the rows of each matrix are spread too if the back end can.
    ROW = 2,
    /// Every device holds a slice of every layer, and all work on each token.
    TENSOR = 3,
}

enumeration!(llama_split_mode: NONE LAYER ROW TENSOR);

/// How weights get from the file into memory.
/// cbindgen:prefix-with-name
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum llama_load_mode {
    /// `MMAP` if the file and every device allow it, else `NONE`.
    AUTO = -1,
    /// They are read.
    NONE = 0,
    /// The file is mapped, and those that need no other layout or device are used where they lie.
    MMAP = 1,
    /// They are read, and kept from being paged out.
    MLOCK = 2,
    MMAP_MLOCK = 3,
    /// They are read, and the file is not left in the page cache.
    DIRECT_IO = 4,
}

enumeration!(llama_load_mode: AUTO NONE MMAP MLOCK MMAP_MLOCK DIRECT_IO);

/// Whether the huge tables of some architectures are read only as their rows are needed.
/// cbindgen:prefix-with-name
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum llama_lazy_mode {
    OFF = 0,
    /// From 4 GiB on.
    AUTO = 1,
    ON = 2,
}

enumeration!(llama_lazy_mode: OFF AUTO ON);

/// Is told how much of a load is done, from 0 to 1, and cancels it by returning false.
pub type llama_progress_callback = Option<unsafe extern "C" fn(progress: f32, user_data: *mut c_void) -> bool>;

/// Puts the tensors whose names contain a match of an ECMAScript regular expression in one kind of memory.
#[repr(C)]
pub struct llama_model_tensor_buft_override {
    pub pattern: *const c_char,
    pub buft: ggml_backend_buffer_type_t,
}

/// Start from `llama_model_default_params`. Nothing that it points to is needed after the load.
#[repr(C)]
pub struct llama_model_params {
    /// The devices to use beside the CPU, ending with NULL. NULL stands for every GPU.
    pub devices: *mut ggml_backend_dev_t,
    /// NULL, or a list that ends with a NULL pattern. The first match counts.
    pub tensor_buft_overrides: *const llama_model_tensor_buft_override,
    /// How many layers go to devices, the output included. A negative number stands for all.
    pub n_gpu_layers: i32,
    pub split_mode: CEnum<llama_split_mode>,
    pub load_mode: CEnum<llama_load_mode>,
    pub lazy_mode: CEnum<llama_lazy_mode>,
    /// The index of the one device under `LLAMA_SPLIT_MODE_NONE`. A negative one stands for none.
    pub main_gpu: i32,
    /// Each device's share, in an array of `llama_max_devices()`. With NULL or zeros, shares follow free memory.
    pub tensor_split: *const f32,
    /// With NULL, progress is logged as dots.
    pub progress_callback: llama_progress_callback,
    pub progress_callback_user_data: *mut c_void,
    /// NULL, or a list that ends with an empty key.
    pub kv_overrides: *const llama_model_kv_override,
    /// Loads no weights.
    pub vocab_only: bool,
    /// Refuses weights that are infinite or not numbers.
    pub check_tensors: bool,
    /// Lets the CPU repack weights, which is faster but cannot be paged out or shared between processes.
    pub use_extra_bufts: bool,
    /// Keeps host weights out of a device's pinned memory, so that they may be repacked.
    pub no_host: bool,
    /// Allocates nothing. Contexts can then say how much memory they would take, and cannot compute.
    pub no_alloc: bool,
    /// Loads the layers that predict further tokens, where an architecture has them.
    pub load_mtp: bool,
}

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

impl llama_model_params {
    unsafe fn device_params(&self) -> Result<DeviceParams> {
        let split_mode = match known(self.split_mode, "split_mode")? {
            llama_split_mode::NONE => SplitMode::Single(self.main_gpu),
            llama_split_mode::LAYER => SplitMode::Layers,
            llama_split_mode::ROW => SplitMode::Rows,
            llama_split_mode::TENSOR => SplitMode::Tensors,
        };
        // SAFETY: the caller's promise.
        let devices: Option<Vec<_>> = (!self.devices.is_null()).then(|| unsafe {
            terminated(self.devices, |it| it.is_null()).iter().filter_map(|&it| Device::from_raw(it)).collect()
        });
        // Programs often pass a share for each device that they have, and no more.
        let n_gpus = || Device::all().filter(|&device| Some(device) != Device::cpu()).count();
        let n_shares = if self.tensor_split.is_null() { 0 } else { devices.as_ref().map_or_else(n_gpus, Vec::len) };
        Ok(DeviceParams {
            devices,
            split_mode,
            // SAFETY: the caller's promise.
            shares: unsafe { array(self.tensor_split, n_shares.min(MAX_DEVICES), "tensor_split") }?.to_vec(),
            n_offloaded: usize::try_from(self.n_gpu_layers).unwrap_or(usize::MAX),
            repack: self.use_extra_bufts,
            pin: !self.no_host,
        })
    }

    /// # Safety
    /// The pointers must be as the fields say.
    pub(super) unsafe fn convert(&self) -> Result<LoadParams> {
        let (mapping, lock) = match known(self.load_mode, "load_mode")? {
            llama_load_mode::AUTO => (Mapping::Auto, false),
            llama_load_mode::NONE => (Mapping::Never, false),
            llama_load_mode::MMAP => (Mapping::Always, false),
            llama_load_mode::MLOCK => (Mapping::Never, true),
            llama_load_mode::MMAP_MLOCK => (Mapping::Always, true),
            llama_load_mode::DIRECT_IO => (Mapping::Uncached, false),
        };
        let lazy_from = match known(self.lazy_mode, "lazy_mode")? {
            llama_lazy_mode::OFF => usize::MAX,
            llama_lazy_mode::AUTO => LAZY_BYTES.try_into().unwrap_or(usize::MAX),
            llama_lazy_mode::ON => 0,
        };
        // SAFETY: as required above.
        let (devices, overrides) = unsafe {
            let convert = |it: &llama_model_tensor_buft_override| {
                let pattern = CStr::from_ptr(it.pattern).to_string_lossy().into_owned();
                Ok((pattern, BufferType::from_raw(it.buft).context("a tensor override has no buffer type")?))
            };
            let overrides = terminated(self.tensor_buft_overrides, |it| it.pattern.is_null());
            (self.device_params()?, overrides.iter().map(convert).collect::<Result<_>>()?)
        };
        let Self { vocab_only, check_tensors, no_alloc, .. } = *self;
        Ok(LoadParams {
            with_mtp: self.load_mtp,
            devices,
            overrides,
            mapping,
            lock,
            lazy_from,
            vocab_only,
            check_tensors,
            no_alloc,
        })
    }
}

impl llama_load_mode {
    fn name(self) -> &'static CStr {
        match self {
            Self::AUTO => c"auto",
            Self::NONE => c"none",
            Self::MMAP => c"mmap",
            Self::MLOCK => c"mlock",
            Self::MMAP_MLOCK => c"mmap+mlock",
            Self::DIRECT_IO => c"dio",
        }
    }
}

/// A load mode's name on a command line, or "unknown".
#[unsafe(no_mangle)]
pub extern "C" fn llama_load_mode_name(load_mode: CEnum<llama_load_mode>) -> *const c_char {
    load_mode.get().map_or(c"unknown", llama_load_mode::name).as_ptr()
}

/// The load mode with this name. An unknown name is logged, and gives `LLAMA_LOAD_MODE_AUTO`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn llama_load_mode_from_str(name: *const c_char) -> llama_load_mode {
    guard(llama_load_mode::AUTO, || {
        // SAFETY: the caller's promise.
        let name = unsafe { c_str(name, "the name") }?;
        llama_load_mode::ALL
            .iter()
            .copied()
            .find(|mode| mode.name() == name)
            .with_context(|| format!("there is no load mode {name:?}"))
    })
}
