//! The installed libraries. They are opened only for this command, so that the others work without them.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::ops::Deref;
use std::path::Path;
use std::{ptr, thread};

use anyhow::{Context as _, Result, ensure};
use ggml_abi::*;
use libloading::Library;
use llama_abi::{llama_batch, llama_context_params, llama_model_params};

pub const LIBLLAMA: &str = if cfg!(target_os = "macos") { "libllama.1.dylib" } else { "libllama.so.1" };

pub type Context = *mut ggml_context;
pub type Pointer = *mut c_void;

macro_rules! functions {
    ($(fn $name:ident($($argument:ty),*) $(-> $result:ty)?;)+) => {
        pub struct Api {
            $(pub $name: unsafe extern "C" fn($($argument),*) $(-> $result)?,)+
        }

        impl Api {
            pub fn load(folder: &Path) -> Result<Self> {
                let path = folder.join(LIBLLAMA);
                // SAFETY: the library is ours, and is never closed. It and the libggml that it loads have these types.
                unsafe {
                    let library = Library::new(&path).with_context(|| format!("cannot open {}", path.display()))?;
                    let library = Box::leak(Box::new(library));
                    Ok(Self { $($name: *library.get(stringify!($name)).context(stringify!($name))?,)+ })
                }
            }
        }
    };
}

functions! {
    fn ggml_backend_load_all();
    fn ggml_backend_dev_count() -> usize;
    fn ggml_backend_dev_get(usize) -> ggml_backend_dev_t;
    fn ggml_backend_dev_name(ggml_backend_dev_t) -> *const c_char;
    fn ggml_backend_dev_description(ggml_backend_dev_t) -> *const c_char;
    fn ggml_backend_dev_memory(ggml_backend_dev_t, &mut usize, &mut usize);
    fn ggml_backend_dev_backend_reg(ggml_backend_dev_t) -> ggml_backend_reg_t;
    fn ggml_backend_reg_name(ggml_backend_reg_t) -> *const c_char;
    fn ggml_backend_dev_init(ggml_backend_dev_t, *const c_char) -> Pointer;
    fn ggml_backend_cpu_init() -> Pointer;
    fn ggml_backend_cpu_set_n_threads(Pointer, c_int);
    fn ggml_backend_cpu_set_use_ref(Pointer, bool);
    fn ggml_backend_free(Pointer);
    fn ggml_backend_supports_op(Pointer, Tensor) -> bool;
    fn ggml_backend_alloc_ctx_tensors(Context, Pointer) -> Pointer;
    fn ggml_backend_buffer_clear(Pointer, u8);
    fn ggml_backend_buffer_free(Pointer);
    fn ggml_backend_tensor_set(Tensor, *const u8, usize, usize);
    fn ggml_backend_tensor_get(Tensor, *mut u8, usize, usize);
    fn ggml_backend_graph_compute_async(Pointer, Pointer) -> CEnum<ggml_status>;
    fn ggml_backend_synchronize(Pointer);

    fn ggml_init(ggml_init_params) -> Context;
    fn ggml_free(Context);
    fn ggml_new_tensor(Context, ggml_type, c_int, &[i64; 4]) -> Tensor;
    fn ggml_new_graph(Context) -> Pointer;
    fn ggml_build_forward_expand(Pointer, Tensor);
    fn ggml_mul(Context, Tensor, Tensor) -> Tensor;
    fn ggml_swiglu_split(Context, Tensor, Tensor) -> Tensor;
    fn ggml_rms_norm(Context, Tensor, f32) -> Tensor;
    fn ggml_soft_max(Context, Tensor) -> Tensor;
    fn ggml_sum_rows(Context, Tensor) -> Tensor;
    fn ggml_argsort(Context, Tensor, ggml_sort_order) -> Tensor;
    fn ggml_rope(Context, Tensor, Tensor, c_int, c_int) -> Tensor;
    fn ggml_get_rows(Context, Tensor, Tensor) -> Tensor;
    fn ggml_set_rows(Context, Tensor, Tensor, Tensor) -> Tensor;
    fn ggml_mul_mat(Context, Tensor, Tensor) -> Tensor;
    fn ggml_mul_mat_id(Context, Tensor, Tensor, Tensor) -> Tensor;
    fn ggml_flash_attn_ext(Context, Tensor, Tensor, Tensor, Tensor, f32, f32, f32) -> Tensor;

    fn llama_log_set(ggml_log_callback, Pointer);
    fn llama_model_default_params() -> llama_model_params;
    fn llama_model_load_from_file(*const c_char, llama_model_params) -> Pointer;
    fn llama_model_free(Pointer);
    fn llama_model_get_vocab(Pointer) -> Pointer;
    fn llama_vocab_n_tokens(Pointer) -> i32;
    fn llama_context_default_params() -> llama_context_params;
    fn llama_init_from_model(Pointer, llama_context_params) -> Pointer;
    fn llama_free(Pointer);
    fn llama_get_memory(Pointer) -> Pointer;
    fn llama_memory_clear(Pointer, bool);
    fn llama_batch_get_one(*mut i32, i32) -> llama_batch;
    fn llama_decode(Pointer, llama_batch) -> i32;
    fn llama_get_logits_ith(Pointer, i32) -> *const f32;
}

