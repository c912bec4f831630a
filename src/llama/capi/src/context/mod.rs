//! Contexts: making and freeing them, and their settings.

mod params;
mod perf;

use std::ffi::c_void;
use std::ptr;
use std::sync::Arc;

use anyhow::Result;
use ggml_abi::{CEnum, ggml_abort_callback, ggml_threadpool_t};
use ggml_client::Callback;
use llama_abi::{llama_context_params, llama_pooling_type};
use llama_runtime::Context as Runtime;

use crate::boundary::{Handle, array, guard, required};
use crate::memory::llama_memory_i;
use crate::model::llama_model;
use crate::sampler::attach_to_backend;

/// The KV cache or recurrent state of some sequences, and the results of the last batch.
/// Calls from several threads take turns.
pub struct llama_context {
    pub(crate) memory: Option<llama_memory_i>,
    pub(crate) inner: llama::Context,
    /// The target that a draft model reads from. It is only ever handed back to the caller.
    pub(crate) other: Handle<llama_context>,
    pub(crate) model: Arc<llama_model>,
}

pub(crate) fn open(context: Option<&llama_context>) -> Result<&llama::Context> {
    Ok(&required(context, "the context")?.inner)
}

/// Runs `work` once no other thread is using the context.
pub(crate) fn locked<T>(context: Option<&llama_context>, work: impl FnOnce(&mut Runtime) -> Result<T>) -> Result<T> {
    open(context)?.with(work)
}

/// [`locked`], for a change that cannot fail.
pub(crate) fn update(context: Option<&llama_context>, change: impl FnOnce(&mut Runtime)) -> Result<()> {
    locked(context, |runtime| {
        change(runtime);
        Ok(())
    })
}

/// Makes a context, or logs why it cannot and returns NULL. Its sizes may differ from those asked for.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn llama_init_from_model(
    model: Handle<llama_model>,
    params: llama_context_params,
) -> Handle<llama_context> {
    guard(Handle::NULL, || {
        let model = llama_model::share(model)?;
        // SAFETY: `ctx_other` is null or a live context, and is only handed back once this call has returned.
        let other = unsafe { Handle::<llama_context>::from_raw(params.ctx_other.cast()) };
        let target = other.get().map(|other| &other.inner);
        // SAFETY: the caller gave each callback with its pointer, for as long as the context lives.
        let inner = llama::Context::new(&model.inner, &unsafe { params::convert(&params, target) }?)?;

        let n_samplers = if params.samplers.is_null() { 0 } else { params.n_samplers };
        // SAFETY: `samplers` has `n_samplers` elements.
        for config in unsafe { array(params.samplers, n_samplers, "samplers") }? {
            // SAFETY: the caller keeps the chain alive for the context's batches.
            inner.with(|runtime| unsafe { attach_to_backend(runtime, config.seq_id, config.sampler) })?;
        }
        let memory = llama_memory_i::of(&inner, target)?;
        let other = if inner.with(|runtime| Ok(runtime.has_target()))? { other } else { Handle::NULL };
        Ok(Handle::new(llama_context { memory, inner, other, model }))
    })
}

/// Frees a context, which no other thread may be using.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn llama_free(ctx: Handle<llama_context>) {
    // SAFETY: the caller gives the context up.
    drop(unsafe { ctx.take() });
}

/// The context's model.
#[unsafe(no_mangle)]
pub extern "C" fn llama_get_model(ctx: Option<&llama_context>) -> *const llama_model {
    ctx.map_or(ptr::null(), |ctx| Arc::as_ptr(&ctx.model))
}

/// The context size: how many tokens the KV cache can hold, over all sequences.
#[unsafe(no_mangle)]
pub extern "C" fn llama_n_ctx(ctx: Option<&llama_context>) -> u32 {
    ctx.map_or(0, |ctx| ctx.inner.sizes().n_ctx as u32)
}

/// How many tokens the KV cache can hold of one sequence.
#[unsafe(no_mangle)]
pub extern "C" fn llama_n_ctx_seq(ctx: Option<&llama_context>) -> u32 {
    ctx.map_or(0, |ctx| ctx.inner.sizes().n_ctx_seq as u32)
}

/// The logical batch size: the most tokens that one call can decode.
#[unsafe(no_mangle)]
pub extern "C" fn llama_n_batch(ctx: Option<&llama_context>) -> u32 {
    ctx.map_or(0, |ctx| ctx.inner.sizes().n_batch as u32)
}

/// The physical batch size: the most tokens in one ubatch, which is computed as one graph.
#[unsafe(no_mangle)]
pub extern "C" fn llama_n_ubatch(ctx: Option<&llama_context>) -> u32 {
    ctx.map_or(0, |ctx| ctx.inner.sizes().n_ubatch as u32)
}

