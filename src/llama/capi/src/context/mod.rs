//! Contexts: making and freeing them, and their settings.

mod exclusive;
pub mod params;
pub mod perf;

use std::ffi::c_void;
use std::ptr;
use std::sync::Arc;

use anyhow::Result;
pub(crate) use exclusive::{Exclusive, Turn};
use ggml_abi::{CEnum, ggml_abort_callback, ggml_threadpool_t};
use ggml_client::Callback;
use llama_runtime::{BatchLimits, Context, Sizes, Target};
use params::{llama_context_params, llama_pooling_type};

use crate::boundary::{Handle, array, guard, required};
use crate::memory::llama_memory_i;
use crate::model::llama_model;

/// A model at work: its memory of some sequences, and the results of its last batch.
/// Calls from several threads take turns.
pub struct llama_context {
    /// What never changes is kept outside the lock, so that callbacks can ask for it.
    sizes: Sizes,
    pooling: CEnum<llama_pooling_type>,
    rollback: usize,
    /// The target that a draft reads from. It is only ever handed back to the caller.
    pub(crate) other: Handle<llama_context>,
    pub(crate) limits: BatchLimits,
    pub(crate) memory: Option<llama_memory_i>,
    inner: Arc<Exclusive<Context>>,
    pub(crate) model: Arc<llama_model>,
}

impl Target for Exclusive<Context> {
    fn take_turn(&self, work: &mut dyn FnMut(&mut Context) -> Result<()>) -> Result<()> {
        work(&mut *self.lock()?)
    }
}

impl llama_context {
    /// A draft keeps its target's insides alive.
    pub(crate) fn as_target(&self) -> Arc<dyn Target> {
        self.inner.clone()
    }
}

/// Waits for the context to be free.
pub(crate) fn lock(context: Option<&llama_context>) -> Result<Turn<'_, Context>> {
    required(context, "the context")?.inner.lock()
}

