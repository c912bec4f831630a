//! A model's parameters and properties.

use std::ffi::{c_char, c_void};

use ggml_abi::{CEnum, enumeration, ggml_backend_buffer_type_t, ggml_backend_dev_t, ggml_tensor};

use crate::llama_model_kv_override;

/// How a model is split over several devices.
/// cbindgen:prefix-with-name
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum llama_split_mode {
    /// It is not: `main_gpu` has it.
    NONE = 0,
    /// Each device has some of the layers, with their KV cache.
    LAYER = 1,
    /// As `LAYER`, and the rows of each matrix are split too if the backend can.
    ROW = 2,
    /// Tensor parallelism: every device holds a shard of every layer, and all work on each token.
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

/// Puts the tensors whose names contain a match of an ECMAScript regular expression in a buffer type.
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
    /// Loads the MTP (NextN) layers, where an architecture has them.
    pub load_mtp: bool,
}

/// Fills one tensor of a model that has no file, as with `ggml_backend_tensor_set`.
pub type llama_model_set_tensor_data_t = Option<unsafe extern "C" fn(tensor: *mut ggml_tensor, userdata: *mut c_void)>;

/// The sampling settings that a model's makers may recommend.
/// cbindgen:prefix-with-name
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum llama_model_meta_key {
    SAMPLING_SEQUENCE,
    SAMPLING_TOP_K,
    SAMPLING_TOP_P,
    SAMPLING_MIN_P,
    SAMPLING_XTC_PROBABILITY,
    SAMPLING_XTC_THRESHOLD,
    SAMPLING_TEMP,
    SAMPLING_PENALTY_LAST_N,
    SAMPLING_PENALTY_REPEAT,
    SAMPLING_MIROSTAT,
    SAMPLING_MIROSTAT_TAU,
    SAMPLING_MIROSTAT_ETA,
}

enumeration!(llama_model_meta_key:
    SAMPLING_SEQUENCE SAMPLING_TOP_K SAMPLING_TOP_P SAMPLING_MIN_P SAMPLING_XTC_PROBABILITY SAMPLING_XTC_THRESHOLD
    SAMPLING_TEMP SAMPLING_PENALTY_LAST_N SAMPLING_PENALTY_REPEAT SAMPLING_MIROSTAT SAMPLING_MIROSTAT_TAU
    SAMPLING_MIROSTAT_ETA);

/// Which elements of a head RoPE rotates together. The values are those of `GGML_ROPE_TYPE_*`.
/// cbindgen:prefix-with-name
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum llama_rope_type {
    NONE = -1,
    NORM = 0,
    NEOX = 2,
    MROPE = 8,
    IMROPE = 40,
    VISION = 24,
}

enumeration!(llama_rope_type: NONE NORM NEOX MROPE IMROPE VISION);

/// The head of a DFlash draft model.
/// cbindgen:prefix-with-name
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum llama_dflash_variant {
    /// The model is no such draft.
    NONE = -1,
    DFLASH = 0,
    DFLASH2 = 1,
    DSPARK = 2,
    LILICORR = 3,
}