/// The number of sequences. Every `seq_id` is below it.
#[unsafe(no_mangle)]
pub extern "C" fn llama_n_seq_max(ctx: Option<&llama_context>) -> u32 {
    ctx.map_or(0, |ctx| ctx.inner.sizes().n_seq_max as u32)
}

/// How the embeddings of a sequence's tokens are pooled into one.
#[unsafe(no_mangle)]
pub extern "C" fn llama_pooling_type(ctx: Option<&llama_context>) -> CEnum<llama_pooling_type> {
    ctx.map_or(llama_pooling_type::UNSPECIFIED.into(), |ctx| CEnum::from_raw(ctx.inner.pooling() as i32))
}

/// How many of a sequence's last tokens `llama_memory_seq_rm` can roll a recurrent state back by. It can do so once after
/// a batch that gave the sequence at most one token more than this, and the first of those tokens stays.
#[unsafe(no_mangle)]
pub extern "C" fn llama_n_rs_seq(ctx: Option<&llama_context>) -> u32 {
    ctx.map_or(0, |ctx| ctx.inner.n_rs_seq() as u32)
}

/// Sets the CPU's threads for generation (a batch of one token) and for prefill (any larger batch). Below 1 stands for
/// ggml's default.
#[unsafe(no_mangle)]
pub extern "C" fn llama_set_n_threads(ctx: Handle<llama_context>, n_threads: i32, n_threads_batch: i32) {
    guard((), || {
        update(ctx.get(), |runtime| {
            let [generation, prefill] = &mut runtime.threads;
            generation.n_threads = n_threads;
            prefill.n_threads = n_threads_batch;
        })
    });
}

/// The CPU's threads for generation.
#[unsafe(no_mangle)]
pub extern "C" fn llama_n_threads(ctx: Handle<llama_context>) -> i32 {
    guard(0, || locked(ctx.get(), |runtime| Ok(runtime.threads[0].n_threads)))
}

/// The CPU's threads for prefill.
#[unsafe(no_mangle)]
pub extern "C" fn llama_n_threads_batch(ctx: Handle<llama_context>) -> i32 {
    guard(0, || locked(ctx.get(), |runtime| Ok(runtime.threads[1].n_threads)))
}

/// Computes on the caller's thread pools, which must outlast their use. If the second is NULL, the first serves prefill too.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn llama_attach_threadpool(
    ctx: Handle<llama_context>,
    threadpool: ggml_threadpool_t,
    threadpool_batch: ggml_threadpool_t,
) {
    let pools = [threadpool, if threadpool_batch.is_null() { threadpool } else { threadpool_batch }];
    guard((), || {
        update(ctx.get(), |runtime| {
            for (threads, pool) in runtime.threads.iter_mut().zip(pools) {
                // SAFETY: the pool is null, or outlasts its use.
                unsafe { threads.set_threadpool(pool) };
            }
        })
    });
}

/// Goes back to ggml's own thread pool.
#[unsafe(no_mangle)]
pub extern "C" fn llama_detach_threadpool(ctx: Handle<llama_context>) {
    // SAFETY: null stands for no pool.
    unsafe { llama_attach_threadpool(ctx, ptr::null_mut(), ptr::null_mut()) }
}

/// Whether later batches give embeddings. If so, every token is an output.
#[unsafe(no_mangle)]
pub extern "C" fn llama_set_embeddings(ctx: Handle<llama_context>, embeddings: bool) {
    guard((), || update(ctx.get(), |runtime| runtime.set_embeddings(embeddings)));
}

/// Whether attention is causal. If it is not, a batch may have no more than `n_ubatch` tokens.
#[unsafe(no_mangle)]
pub extern "C" fn llama_set_causal_attn(ctx: Handle<llama_context>, causal_attn: bool) {
    guard((), || update(ctx.get(), |runtime| runtime.causal = causal_attn));
}

/// Whether attention is causal.
#[unsafe(no_mangle)]
pub extern "C" fn llama_get_causal_attn(ctx: Option<&llama_context>) -> bool {
    guard(false, || locked(ctx, |runtime| Ok(runtime.causal)))
}

/// Sets a function that is polled during a batch, from any thread, and stops it by returning true.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn llama_set_abort_callback(
    ctx: Handle<llama_context>,
    abort_callback: ggml_abort_callback,
    abort_callback_data: *mut c_void,
) {
    // SAFETY: the caller gave this function with this pointer, for any thread.
    let callback = unsafe { Callback::new(abort_callback, abort_callback_data) };
    guard((), || update(ctx.get(), |runtime| runtime.set_abort_callback(callback)));
}

/// Waits until the devices have finished. The functions that give results do so by themselves.
#[unsafe(no_mangle)]
pub extern "C" fn llama_synchronize(ctx: Handle<llama_context>) {
    guard((), || update(ctx.get(), |runtime| runtime.synchronize()));
}