/// An object of the libraries, with the function that frees it.
pub struct Owned<T> {
    object: *mut T,
    free: unsafe extern "C" fn(*mut T),
}

impl<T> Owned<T> {
    /// # Safety
    /// The object must be null, or the caller's to free in this way.
    pub unsafe fn new(object: *mut T, free: unsafe extern "C" fn(*mut T), failure: &'static str) -> Result<Self> {
        ensure!(!object.is_null(), failure);
        Ok(Self { object, free })
    }
}

impl<T> Deref for Owned<T> {
    type Target = *mut T;

    fn deref(&self) -> &*mut T {
        &self.object
    }
}

impl<T> Drop for Owned<T> {
    fn drop(&mut self) {
        // SAFETY: the caller of `new` promised that the object is ours to free in this way.
        unsafe { (self.free)(self.object) }
    }
}

pub type Backend = Owned<c_void>;

pub fn n_threads() -> c_int {
    thread::available_parallelism().map_or(1, |count| count.get() as c_int)
}

pub struct Device<'a> {
    pub api: &'a Api,
    pub raw: ggml_backend_dev_t,
    pub name: String,
    pub description: String,
    pub backend_name: String,
}

impl<'a> Device<'a> {
    pub fn all(api: &'a Api) -> Vec<Self> {
        // SAFETY: each index is below the count. Devices, their registrations and their names last.
        unsafe {
            (api.ggml_backend_load_all)();
            let text = |text| CStr::from_ptr(text).to_string_lossy().trim().to_owned();
            let device = |raw| Self {
                api,
                raw,
                name: text((api.ggml_backend_dev_name)(raw)),
                description: text((api.ggml_backend_dev_description)(raw)),
                backend_name: text((api.ggml_backend_reg_name)((api.ggml_backend_dev_backend_reg)(raw))),
            };
            (0..(api.ggml_backend_dev_count)()).map(|index| device((api.ggml_backend_dev_get)(index))).collect()
        }
    }

    pub fn is_cpu(&self) -> bool {
        self.backend_name == "CPU"
    }

    /// Free and total bytes.
    pub fn memory(&self) -> [usize; 2] {
        let mut free = 0;
        let mut total = 0;
        // SAFETY: the device is valid.
        unsafe { (self.api.ggml_backend_dev_memory)(self.raw, &mut free, &mut total) };
        [free, total]
    }

    pub fn start(&self) -> Result<Backend> {
        let api = self.api;
        // SAFETY: the device is valid, and only the CPU's backend is given threads.
        unsafe {
            let backend = (api.ggml_backend_dev_init)(self.raw, ptr::null());
            let backend = Owned::new(backend, api.ggml_backend_free, "the backend does not start")?;
            if self.is_cpu() {
                (api.ggml_backend_cpu_set_n_threads)(*backend, n_threads());
            }
            Ok(backend)
        }
    }
}

/// The CPU with its plain operators, which share no kernel with the fast ones.
pub fn plain_cpu(api: &Api) -> Result<Backend> {
    // SAFETY: the backend is the CPU's.
    unsafe {
        let backend = Owned::new((api.ggml_backend_cpu_init)(), api.ggml_backend_free, "the CPU does not start")?;
        (api.ggml_backend_cpu_set_use_ref)(*backend, true);
        Ok(backend)
    }
}
