//! Samplers as C sees them: a table of functions and a context.
//!
//! Every unsafe function in this folder asks that a sampler is null or live, and that one thread uses it at a time.

mod backend;
mod builtin;
mod chain;
mod constructors;
mod sample;

use std::ffi::c_char;
use std::ptr;

use anyhow::{Context, Result, ensure};
pub(crate) use backend::attach_to_backend;
use ggml_client::catch;
use llama_abi::*;

use crate::boundary::{guard, required};

/// Calls an entry of a sampler's table, if there is a sampler, a table and such an entry. An exception passes
/// through a chain, and the exported function catches it.
macro_rules! call {
    ($sampler:expr, $entry:ident $(, $argument:expr)*) => {
        $crate::sampler::table($sampler).and_then(|table| table.$entry).map(|entry| entry($sampler $(, $argument)*))
    };
}
use call;

unsafe fn table<'a>(sampler: *const llama_sampler) -> Option<&'a llama_sampler_i> {
    // SAFETY: the sampler is null or live, and its table outlives it.
    unsafe { sampler.as_ref()?.iface.as_ref() }
}

/// A sampler of ours. Its table must be for contexts of type `T` alone.
fn create<T>(table: &'static llama_sampler_i, context: T) -> *mut llama_sampler {
    llama_sampler_init(ptr::from_ref(table).cast_mut(), Box::into_raw(Box::new(context)).cast())
}

/// The context of a sampler, if [`create`] made it with this table.
unsafe fn context_of<T>(sampler: *const llama_sampler, table: &'static llama_sampler_i) -> Option<*mut T> {
    // SAFETY: the sampler is null or live.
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

/// A built-in name starts with "?" if the settings change nothing, with "+" if the sampler runs on the backend, and with
/// "-" if it was found unable to.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn llama_sampler_name(smpl: *const llama_sampler) -> *const c_char {
    // SAFETY: the sampler is null or live.
    guard(None, || Ok(catch(|| unsafe { call!(smpl, name) })?)).unwrap_or(c"(null)".as_ptr())
}

/// Tells the sampler that a token was added to the text.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn llama_sampler_accept(smpl: *mut llama_sampler, token: llama_token) {
    // SAFETY: the sampler is null or live.
    guard((), || unsafe { try_accept(smpl, token) });
}

unsafe fn try_accept(sampler: *mut llama_sampler, token: llama_token) -> Result<()> {
    // SAFETY: the sampler is null or live.
    unsafe {
        match chain::as_chain(sampler) {
            Some(chain) => chain.accept(token),
            None => Ok(catch(|| call!(sampler, accept, token)).map(drop)?),
        }
    }
}

/// Lets the sampler work on the candidates. If a custom one throws, none is selected.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn llama_sampler_apply(smpl: *mut llama_sampler, cur_p: *mut llama_token_data_array) {
    // SAFETY: the sampler is null or live, and so is the list.
    guard((), || unsafe { try_apply(smpl, cur_p) });
}

unsafe fn try_apply(sampler: *mut llama_sampler, candidates: *mut llama_token_data_array) -> Result<()> {
    ensure!(!candidates.is_null(), "the list of candidates is NULL");
    // SAFETY: the sampler is null or live, and the list is valid.
    let called = unsafe { catch(|| call!(sampler, apply, candidates)).inspect_err(|_| (*candidates).selected = -1) }?;
    ensure!(sampler.is_null() || called.is_some(), "the sampler has no apply function");
    Ok(())
}

/// Makes the sampler forget the text, and start its random numbers again.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn llama_sampler_reset(smpl: *mut llama_sampler) {
    // SAFETY: the sampler is null or live.
    guard(None, || Ok(catch(|| unsafe { call!(smpl, reset) })?));
}

unsafe fn try_clone(sampler: *const llama_sampler) -> Result<*mut llama_sampler> {
    // SAFETY: the sampler is null or live.
    let &llama_sampler { iface, ctx } = required(unsafe { sampler.as_ref() }, "the sampler")?;
    // SAFETY: the sampler is live.
    let clone = catch(|| unsafe { call!(sampler, clone) })?;
    let clone = clone.or_else(|| ctx.is_null().then(|| llama_sampler_init(iface, ctx)));
    clone.filter(|clone| !clone.is_null()).context("the sampler cannot be cloned")
}

/// A new sampler that goes on exactly as this one would, or NULL if it cannot be cloned.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn llama_sampler_clone(smpl: *const llama_sampler) -> *mut llama_sampler {
    // SAFETY: the sampler is null or live.
    guard(ptr::null_mut(), || if smpl.is_null() { Ok(ptr::null_mut()) } else { unsafe { try_clone(smpl) } })
}

/// Makes `dst` go on as `src` would. If they are not of one kind, it logs an error and leaves `dst` as it is.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn llama_sampler_copy(src: *const llama_sampler, dst: *mut llama_sampler) {
    if src.is_null() || dst.is_null() || ptr::eq(src, dst) {
        return;
    }
    // SAFETY: both samplers are live.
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
        // SAFETY: the caller gives the sampler up, and every sampler comes from `llama_sampler_init`.
        unsafe {
            guard(None, || Ok(catch(|| call!(smpl, free))?));
            drop(Box::from_raw(smpl));
        }
    }
}

/// The seed of a `dist` or Mirostat sampler, or of the last such in a chain. Otherwise `LLAMA_DEFAULT_SEED`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn llama_sampler_get_seed(smpl: *const llama_sampler) -> u32 {
    // SAFETY: the sampler is null or live.
    unsafe { chain::leaves(smpl).into_iter().rev().find_map(|leaf| builtin::seed(leaf)).unwrap_or(LLAMA_DEFAULT_SEED) }
}