/// Makes a context, or logs why it cannot and returns NULL. Its sizes may differ from those asked for.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn llama_init_from_model(
    model: Handle<llama_model>,
    params: llama_context_params,
) -> Handle<llama_context> {
    guard(Handle::NULL, || {
        let model = llama_model::share(model)?;
        // SAFETY: the caller's promise.
        let mut context = Context::new(model.inner.clone(), &unsafe { params.convert() }?)?;
        let n_samplers = if params.samplers.is_null() { 0 } else { params.n_samplers };
        // SAFETY: the caller's promise.
        unsafe {
            array(params.samplers, n_samplers, "samplers")?
                .iter()
                .try_for_each(|config| config.attach(&mut context).map(drop))
        }?;

        let (sizes, limits, pooling) =
            (context.sizes(), context.batch_limits(), CEnum::from_raw(context.pooling() as i32));
        let (rollback, other) =
            (context.n_rs_seq(), if context.has_target() { params.ctx_other } else { Handle::NULL });
        let (has_memory, borrowed) = (context.memory().is_some(), context.borrows_memory());
        let inner = Arc::new(Exclusive::new(context));
        let owner = if borrowed { other.get().map(|target| &target.inner) } else { has_memory.then_some(&inner) };
        let memory = owner.map(|owner| llama_memory_i { owner: owner.clone(), borrowed });
        Ok(Handle::new(llama_context { sizes, pooling, rollback, other, limits, memory, inner, model }))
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

/// The tokens that the memory holds, of all sequences together.
#[unsafe(no_mangle)]
pub extern "C" fn llama_n_ctx(ctx: Option<&llama_context>) -> u32 {
    ctx.map_or(0, |ctx| ctx.sizes.n_ctx as u32)
}

/// The tokens that the memory holds of one sequence.
#[unsafe(no_mangle)]
pub extern "C" fn llama_n_ctx_seq(ctx: Option<&llama_context>) -> u32 {
    ctx.map_or(0, |ctx| ctx.sizes.n_ctx_seq as u32)
}

/// The most entries that a batch may have.
#[unsafe(no_mangle)]
pub extern "C" fn llama_n_batch(ctx: Option<&llama_context>) -> u32 {
    ctx.map_or(0, |ctx| ctx.sizes.n_batch as u32)
}

/// The most entries that are computed at once.
#[unsafe(no_mangle)]
pub extern "C" fn llama_n_ubatch(ctx: Option<&llama_context>) -> u32 {
    ctx.map_or(0, |ctx| ctx.sizes.n_ubatch as u32)
}

/// The sequences that batches may name.
#[unsafe(no_mangle)]
pub extern "C" fn llama_n_seq_max(ctx: Option<&llama_context>) -> u32 {
    ctx.map_or(0, |ctx| ctx.sizes.n_seq_max as u32)
}

/// How a sequence's embeddings become one.
#[unsafe(no_mangle)]
pub extern "C" fn llama_pooling_type(ctx: Option<&llama_context>) -> CEnum<llama_pooling_type> {
    ctx.map_or(llama_pooling_type::UNSPECIFIED.into(), |ctx| ctx.pooling)
}

/// How many of a sequence's last tokens `llama_memory_seq_rm` can take out of a recurrent state. It can do so once after
/// a batch that gave the sequence at most one token more than this, and the first of those tokens stays.
#[unsafe(no_mangle)]
pub extern "C" fn llama_n_rs_seq(ctx: Option<&llama_context>) -> u32 {
    ctx.map_or(0, |ctx| ctx.rollback as u32)
}

/// Sets the CPU's threads for batches of one entry, and for larger ones. Below 1 stands for ggml's default.
#[unsafe(no_mangle)]
pub extern "C" fn llama_set_n_threads(ctx: Handle<llama_context>, n_threads: i32, n_threads_batch: i32) {
    guard((), || {
        lock(ctx.get()).map(|mut it| (it.threads[0].count, it.threads[1].count) = (n_threads, n_threads_batch))
    });
}

/// The CPU's threads for a batch of one entry.
#[unsafe(no_mangle)]
pub extern "C" fn llama_n_threads(ctx: Handle<llama_context>) -> i32 {
    guard(0, || Ok(lock(ctx.get())?.threads[0].count))
}

/// The CPU's threads for a batch of several entries.
#[unsafe(no_mangle)]
pub extern "C" fn llama_n_threads_batch(ctx: Handle<llama_context>) -> i32 {
    guard(0, || Ok(lock(ctx.get())?.threads[1].count))
}

/// Computes on the caller's pools, which must outlast their use. If the second is NULL, the first serves all batches.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn llama_attach_threadpool(
    ctx: Handle<llama_context>,
    threadpool: ggml_threadpool_t,
    threadpool_batch: ggml_threadpool_t,
) {
    let pools = [threadpool, if threadpool_batch.is_null() { threadpool } else { threadpool_batch }];
    guard((), || {
        // SAFETY: the caller's promise.
        lock(ctx.get())?.threads.iter_mut().zip(pools).for_each(|(threads, pool)| unsafe { threads.use_pool(pool) });
        Ok(())
    });
}

/// Goes back to ggml's own threads.
#[unsafe(no_mangle)]
pub extern "C" fn llama_detach_threadpool(ctx: Handle<llama_context>) {
    // SAFETY: null stands for no pool.
    unsafe { llama_attach_threadpool(ctx, ptr::null_mut(), ptr::null_mut()) }
}

/// Whether later batches give embeddings. If so, every entry is an output.
#[unsafe(no_mangle)]
pub extern "C" fn llama_set_embeddings(ctx: Handle<llama_context>, embeddings: bool) {
    guard((), || lock(ctx.get()).map(|mut context| context.set_embeddings(embeddings)));
}

/// Whether a token sees only those before it. If not, a batch may have no more than `n_ubatch` entries.
#[unsafe(no_mangle)]
pub extern "C" fn llama_set_causal_attn(ctx: Handle<llama_context>, causal_attn: bool) {
    guard((), || lock(ctx.get()).map(|mut context| context.causal = causal_attn));
}

/// Whether a token sees only those before it.
#[unsafe(no_mangle)]
pub extern "C" fn llama_get_causal_attn(ctx: Option<&llama_context>) -> bool {
    guard(false, || Ok(lock(ctx)?.causal))
}

/// Sets a function that is polled during a batch, from any thread, and stops it by returning true.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn llama_set_abort_callback(
    ctx: Handle<llama_context>,
    abort_callback: ggml_abort_callback,
    abort_callback_data: *mut c_void,
) {
    // SAFETY: the caller's promise.
    let callback = unsafe { Callback::new(abort_callback, abort_callback_data) };
    guard((), || lock(ctx.get()).map(|mut context| context.set_abort_callback(callback)));
}

/// Waits until the devices have finished. The functions that give results do so by themselves.
#[unsafe(no_mangle)]
pub extern "C" fn llama_synchronize(ctx: Handle<llama_context>) {
    guard((), || lock(ctx.get()).map(|mut context| context.synchronize()));
}
