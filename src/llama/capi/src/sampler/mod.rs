//! Samplers as C sees them: a table of functions and a context.

mod builtin;
mod chain;
mod constructors;
mod sample;

use std::ffi::{c_char, c_void};
use std::ptr;

use anyhow::{Context, Result, ensure};
pub use chain::*;
pub use constructors::*;
use ggml_abi::{ggml_backend_buffer_type_t, ggml_cgraph, ggml_context, ggml_tensor};
use ggml_client::catch;
pub use sample::*;

use crate::boundary::{guard, required};
use crate::types::llama_token;

/// As a seed, asks for a random one.
pub const LLAMA_DEFAULT_SEED: u32 = 0xFFFF_FFFF;

/// A candidate for the next token.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct llama_token_data {
    pub id: llama_token,
    pub logit: f32,
    /// The probability, as of the last sampler that needed it.
    pub p: f32,
}

/// The candidates that samplers narrow down, reweigh and select from.
#[repr(C)]
pub struct llama_token_data_array {
    /// A custom sampler may change this pointer. The built-in ones do not.
    pub data: *mut llama_token_data,
    pub size: usize,
    /// An index into `data`, or -1.
    pub selected: i64,
    /// Whether logits descend.
    pub sorted: bool,
}

/// A sampler's own data.
pub type llama_sampler_context_t = *mut c_void;

/// What one sampler hands to the next inside a graph. All but `logits` may be NULL.
#[repr(C)]
pub struct llama_sampler_data {
    pub logits: *mut ggml_tensor,
    pub probs: *mut ggml_tensor,
    /// The selected token.
    pub sampled: *mut ggml_tensor,
    /// The token of each logit. Without it, that is the logit's index.
    pub candidates: *mut ggml_tensor,
}

/// The functions of a kind of sampler. Only `apply` is required, and `clone` and `free` if there is a context.
#[repr(C)]
pub struct llama_sampler_i {
    pub name: Option<unsafe extern "C-unwind" fn(smpl: *const llama_sampler) -> *const c_char>,
    pub accept: Option<unsafe extern "C-unwind" fn(smpl: *mut llama_sampler, token: llama_token)>,
    pub apply: Option<unsafe extern "C-unwind" fn(smpl: *mut llama_sampler, cur_p: *mut llama_token_data_array)>,
    pub reset: Option<unsafe extern "C-unwind" fn(smpl: *mut llama_sampler)>,
    pub clone: Option<unsafe extern "C-unwind" fn(smpl: *const llama_sampler) -> *mut llama_sampler>,
    /// Frees the context only.
    pub free: Option<unsafe extern "C-unwind" fn(smpl: *mut llama_sampler)>,
    /// Says whether the sampler can run in a graph on this kind of memory, with so many outputs of one sequence.
    pub backend_init: Option<
        unsafe extern "C-unwind" fn(
            smpl: *mut llama_sampler,
            buft: ggml_backend_buffer_type_t,
            n_outputs_max_per_seq: u32,
        ) -> bool,
    >,
    /// Adds nodes that take note of the selected token.
    pub backend_accept: Option<
        unsafe extern "C-unwind" fn(
            smpl: *mut llama_sampler,
            ctx: *mut ggml_context,
            gf: *mut ggml_cgraph,
            selected_token: *mut ggml_tensor,
        ),
    >,
    /// Adds the sampler's nodes for one output.
    pub backend_apply: Option<
        unsafe extern "C-unwind" fn(
            smpl: *mut llama_sampler,
            ctx: *mut ggml_context,
            gf: *mut ggml_cgraph,
            data: *mut llama_sampler_data,
        ),
    >,
    /// Fills the sampler's input tensors before each run of the graph.
    pub backend_set_input: Option<unsafe extern "C-unwind" fn(smpl: *mut llama_sampler)>,
    /// Forgets the tensors of a graph that is about to be replaced.
    pub backend_reset: Option<unsafe extern "C-unwind" fn(smpl: *mut llama_sampler)>,
    /// Copies what has been learnt from the text, but leaves `dst` its own tensors.
    pub copy_state: Option<unsafe extern "C-unwind" fn(src: *const llama_sampler, dst: *mut llama_sampler)>,
}

/// One step from logits to a token, or a chain of such steps. Only one thread may use it at a time.
#[repr(C)]
pub struct llama_sampler {
    pub iface: *mut llama_sampler_i,
    pub ctx: llama_sampler_context_t,
}

/// Calls an entry of a sampler's table, if there is a sampler, a table and such an entry. An exception passes
/// through a chain, and the exported function catches it.
macro_rules! call {
    ($sampler:expr, $entry:ident $(, $argument:expr)*) => {
        $crate::sampler::table($sampler).and_then(|table| table.$entry).map(|entry| entry($sampler $(, $argument)*))
    };
}
use call;

unsafe fn table<'a>(sampler: *const llama_sampler) -> Option<&'a llama_sampler_i> {
    // SAFETY: the caller's promise.
    unsafe { sampler.as_ref()?.iface.as_ref() }
}

/// A sampler of ours. Its table must be for contexts of type `T` alone.
fn create<T>(table: &'static llama_sampler_i, context: T) -> *mut llama_sampler {
    llama_sampler_init(ptr::from_ref(table).cast_mut(), Box::into_raw(Box::new(context)).cast())
}

/// The context of a sampler, if [`create`] made it with this table.
unsafe fn context_of<T>(sampler: *const llama_sampler, table: &'static llama_sampler_i) -> Option<*mut T> {
    // SAFETY: the caller's promise.
    unsafe { sampler.as_ref() }.filter(|sampler| ptr::eq(sampler.iface, table)).map(|sampler| sampler.ctx.cast())
}

