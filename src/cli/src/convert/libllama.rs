//! The installed libllama, which loads each converted model as a check, and quantizes GGUF files.

use std::ffi::{CStr, CString, c_char, c_void};
use std::path::Path;
use std::ptr;
use std::sync::Mutex;

use anyhow::{Context, Result, anyhow};
use ggml_abi::{CEnum, ggml_log_callback, ggml_log_level, gguf_init_params};
use ggml_gguf::Header;
use libloading::Library;
use llama_abi::{llama_context_params, llama_model_params, llama_model_quantize_params};
use llama_quantize::Ftype;

use crate::installation::{LIBLLAMA, library_folder};

type Pointer = *mut c_void;

/// Enough to build a prefill graph, and little to allocate.
const CHECK_N_CTX: u32 = 32;

/// The errors that the library has logged.
static ERRORS: Mutex<String> = Mutex::new(String::new());

unsafe extern "C" fn keep_errors(level: CEnum<ggml_log_level>, text: *const c_char, _: Pointer) {
    if level.get() == Some(ggml_log_level::ERROR)
        && let Ok(mut errors) = ERRORS.lock()
    {
        // SAFETY: ggml's log callback is promised a C string.
        errors.push_str(&unsafe { CStr::from_ptr(text) }.to_string_lossy());
    }
}

fn logged_error() -> anyhow::Error {
    let errors = ERRORS.lock().map(|mut errors| std::mem::take(&mut *errors)).unwrap_or_default();
    anyhow!("{}", errors.trim().trim_start_matches("llama: "))
}

macro_rules! functions {
    ($(fn $name:ident($($argument:ty),*) $(-> $result:ty)?;)+) => {
        pub struct Libllama {
            $($name: unsafe extern "C" fn($($argument),*) $(-> $result)?,)+
        }

        impl Libllama {
            pub fn open() -> Result<Self> {
                let path = library_folder([LIBLLAMA])?.join(LIBLLAMA);
                // SAFETY: the library is ours, and is never closed. It and the libggml that it loads have these types.
                unsafe {
                    let library = Library::new(&path).with_context(|| format!("cannot open {}", path.display()))?;
                    let library = Box::leak(Box::new(library));
                    let this = Self { $($name: *library.get(stringify!($name)).context(stringify!($name))?,)+ };
                    (this.llama_log_set)(Some(keep_errors), ptr::null_mut());
                    Ok(this)
                }
            }
        }
    };
}

functions! {
    fn llama_log_set(ggml_log_callback, Pointer);
    fn gguf_init_from_buffer(*const u8, usize, gguf_init_params) -> Pointer;
    fn gguf_free(Pointer);
    fn llama_model_default_params() -> llama_model_params;
    fn guanaco_model_describe(Pointer, llama_model_params) -> Pointer;
    fn llama_model_free(Pointer);
    fn llama_context_default_params() -> llama_context_params;
    fn llama_init_from_model(Pointer, llama_context_params) -> Pointer;
    fn llama_free(Pointer);
    fn llama_model_quantize_default_params() -> llama_model_quantize_params;
    fn llama_model_quantize(*const c_char, *const c_char, &llama_model_quantize_params) -> u32;
}

impl Libllama {
    /// Loads the model that a file's header describes, and builds its graph. Neither step reads the tensors' data.
    pub fn check_loads(&self, header: &Header) -> Result<()> {
        let bytes = header.to_bytes();
        let mut no_devices = [ptr::null_mut::<c_void>()];
        // SAFETY: the buffer and the list of devices, which ends with NULL, outlive the calls. Each object is freed
        // once, after what was made from it. The functions that make a model and a context, and those that free,
        // take NULL.
        let has_loaded = unsafe {
            let gguf_params = gguf_init_params { no_alloc: true, ctx: ptr::null_mut() };
            let metadata = (self.gguf_init_from_buffer)(bytes.as_ptr(), bytes.len(), gguf_params);
            let model_params =
                llama_model_params { devices: no_devices.as_mut_ptr().cast(), ..(self.llama_model_default_params)() };
            let model = (self.guanaco_model_describe)(metadata, model_params);
            let context_params = llama_context_params { n_ctx: CHECK_N_CTX, ..(self.llama_context_default_params)() };
            let context = if model.is_null() { model } else { (self.llama_init_from_model)(model, context_params) };
            (self.llama_free)(context);
            (self.llama_model_free)(model);
            (self.gguf_free)(metadata);
            !context.is_null()
        };
        if has_loaded { Ok(()) } else { Err(logged_error()) }
    }

    /// The input may be quantized already, and may be the first file of a split model.
    pub fn quantize(&self, input: &Path, output: &Path, ftype: Ftype) -> Result<()> {
        let input = CString::new(input.as_os_str().as_encoded_bytes())?;
        let output = CString::new(output.as_os_str().as_encoded_bytes())?;
        // SAFETY: the paths are C strings, and the default parameters hold no pointers but NULL.
        let status = unsafe {
            let params = llama_model_quantize_params {
                ftype: CEnum::from_raw(ftype as i32),
                allow_requantize: true,
                ..(self.llama_model_quantize_default_params)()
            };
            (self.llama_model_quantize)(input.as_ptr(), output.as_ptr(), &params)
        };
        if status == 0 { Ok(()) } else { Err(logged_error()) }
    }
}
