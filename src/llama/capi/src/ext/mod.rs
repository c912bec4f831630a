//! The Rust side of `shim/ext.cpp`, which exports the C++ functions of llama.cpp's `llama-ext.h`.
//!
//! Its tools call these. None is in our headers, and the names here stay hidden.

mod quantize;
mod translation;

use std::ffi::{CStr, c_char, c_int, c_void};
use std::ptr;
use std::sync::atomic::Ordering;

use anyhow::{Context, Result, ensure};
use ggml_abi::{ggml_backend_buffer_t, ggml_backend_buffer_type_t, ggml_backend_dev_t, ggml_cgraph, ggml_tensor};
use ggml_gguf::Header;
use llama::{LoadParams, Model, ModelFile};
use llama_models::Architecture;

use crate::batch_ext::{change, llama_batch_ext};
use crate::boundary::{Handle, array, array_mut, c_str, guard, required, write_text};
use crate::context::{llama_context, locked};
use crate::memory::llama_memory_i;
use crate::model::llama_model;

/// The metadata keys, in the order of `llm_kv`. Those that start with a dot follow the architecture's name.
const KEYS: &str = include_str!("keys.txt");

fn architecture(ordinal: c_int) -> Option<Architecture> {
    Architecture::from_ordinal(ordinal as usize)
}

/// The ordinal that stands for an unknown architecture, one past the last.
#[unsafe(no_mangle)]
extern "C" fn guanaco_arch_count() -> c_int {
    Architecture::count() as c_int
}

#[unsafe(no_mangle)]
extern "C" fn guanaco_arch_name(ordinal: c_int) -> *const c_char {
    architecture(ordinal).map_or(c"(unknown)", Architecture::c_name).as_ptr()
}

#[unsafe(no_mangle)]
extern "C" fn guanaco_arch_is_implemented(ordinal: c_int) -> bool {
    architecture(ordinal).is_some_and(Architecture::is_implemented)
}

#[unsafe(no_mangle)]
extern "C" fn guanaco_arch_takes_mixed_batches(ordinal: c_int) -> bool {
    architecture(ordinal).is_none_or(Architecture::takes_mixed_batches)
}

#[unsafe(no_mangle)]
unsafe extern "C" fn guanaco_arch_key(ordinal: c_int, key: c_int, buffer: *mut c_char, size: usize) {
    let owner = architecture(ordinal).map_or("(unknown)", Architecture::name);
    let key = KEYS
        .split_whitespace()
        .nth(key as usize)
        .map(|key| if key.starts_with('.') { [owner, key].concat() } else { key.into() });
    // SAFETY: the shim passes its own buffer.
    unsafe { write_text(key.as_ref().map(String::as_bytes), buffer, size) };
}

#[unsafe(no_mangle)]
extern "C" fn guanaco_graph_reserve(context: Handle<llama_context>, n_tokens: u32, n_outputs: u32) -> *mut ggml_cgraph {
    guard(ptr::null_mut(), || {
        locked(context.get(), |runtime| runtime.graph_reserve(n_tokens as usize, n_outputs as usize))
    })
}

#[repr(C)]
struct ModelDescription {
    architecture: *const c_char,
    /// In the order of the keys below.
    sizes: [u32; 8],
}

/// A model with metadata and nothing else, for asking how its tensors would be quantized.
#[unsafe(no_mangle)]
unsafe extern "C" fn guanaco_model_from_description(description: Option<&ModelDescription>) -> Handle<llama_model> {
    const SIZES: &str = "embedding_length feed_forward_length block_count attention.head_count attention.head_count_kv \
                         expert_count attention.key_length attention.value_length";
    guard(Handle::NULL, || {
        let description = required(description, "the description")?;
        let mut header = Header::default();
        // SAFETY: the name is null or a C string.
        let name = unsafe { c_str(description.architecture, "the architecture") }?.to_str()?;
        header.set("general.architecture", name)?;
        header.set("tokenizer.ggml.model", "no_vocab")?;
        for (key, size) in SIZES.split_whitespace().zip(description.sizes) {
            header.set(format!("{name}.{key}"), size)?;
        }
        let params = LoadParams { vocab_only: true, ..LoadParams::default() };
        llama_model::export(Model::from_file(ModelFile::from_header(header), &params, &mut |_| true)?)
    })
}

#[unsafe(no_mangle)]
extern "C" fn guanaco_model_n_experts(model: Option<&llama_model>) -> i32 {
    model.map_or(0, |model| model.inner.hparams.n_expert as i32)
}

