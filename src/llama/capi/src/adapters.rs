//! LoRA adapters and control vectors.

use std::ffi::c_char;
use std::ptr;
use std::sync::{Arc, MutexGuard, PoisonError, Weak};

use anyhow::{Context, Result, ensure};
use libc::FILE;
use llama::{LoraAdapter, Metadata, ModelFile};
use llama_abi::llama_token;

use crate::boundary::{Handle, array, guard, path, required, write_text};
use crate::context::{llama_context, locked};
use crate::model::llama_model;
use crate::model::metadata::value_of;
use crate::model::stream::with_stream;

/// A LoRA adapter. Its model frees it, unless the caller does so first.
pub struct llama_adapter_lora {
    inner: LoraAdapter,
    model: Weak<llama_model>,
}

fn metadata(adapter: Option<&llama_adapter_lora>) -> Option<&Metadata> {
    adapter.map(|adapter| adapter.inner.metadata())
}

fn adapters_of(model: &llama_model) -> MutexGuard<'_, Vec<Arc<llama_adapter_lora>>> {
    model.adapters.lock().unwrap_or_else(PoisonError::into_inner)
}

fn load(model: Handle<llama_model>, file: ModelFile) -> Result<Handle<llama_adapter_lora>> {
    let model = llama_model::share(model)?;
    let inner = LoraAdapter::load(&model.inner, file)?;
    let adapter = Arc::new(llama_adapter_lora { inner, model: Arc::downgrade(&model) });
    // SAFETY: the model keeps the adapter until one of the two is freed.
    let handle = unsafe { Handle::from_raw(Arc::as_ptr(&adapter)) };
    adapters_of(&model).push(adapter);
    Ok(handle)
}

/// Loads an adapter for a model, or logs why it cannot and returns NULL.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn llama_adapter_lora_init(
    model: Handle<llama_model>,
    path_lora: *const c_char,
) -> Handle<llama_adapter_lora> {
    // SAFETY: the path is a C string.
    guard(Handle::NULL, || load(model, ModelFile::open(unsafe { path(path_lora) }?)?))
}

/// Loads the adapter that starts at the position of an open file.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn llama_adapter_lora_init_from_file_ptr(
    model: Handle<llama_model>,
    file: *mut FILE,
) -> Handle<llama_adapter_lora> {
    // SAFETY: the stream is null or open.
    guard(Handle::NULL, || unsafe { with_stream(file, |file| load(model, file)) })
}

/// Frees an adapter whose model still lives. Contexts that use it go on doing so.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn llama_adapter_lora_free(adapter: Handle<llama_adapter_lora>) {
    if let Some(model) = adapter.get().and_then(|adapter| adapter.model.upgrade()) {
        adapters_of(&model).retain(|known| Arc::as_ptr(known) != adapter.as_ptr());
    }
}

/// `llama_model_meta_count` for an adapter.
#[unsafe(no_mangle)]
pub extern "C" fn llama_adapter_meta_count(adapter: Option<&llama_adapter_lora>) -> i32 {
    metadata(adapter).map_or(0, |metadata| metadata.count() as i32)
}

/// `llama_model_meta_val_str` for an adapter.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn llama_adapter_meta_val_str(
    adapter: Option<&llama_adapter_lora>,
    key: *const c_char,
    buf: *mut c_char,
    buf_size: usize,
) -> i32 {
    // SAFETY: the key is null or a C string, and `buf` is null or has `buf_size` bytes.
    unsafe { write_text(value_of(metadata(adapter), key), buf, buf_size) }
}

/// `llama_model_meta_key_by_index` for an adapter.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn llama_adapter_meta_key_by_index(
    adapter: Option<&llama_adapter_lora>,
    i: i32,
    buf: *mut c_char,
    buf_size: usize,
) -> i32 {
    // SAFETY: `buf` is null or has `buf_size` bytes.
    unsafe { write_text(metadata(adapter).and_then(|it| it.key_at(i as usize)), buf, buf_size) }
}

/// `llama_model_meta_val_str_by_index` for an adapter.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn llama_adapter_meta_val_str_by_index(
    adapter: Option<&llama_adapter_lora>,
    i: i32,
    buf: *mut c_char,
    buf_size: usize,
) -> i32 {
    // SAFETY: `buf` is null or has `buf_size` bytes.
    unsafe { write_text(metadata(adapter).and_then(|it| it.value_at(i as usize)), buf, buf_size) }
}

/// How many tokens invoke an activated LoRA. 0 for a plain one.
#[unsafe(no_mangle)]
pub extern "C" fn llama_adapter_get_alora_n_invocation_tokens(adapter: Option<&llama_adapter_lora>) -> u64 {
    adapter.map_or(0, |adapter| adapter.inner.invocation_tokens().len() as u64)
}

/// The tokens from which on the caller should apply an activated LoRA, or NULL.
#[unsafe(no_mangle)]
pub extern "C" fn llama_adapter_get_alora_invocation_tokens(
    adapter: Option<&llama_adapter_lora>,
) -> *const llama_token {
    adapter
        .map(|adapter| adapter.inner.invocation_tokens())
        .filter(|tokens| !tokens.is_empty())
        .map_or(ptr::null(), <[_]>::as_ptr)
}

/// Applies these adapters to later batches, each with its scale, in place of any before. Returns 0, or -1 on failure.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn llama_set_adapters_lora(
    ctx: Handle<llama_context>,
    adapters: *mut *mut llama_adapter_lora,
    n_adapters: usize,
    scales: *mut f32,
) -> i32 {
    guard(-1, || {
        // SAFETY: `adapters` has `n_adapters` elements.
        let pointers = unsafe { array(adapters, n_adapters, "adapters") }?;
        // SAFETY: `scales` has `n_adapters` elements.
        let scales = unsafe { array(scales, n_adapters, "scales") }?;
        let context = required(ctx.get(), "the context")?;
        // Looking a pointer up also catches an adapter that has been freed.
        let live = adapters_of(&context.model).clone();
        let mut chosen = Vec::new();
        for (&pointer, &scale) in pointers.iter().zip(scales) {
            let adapter = live.iter().find(|adapter| Arc::as_ptr(adapter) == pointer);
            chosen.push((&adapter.context("an adapter is not one of this model's")?.inner, scale));
        }
        context.inner.set_lora_adapters(chosen)?;
        Ok(0)
    })
}

/// Adds a control vector to the hidden state after each layer from `il_start` to `il_end`, both included. `data` has `len`
/// floats: `n_embd` for each layer from layer 1 on. NULL removes the vectors. Returns 0, or -1 on failure.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn llama_set_adapter_cvec(
    ctx: Handle<llama_context>,
    data: *const f32,
    len: usize,
    n_embd: i32,
    il_start: i32,
    il_end: i32,
) -> i32 {
    guard(-1, || {
        let n_embd_model = required(ctx.get(), "the context")?.model.inner.hparams.n_embd;
        ensure!(
            data.is_null() || n_embd as usize == n_embd_model,
            "the vectors have {n_embd} values, and the model's n_embd is {n_embd_model}"
        );
        // SAFETY: `data` is null or has `len` floats.
        let vectors = unsafe { array(data, if data.is_null() { 0 } else { len }, "data") }?;
        locked(ctx.get(), |runtime| runtime.set_control_vector(vectors, il_start..=il_end))?;
        Ok(0)
    })
}
