//! What the translating library needs of libllama beyond the interface of 1.0.0. It is exported, but in no header.

use std::ffi::c_void;

use ggml_abi::{ggml_backend_buffer_type_t, gguf_context};
use llama_abi::llama_model_params;

use crate::boundary::{Handle, guard};
use crate::model::llama_model;
use crate::model::load::describe;

#[unsafe(no_mangle)]
unsafe extern "C" fn guanaco_model_describe(
    metadata: *mut gguf_context,
    params: llama_model_params,
) -> Handle<llama_model> {
    // SAFETY: the arguments are those of `llama_model_init_from_user`.
    guard(Handle::NULL, || unsafe { describe(metadata, params) })
}

/// Calls `add` with the type and the bytes of each buffer of weights.
#[unsafe(no_mangle)]
unsafe extern "C" fn guanaco_model_usage(
    model: Option<&llama_model>,
    list: *mut c_void,
    add: unsafe extern "C" fn(*mut c_void, ggml_backend_buffer_type_t, usize),
) {
    let Some(model) = model else { return };
    for (buffer_type, bytes) in guard(Vec::new(), || Ok(model.inner.buffer_sizes())) {
        // SAFETY: the caller gave this function with this list.
        unsafe { add(list, buffer_type.as_ptr(), bytes) };
    }
}
