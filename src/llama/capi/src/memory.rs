//! Editing a context's memory: its KV cache and recurrent states.
//!
//! A range of positions runs from `p0` up to, and not including, `p1`. A negative end leaves that side open.

use std::ops::RangeInclusive;
use std::ptr;

use anyhow::{Result, ensure};
use llama::{Context, Memory};
use llama_abi::{llama_pos, llama_seq_id};
use llama_runtime::Positions;

use crate::boundary::{Handle, guard};
use crate::context::llama_context;

/// A context's KV cache and recurrent states.
pub struct llama_memory_i {
    pub(crate) owner: Context,
    /// It is a draft model's view of its target's memory, through which nothing is changed.
    is_borrowed: bool,
}

/// A context owns its memory. NULL stands for one that is always empty.
pub type llama_memory_t = *mut llama_memory_i;

impl llama_memory_i {
    /// `None` if the model keeps nothing between batches.
    pub(crate) fn of(context: &Context, target: Option<&Context>) -> Result<Option<Self>> {
        context.with(|runtime| {
            let is_borrowed = runtime.borrows_memory();
            let owner = if is_borrowed { target } else { runtime.memory().map(|_| context) };
            Ok(owner.map(|owner| Self { owner: owner.clone(), is_borrowed }))
        })
    }
}

/// The context through which a memory may be changed.
fn writable(memory: &Handle<llama_memory_i>) -> Option<&Context> {
    memory.get().filter(|memory| !memory.is_borrowed).map(|memory| &memory.owner)
}

fn edit(memory: Handle<llama_memory_i>, edit: impl FnOnce(&mut Memory) -> Result<()>) -> Result<()> {
    writable(&memory).map_or(Ok(()), |context| context.with_memory(edit))
}

fn between(p0: llama_pos, p1: llama_pos) -> Positions {
    p0.max(0).into()..if p1 < 0 { i64::MAX } else { p1.into() }
}

/// A context's memory, or NULL if its model keeps nothing between batches.
#[unsafe(no_mangle)]
pub extern "C" fn llama_get_memory(ctx: Option<&llama_context>) -> llama_memory_t {
    ctx.and_then(|context| context.memory.as_ref()).map_or(ptr::null(), ptr::from_ref).cast_mut()
}

/// Removes every sequence. With `data`, the KV cache is zeroed too, which on the host gives its pages back.
#[unsafe(no_mangle)]
pub extern "C" fn llama_memory_clear(mem: Handle<llama_memory_i>, data: bool) {
    let clear = |memory: &mut Memory| {
        memory.clear(data);
        Ok(())
    };
    guard((), || match writable(&mem) {
        Some(context) if data => context.with_idle_memory(clear),
        Some(context) => context.with_memory(clear),
        None => Ok(()),
    });
}

/// Removes the tokens from `p0` up to, and not including, `p1`. Here and in the functions like it, a negative end
/// leaves that side open. A negative `seq_id` stands for every sequence. Returns whether it could be done:
/// a recurrent model cannot lose the end of a sequence and keep its start.
#[unsafe(no_mangle)]
pub extern "C" fn llama_memory_seq_rm(
    mem: Handle<llama_memory_i>,
    seq_id: llama_seq_id,
    p0: llama_pos,
    p1: llama_pos,
) -> bool {
    let remove = |memory: &mut Memory| {
        let sequence = if seq_id < 0 { None } else { Some(memory.check_seq_id(seq_id)?) };
        Ok(memory.seq_rm(sequence, &between(p0, p1)))
    };
    guard(false, || writable(&mem).map_or(Ok(true), |context| context.with_memory(remove)))
}

/// Gives one sequence some tokens of another. Under `kv_unified` the two then share their cells. Otherwise the cells
/// are copied, in place of those that the second had at these positions.
#[unsafe(no_mangle)]
pub extern "C" fn llama_memory_seq_cp(
    mem: Handle<llama_memory_i>,
    seq_id_src: llama_seq_id,
    seq_id_dst: llama_seq_id,
    p0: llama_pos,
    p1: llama_pos,
) {
    let copy = |memory: &mut Memory| {
        memory.seq_cp(memory.check_seq_id(seq_id_src)?, memory.check_seq_id(seq_id_dst)?, &between(p0, p1))?;
        memory.synchronize()
    };
    guard((), || writable(&mem).map_or(Ok(()), |context| context.with_idle_memory(copy)));
}

/// Removes every sequence but one.
#[unsafe(no_mangle)]
pub extern "C" fn llama_memory_seq_keep(mem: Handle<llama_memory_i>, seq_id: llama_seq_id) {
    guard((), || {
        edit(mem, |memory| {
            memory.seq_keep(memory.check_seq_id(seq_id)?);
            Ok(())
        })
    });
}

/// Shifts tokens by `delta` positions, in every sequence that shares them. Those that fall below 0 are removed. Their
/// keys are rotated (the K-shift) before they are next used.
#[unsafe(no_mangle)]
pub extern "C" fn llama_memory_seq_add(
    mem: Handle<llama_memory_i>,
    seq_id: llama_seq_id,
    p0: llama_pos,
    p1: llama_pos,
    delta: llama_pos,
) {
    guard((), || {
        edit(mem, |memory| {
            memory.seq_shift(memory.check_seq_id(seq_id)?, &between(p0, p1), |pos| pos.saturating_add(delta))
        })
    });
}

/// Divides the positions of tokens by `d`, rounding down.
#[unsafe(no_mangle)]
pub extern "C" fn llama_memory_seq_div(
    mem: Handle<llama_memory_i>,
    seq_id: llama_seq_id,
    p0: llama_pos,
    p1: llama_pos,
    d: std::ffi::c_int,
) {
    guard((), || {
        edit(mem, |memory| {
            ensure!(d > 0, "positions cannot be divided by {d}");
            memory.seq_shift(memory.check_seq_id(seq_id)?, &between(p0, p1), |pos| pos / d)
        })
    });
}

fn positions(memory: Handle<llama_memory_i>, seq_id: llama_seq_id) -> Result<Option<RangeInclusive<llama_pos>>> {
    let Some(memory) = memory.get() else { return Ok(None) };
    memory.owner.with_memory(|memory| Ok(memory.seq_pos_range(memory.check_seq_id(seq_id)?)))
}

/// A sequence's first position, or -1 if it is empty. An SWA cache evicts early tokens when it runs out of cells.
#[unsafe(no_mangle)]
pub extern "C" fn llama_memory_seq_pos_min(mem: Handle<llama_memory_i>, seq_id: llama_seq_id) -> llama_pos {
    guard(None, || positions(mem, seq_id)).map_or(-1, |held| *held.start())
}

/// A sequence's last position, or -1 if it is empty.
#[unsafe(no_mangle)]
pub extern "C" fn llama_memory_seq_pos_max(mem: Handle<llama_memory_i>, seq_id: llama_seq_id) -> llama_pos {
    guard(None, || positions(mem, seq_id)).map_or(-1, |held| *held.end())
}

/// Whether the context can be shifted: that is, whether `llama_memory_seq_add` can move later tokens back.
#[unsafe(no_mangle)]
pub extern "C" fn llama_memory_can_shift(mem: Handle<llama_memory_i>) -> bool {
    guard(false, || mem.get().map_or(Ok(false), |memory| memory.owner.with_memory(|memory| Ok(memory.can_shift()))))
}