#[unsafe(no_mangle)]
extern "C" fn guanaco_model_device(model: Option<&llama_model>, index: c_int) -> ggml_backend_dev_t {
    model.and_then(|model| model.inner.devices().get(index as usize)).map_or(ptr::null_mut(), |device| device.as_ptr())
}

#[unsafe(no_mangle)]
extern "C" fn guanaco_model_rotate_cache(model: Option<&llama_model>, value: bool) {
    if let Some(model) = model {
        model.inner.rotates_kv_cache.store(value, Ordering::Relaxed);
    }
}

#[unsafe(no_mangle)]
extern "C" fn guanaco_model_decision_label(model: Option<&llama_model>, index: u32) -> *const c_char {
    model.and_then(|model| model.decision_labels.get(index as usize)).map_or(ptr::null(), |label| label.as_ptr())
}

/// A count or flag from the metadata, or 0.
#[unsafe(no_mangle)]
unsafe extern "C" fn guanaco_model_setting(model: Option<&llama_model>, key: *const c_char) -> u32 {
    // SAFETY: the shim passes a literal.
    let key = unsafe { CStr::from_ptr(key) }.to_string_lossy();
    let keys = model.map(|model| model.inner.keys());
    let count = keys.and_then(|keys| keys.get::<usize>(&key).or_else(|_| keys.get::<bool>(&key).map(usize::from)).ok());
    count.unwrap_or(0) as u32
}

/// Writes the embeddings of some tokens, or with null of all. Returns the floats that there are, or 0 on failure.
#[unsafe(no_mangle)]
unsafe extern "C" fn guanaco_model_token_embeddings(
    model: Option<&llama_model>,
    tokens: *const i32,
    n_tokens: u32,
    out: *mut f32,
) -> u32 {
    let write = || -> Result<u32> {
        let model = &required(model, "the model")?.inner;
        let [n_embd, n_vocab] = model.token_embd_shape()?;
        let tokens = if tokens.is_null() {
            (0..n_vocab as i32).collect()
        } else {
            // SAFETY: `tokens` has `n_tokens` elements.
            unsafe { array(tokens, n_tokens, "tokens") }?.to_vec()
        };
        let len = u32::try_from(tokens.len() * n_embd).ok().context("there are more values than can be counted")?;
        if !out.is_null() {
            // SAFETY: `out` has room for the floats that a call without it counts.
            let rows = unsafe { array_mut(out, len, "out") }?.chunks_exact_mut(n_embd);
            for (token, row) in tokens.into_iter().zip(rows) {
                model.token_embedding(token, row)?;
            }
        }
        Ok(len)
    };
    guard(0, write)
}

#[unsafe(no_mangle)]
unsafe extern "C" fn guanaco_context_usage(
    context: Option<&llama_context>,
    list: *mut c_void,
    add: unsafe extern "C" fn(*mut c_void, ggml_backend_buffer_type_t, usize, usize, usize),
) {
    for usage in guard(Vec::new(), || locked(context, |runtime| Ok(runtime.memory_breakdown()))) {
        // SAFETY: the shim gave this function with this list.
        unsafe { add(list, usage.buffer_type.as_ptr(), usage.model, usage.memory, usage.compute) };
    }
}

/// Lists a memory's tensors with their buffers: all, or those of the KV caches that hold a token.
#[unsafe(no_mangle)]
unsafe extern "C" fn guanaco_memory_tensors(
    memory: Option<&llama_memory_i>,
    only_in_use: bool,
    list: *mut c_void,
    add: unsafe extern "C" fn(*mut c_void, *mut ggml_tensor, ggml_backend_buffer_t),
) {
    let Some(memory) = memory else { return };
    for tensor in guard(Vec::new(), || memory.owner.with_idle_memory(|memory| Ok(memory.expose(only_in_use)))) {
        // SAFETY: the shim gave this function with this list.
        unsafe { add(list, tensor.as_ptr(), tensor.buffer()) };
    }
}

#[unsafe(no_mangle)]
extern "C" fn guanaco_batch_set_decision_order(batch: Option<&mut llama_batch_ext>, index: i32, order: c_int) -> bool {
    guard(false, || {
        ensure!((0..=4).contains(&order), "there is no decision order {order}");
        change(batch, index, |batch, index| batch.set_decision_order(index, order))
    })
}

#[unsafe(no_mangle)]
extern "C" fn guanaco_batch_set_decision_group(batch: Option<&mut llama_batch_ext>, index: i32, group: i32) -> bool {
    guard(false, || change(batch, index, |batch, index| batch.set_decision_group(index, group)))
}
