//! Editing what a context remembers.
//!
//! A range of positions runs from `p0` up to, and not including, `p1`. A negative end leaves that side open.

use std::ptr;
use std::sync::Arc;

use anyhow::{Context as _, Result, ensure};
use llama_runtime::{Context, Memory, Positions};

use crate::boundary::guard;
use crate::context::{Exclusive, llama_context};
use crate::types::{llama_pos, llama_seq_id};

/// A context's memory of its sequences.
pub struct llama_memory_i {
    pub(crate) owner: Arc<Exclusive<Context>>,
    /// It is a draft's view of its target's memory, through which nothing is changed.
    pub(crate) borrowed: bool,
}

/// A context owns its memory. NULL stands for one that is always empty.
pub type llama_memory_t = *mut llama_memory_i;

/// Runs `edit` on a memory, once the devices are idle if it touches tensors. `None` for a null memory.
///
/// # Safety
/// `memory` must be null or belong to a live context.
pub(crate) unsafe fn with<T>(
    memory: llama_memory_t,
    tensors: bool,
    edit: impl FnOnce(&mut Memory) -> Result<T>,
) -> Result<Option<T>> {
    // SAFETY: as required above.
    let Some(memory) = (unsafe { memory.as_ref() }) else { return Ok(None) };
    let mut context = memory.owner.lock()?;
    if tensors {
        context.synchronize();
    }
    edit(context.memory_mut().context("the context has no memory")?).map(Some)
}

/// As [`with`], for a change. A borrowed memory takes none.
unsafe fn change<T>(
    memory: llama_memory_t,
    tensors: bool,
    edit: impl FnOnce(&mut Memory) -> Result<T>,
) -> Result<Option<T>> {
    // SAFETY: as for `with`.
    unsafe { if memory.as_ref().is_some_and(|it| it.borrowed) { Ok(None) } else { with(memory, tensors, edit) } }
}

fn between(p0: llama_pos, p1: llama_pos) -> Positions {
    p0.max(0).into()..if p1 < 0 { i64::MAX } else { p1.into() }
}

/// A context's memory, or NULL if its model keeps nothing between batches.
#[unsafe(no_mangle)]
pub extern "C" fn llama_get_memory(ctx: Option<&llama_context>) -> llama_memory_t {
    ctx.and_then(|context| context.memory.as_ref()).map_or(ptr::null(), ptr::from_ref).cast_mut()
}

/// Forgets every sequence. With `data`, the cache is zeroed too, which on the host gives its pages back.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn llama_memory_clear(mem: llama_memory_t, data: bool) {
    let clear = |memory: &mut Memory| {
        memory.clear(data);
        Ok(())
    };
    // SAFETY: the caller's promise.
    guard(None, || unsafe { change(mem, data, clear) });
}

/// Removes the tokens from `p0` up to, and not including, `p1`. Here and in the functions like it, a negative end
/// leaves that side open. A negative `seq_id` stands for every sequence. Returns whether it could be done:
/// a recurrent model cannot lose the end of a sequence and keep its start.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn llama_memory_seq_rm(
    mem: llama_memory_t,
    seq_id: llama_seq_id,
    p0: llama_pos,
    p1: llama_pos,
) -> bool {
    let remove = |memory: &mut Memory| {
        Ok(memory.seq_rm((seq_id >= 0).then(|| memory.sequence(seq_id)).transpose()?, &between(p0, p1)))
    };
    // SAFETY: the caller's promise.
    guard(false, || unsafe { change(mem, false, remove) }.map(|done| done.unwrap_or(true)))
}

/// Gives one sequence some tokens of another. Under `kv_unified` the two then share them. Otherwise they are copied,
/// in place of those that the second had at these positions.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn llama_memory_seq_cp(
    mem: llama_memory_t,
    seq_id_src: llama_seq_id,
    seq_id_dst: llama_seq_id,
    p0: llama_pos,
    p1: llama_pos,
) {
    let copy = |memory: &mut Memory| {
        memory.seq_cp(memory.sequence(seq_id_src)?, memory.sequence(seq_id_dst)?, &between(p0, p1))?;
        memory.synchronize()
    };
    // SAFETY: the caller's promise.
    guard(None, || unsafe { change(mem, true, copy) });
}

/// Removes every sequence but one.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn llama_memory_seq_keep(mem: llama_memory_t, seq_id: llama_seq_id) {
    // SAFETY: the caller's promise.
    guard(None, || unsafe { change(mem, false, |memory| memory.sequence(seq_id).map(|kept| memory.seq_keep(kept))) });
}

/// Moves tokens by `delta` positions, in every sequence that shares them. Those that fall below 0 are removed.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn llama_memory_seq_add(
    mem: llama_memory_t,
    seq_id: llama_seq_id,
    p0: llama_pos,
    p1: llama_pos,
    delta: llama_pos,
) {
    let add = |memory: &mut Memory| {
        memory.seq_shift(memory.sequence(seq_id)?, &between(p0, p1), |at| at.saturating_add(delta))
    };
    // SAFETY: the caller's promise.
    guard(None, || unsafe { change(mem, false, add) });
}

/// Divides the positions of tokens by `d`, rounding down.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn llama_memory_seq_div(
    mem: llama_memory_t,
    seq_id: llama_seq_id,
    p0: llama_pos,
    p1: llama_pos,
    d: std::ffi::c_int,
) {
    let divide = |memory: &mut Memory| {
        ensure!(d > 0, "positions cannot be divided by {d}");
        memory.seq_shift(memory.sequence(seq_id)?, &between(p0, p1), |at| at / d)
    };
    // SAFETY: the caller's promise.
    guard(None, || unsafe { change(mem, false, divide) });
}

/// A sequence's first position, or -1 if it is empty. Under a window, early tokens are forgotten when room runs out.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn llama_memory_seq_pos_min(mem: llama_memory_t, seq_id: llama_seq_id) -> llama_pos {
    // SAFETY: the caller's promise.
    let held = guard(None, || unsafe { with(mem, false, |memory| Ok(memory.positions(memory.sequence(seq_id)?))) });
    held.flatten().map_or(-1, |held| *held.start())
}

/// A sequence's last position, or -1 if it is empty.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn llama_memory_seq_pos_max(mem: llama_memory_t, seq_id: llama_seq_id) -> llama_pos {
    // SAFETY: the caller's promise.
    let held = guard(None, || unsafe { with(mem, false, |memory| Ok(memory.positions(memory.sequence(seq_id)?))) });
    held.flatten().map_or(-1, |held| *held.end())
}

/// Whether `llama_memory_seq_add` can make room by moving later tokens back.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn llama_memory_can_shift(mem: llama_memory_t) -> bool {
    // SAFETY: the caller's promise.
    guard(None, || unsafe { with(mem, false, |memory| Ok(memory.can_shift())) }).unwrap_or(false)
}
