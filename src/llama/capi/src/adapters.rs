//! LoRA adapters and control vectors.

use std::ffi::c_char;
use std::ptr;
use std::sync::{Arc, MutexGuard, PoisonError, Weak};

use anyhow::{Context, Result, ensure};
use libc::FILE;
use llama_runtime::{Lora, ModelFile};

use crate::boundary::{Handle, array, guard, path, required, write_text};
use crate::context::{llama_context, lock};
use crate::model::llama_model;
use crate::model::metadata::Metadata;
use crate::model::stream::with_stream;
use crate::types::llama_token;

/// A low-rank change to a model's matrices. The model frees it, unless the caller does so first.
pub struct llama_adapter_lora {
    inner: Arc<Lora>,
    metadata: Metadata,
    model: Weak<llama_model>,
}

fn adapters_of(model: &llama_model) -> MutexGuard<'_, Vec<Arc<llama_adapter_lora>>> {
    model.adapters.lock().unwrap_or_else(PoisonError::into_inner)
}

fn load(model: Handle<llama_model>, file: ModelFile) -> Result<Handle<llama_adapter_lora>> {
    let model = llama_model::share(model)?;
    let inner = Arc::new(Lora::load(&model.inner, file)?);
    let adapter =
        Arc::new(llama_adapter_lora { metadata: Metadata::new(&inner.header), inner, model: Arc::downgrade(&model) });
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
    // SAFETY: the caller's promise.
    guard(Handle::NULL, || load(model, ModelFile::open(unsafe { path(path_lora) }?)?))
}

/// Loads the adapter that starts at the position of an open file.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn llama_adapter_lora_init_from_file_ptr(
    model: Handle<llama_model>,
    file: *mut FILE,
) -> Handle<llama_adapter_lora> {
    // SAFETY: the caller's promise.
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
    adapter.map_or(0, |adapter| adapter.metadata.count())
}

/// `llama_model_meta_val_str` for an adapter.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn llama_adapter_meta_val_str(
    adapter: Option<&llama_adapter_lora>,
    key: *const c_char,
    buf: *mut c_char,
    buf_size: usize,
) -> i32 {
    // SAFETY: the caller's promise.
    unsafe { write_text(adapter.and_then(|adapter| adapter.metadata.value_of(key)), buf, buf_size) }
}

/// `llama_model_meta_key_by_index` for an adapter.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn llama_adapter_meta_key_by_index(
    adapter: Option<&llama_adapter_lora>,
    i: i32,
    buf: *mut c_char,
    buf_size: usize,
) -> i32 {
    // SAFETY: the caller's promise.
    unsafe { write_text(adapter.and_then(|adapter| adapter.metadata.key_at(i)), buf, buf_size) }
}

/// `llama_model_meta_val_str_by_index` for an adapter.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn llama_adapter_meta_val_str_by_index(
    adapter: Option<&llama_adapter_lora>,
    i: i32,
    buf: *mut c_char,
    buf_size: usize,
) -> i32 {
    // SAFETY: the caller's promise.
    unsafe { write_text(adapter.and_then(|adapter| adapter.metadata.value_at(i)), buf, buf_size) }
}

/// How many tokens invoke an activated adapter. 0 for a plain one.
#[unsafe(no_mangle)]
pub extern "C" fn llama_adapter_get_alora_n_invocation_tokens(adapter: Option<&llama_adapter_lora>) -> u64 {
    adapter.map_or(0, |adapter| adapter.inner.invocation.len() as u64)
}

/// The tokens from which on the caller should apply an activated adapter, or NULL.
#[unsafe(no_mangle)]
pub extern "C" fn llama_adapter_get_alora_invocation_tokens(
    adapter: Option<&llama_adapter_lora>,
) -> *const llama_token {
    adapter
        .map(|adapter| &adapter.inner.invocation)
        .filter(|tokens| !tokens.is_empty())
        .map_or(ptr::null(), Vec::as_ptr)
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
        // SAFETY: the caller's promise.
        let (adapters, scales) =
            unsafe { (array(adapters, n_adapters, "adapters")?, array(scales, n_adapters, "scales")?) };
        let known = adapters_of(&required(ctx.get(), "the context")?.model).clone();
        let find = |(&adapter, &scale): (&*mut llama_adapter_lora, &f32)| {
            let own = known
                .iter()
                .find(|known| Arc::as_ptr(known) == adapter)
                .context("an adapter is not one of this model's")?;
            Ok((own.inner.clone(), scale))
        };
        lock(ctx.get())?.set_loras(adapters.iter().zip(scales).map(find).collect::<Result<_>>()?);
        Ok(0)
    })
}

/// Adds a vector to the hidden state after each layer from `il_start` to `il_end`, both included. `data` has `len`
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
        let width = required(ctx.get(), "the context")?.model.inner.hparams.n_embd;
        ensure!(
            data.is_null() || n_embd as usize == width,
            "the vectors have {n_embd} values, and the model's width is {width}"
        );
        // SAFETY: the caller's promise.
        let vectors = unsafe { array(data, if data.is_null() { 0 } else { len }, "data") }?;
        lock(ctx.get())?.set_control_vector(vectors, il_start..=il_end).map(|()| 0)
    })
}
