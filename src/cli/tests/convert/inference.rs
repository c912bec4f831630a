//! Runs a converted model on the installed libllama.

use std::ffi::{CString, c_char, c_void};
use std::path::Path;
use std::sync::LazyLock;
use std::{ptr, slice};

use ggml_abi::{CEnum, ggml_log_callback, ggml_log_level};
use libloading::Library;
use llama_abi::{llama_batch, llama_context_params, llama_model_params};

use crate::support::PREFIX;

type Pointer = *mut c_void;

static LIBLLAMA: LazyLock<Library> = LazyLock::new(|| {
    let name = if cfg!(target_os = "macos") { "lib/libllama.1.dylib" } else { "lib/libllama.so.1" };
    // SAFETY: the library is ours.
    unsafe { Library::new(PREFIX.join(name)) }.unwrap()
});

macro_rules! call {
    ($name:ident($($argument:expr => $ty:ty),*) $(-> $result:ty)?) => {
        LIBLLAMA.get::<unsafe extern "C" fn($($ty),*) $(-> $result)?>(stringify!($name)).unwrap()($($argument),*)
    };
}

extern "C" fn discard(_: CEnum<ggml_log_level>, _: *const c_char, _: Pointer) {}

/// The first `len` logits of the last token or, if `is_pooled`, of the sequence's embedding or scores. A model with an
/// encoder and a decoder gets the tokens in both.
pub fn run(path: &Path, mut tokens: Vec<i32>, is_pooled: bool, len: usize) -> Vec<f32> {
    let path = CString::new(path.as_os_str().as_encoded_bytes()).unwrap();
    let mut no_devices = [ptr::null_mut::<c_void>()];
    // SAFETY: the types are llama.h's. The path, the list of devices and the tokens outlive the calls, and the result,
    // which has `len` values or more, is copied before the context is freed.
    unsafe {
        call!(llama_log_set(Some(discard) => ggml_log_callback, ptr::null_mut() => Pointer));
        let defaults = call!(llama_model_default_params() -> llama_model_params);
        let params = llama_model_params { devices: no_devices.as_mut_ptr().cast(), ..defaults };
        let model = call!(llama_model_load_from_file(path.as_ptr() => _, params => _) -> Pointer);
        assert!(!model.is_null());
        let defaults = call!(llama_context_default_params() -> llama_context_params);
        let params = llama_context_params { n_ctx: 256, n_threads_batch: 1, embeddings: is_pooled, ..defaults };
        let context = call!(llama_init_from_model(model => _, params => _) -> Pointer);
        assert!(!context.is_null());

        let mut batch =
            || call!(llama_batch_get_one(tokens.as_mut_ptr() => _, tokens.len() as i32 => _) -> llama_batch);
        if call!(llama_model_has_encoder(model => _) -> bool) {
            assert_eq!(call!(llama_encode(context => _, batch() => _) -> i32), 0);
        }
        if call!(llama_model_has_decoder(model => _) -> bool) {
            assert_eq!(call!(llama_decode(context => _, batch() => _) -> i32), 0);
        }
        let values = if is_pooled {
            call!(llama_get_embeddings_seq(context => _, 0 => i32) -> *const f32)
        } else {
            call!(llama_get_logits_ith(context => _, -1 => i32) -> *const f32)
        };
        assert!(!values.is_null());
        let values = slice::from_raw_parts(values, len).to_vec();
        call!(llama_free(context => _));
        call!(llama_model_free(model => _));
        values
    }
}