/// The `free` entry for what [`create`] makes.
unsafe extern "C-unwind" fn free_context<T>(sampler: *mut llama_sampler) {
    // SAFETY: the entry is only in tables for contexts of this type.
    drop(unsafe { Box::from_raw((*sampler).ctx.cast::<T>()) });
}

/// Makes a custom sampler. `iface` must outlive it.
#[unsafe(no_mangle)]
pub extern "C" fn llama_sampler_init(iface: *mut llama_sampler_i, ctx: llama_sampler_context_t) -> *mut llama_sampler {
    Box::into_raw(Box::new(llama_sampler { iface, ctx }))
}

/// A built-in name starts with "?" if the settings change nothing, with "+" if the sampler runs in a graph, and with
/// "-" if it was found unable to.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn llama_sampler_name(smpl: *const llama_sampler) -> *const c_char {
    // SAFETY: the caller's promise.
    guard(None, || Ok(catch(|| unsafe { call!(smpl, name) })?)).unwrap_or(c"(null)".as_ptr())
}

/// Tells the sampler that a token was added to the text.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn llama_sampler_accept(smpl: *mut llama_sampler, token: llama_token) {
    // SAFETY: the caller's promise.
    guard((), || unsafe { try_accept(smpl, token) });
}

unsafe fn try_accept(sampler: *mut llama_sampler, token: llama_token) -> Result<()> {
    // SAFETY: the caller's promise.
    unsafe {
        match chain::as_chain(sampler) {
            Some(chain) => chain.accept(token),
            None => Ok(catch(|| _ = call!(sampler, accept, token))?),
        }
    }
}

/// Lets the sampler work on the candidates. If a custom one throws, none is selected.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn llama_sampler_apply(smpl: *mut llama_sampler, cur_p: *mut llama_token_data_array) {
    // SAFETY: the caller's promise.
    guard((), || unsafe { try_apply(smpl, cur_p) });
}

unsafe fn try_apply(sampler: *mut llama_sampler, candidates: *mut llama_token_data_array) -> Result<()> {
    ensure!(!candidates.is_null(), "the list of candidates is NULL");
    // SAFETY: the caller's promise, and the list is not null.
    let called = unsafe { catch(|| call!(sampler, apply, candidates)).inspect_err(|_| (*candidates).selected = -1) }?;
    ensure!(sampler.is_null() || called.is_some(), "the sampler has no apply function");
    Ok(())
}

/// Makes the sampler forget the text, and start its random numbers again.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn llama_sampler_reset(smpl: *mut llama_sampler) {
    // SAFETY: the caller's promise.
    guard(None, || Ok(catch(|| unsafe { call!(smpl, reset) })?));
}

unsafe fn try_clone(sampler: *const llama_sampler) -> Result<*mut llama_sampler> {
    // SAFETY: the caller's promise.
    let (&llama_sampler { iface, ctx }, clone) =
        unsafe { (required(sampler.as_ref(), "the sampler")?, catch(|| call!(sampler, clone))?) };
    let clone = clone.or_else(|| ctx.is_null().then(|| llama_sampler_init(iface, ctx)));
    clone.filter(|clone| !clone.is_null()).context("the sampler cannot be cloned")
}

/// A new sampler that goes on exactly as this one would, or NULL if it cannot be cloned.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn llama_sampler_clone(smpl: *const llama_sampler) -> *mut llama_sampler {
    // SAFETY: the caller's promise.
    guard(ptr::null_mut(), || if smpl.is_null() { Ok(ptr::null_mut()) } else { unsafe { try_clone(smpl) } })
}

/// Makes `dst` go on as `src` would. If they are not of one kind, it logs an error and leaves `dst` as it is.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn llama_sampler_copy(src: *const llama_sampler, dst: *mut llama_sampler) {
    if src.is_null() || dst.is_null() || ptr::eq(src, dst) {
        return;
    }
    // SAFETY: the caller's promise.
    guard((), || unsafe {
        ensure!(chain::are_alike(src, dst), "the samplers are of different kinds");
        if catch(|| call!(src, copy_state, dst))?.is_none() {
            let clone = try_clone(src)?;
            ptr::swap(clone, dst);
            llama_sampler_free(clone);
        }
        Ok(())
    });
}

/// Frees a sampler that is not part of a chain.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn llama_sampler_free(smpl: *mut llama_sampler) {
    if !smpl.is_null() {
        // SAFETY: the caller's promise; every sampler comes from `llama_sampler_init`.
        unsafe {
            guard(None, || Ok(catch(|| call!(smpl, free))?));
            drop(Box::from_raw(smpl));
        }
    }
}

/// The seed of a `dist` or Mirostat sampler, or of the last such in a chain. Otherwise `LLAMA_DEFAULT_SEED`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn llama_sampler_get_seed(smpl: *const llama_sampler) -> u32 {
    // SAFETY: the caller's promise.
    unsafe { chain::leaves(smpl).into_iter().rev().find_map(|leaf| builtin::seed(leaf)).unwrap_or(LLAMA_DEFAULT_SEED) }
}

/// For a context to call before each decode: numbers drawn for outputs that were never accepted are drawn again.
pub unsafe fn backend_begin(sampler: *mut llama_sampler) {
    // SAFETY: the caller's promise.
    unsafe { chain::leaves(sampler).into_iter().for_each(|leaf| builtin::roll_back(leaf)) }
}

/// How many tensors to leave room for at each call of the sampler's `backend_apply`.
pub unsafe fn backend_n_tensors(sampler: *const llama_sampler) -> usize {
    const FOR_CUSTOM: usize = 512;
    // SAFETY: the caller's promise.
    unsafe { chain::leaves(sampler).into_iter().map(|leaf| builtin::n_tensors(leaf).unwrap_or(FOR_CUSTOM)).sum() }
}
