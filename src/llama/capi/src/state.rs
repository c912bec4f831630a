//! Saving and restoring what a context remembers. A restore that fails leaves the context as it was, and a save that
//! fails leaves any old file whole.

use std::ffi::c_char;

use anyhow::{Result, ensure};
use llama_runtime::{StateFile, StateOptions};

use crate::boundary::{Handle, array, array_mut, guard, path};
use crate::context::{llama_context, lock};
use crate::types::{llama_seq_id, llama_token};

/// The start of a LoRA file from before GGUF.
pub const LLAMA_FILE_MAGIC_GGLA: u32 = 0x67676c61;
/// The start of a file with a whole state.
pub const LLAMA_FILE_MAGIC_GGSN: u32 = 0x6767736e;
/// The start of a file with one sequence's state.
pub const LLAMA_FILE_MAGIC_GGSQ: u32 = 0x67677371;
pub const LLAMA_SESSION_MAGIC: u32 = LLAMA_FILE_MAGIC_GGSN;
pub const LLAMA_SESSION_VERSION: u32 = 11;
pub const LLAMA_STATE_SEQ_MAGIC: u32 = LLAMA_FILE_MAGIC_GGSQ;
pub const LLAMA_STATE_SEQ_VERSION: u32 = 4;

/// Any of `LLAMA_STATE_SEQ_FLAGS_*`. A state must be restored with the flags that it was saved with.
pub type llama_state_seq_flags = u32;

pub const LLAMA_STATE_SEQ_FLAGS_NONE: u32 = 0;
/// Only what cannot be had again by removing later tokens: windows and recurrent states.
pub const LLAMA_STATE_SEQ_FLAGS_PARTIAL_ONLY: u32 = 1;
/// An older name for `LLAMA_STATE_SEQ_FLAGS_PARTIAL_ONLY`.
pub const LLAMA_STATE_SEQ_FLAGS_SWA_ONLY: u32 = 1;
/// The tensor data stays with the context, until the same sequence is next saved with this flag.
pub const LLAMA_STATE_SEQ_FLAGS_ON_DEVICE: u32 = 2;

fn options(sequence: llama_seq_id, flags: llama_state_seq_flags) -> StateOptions {
    let (partial, on_device) =
        (flags & LLAMA_STATE_SEQ_FLAGS_PARTIAL_ONLY != 0, flags & LLAMA_STATE_SEQ_FLAGS_ON_DEVICE != 0);
    StateOptions { sequence: Some(sequence), partial, on_device }
}

/// The bytes that `llama_state_get_data` would write now.
#[unsafe(no_mangle)]
pub extern "C" fn llama_state_get_size(ctx: Handle<llama_context>) -> usize {
    guard(0, || lock(ctx.get())?.state_size(StateOptions::default()))
}

/// Writes every sequence to a buffer. Returns the bytes written, or 0 on failure.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn llama_state_get_data(ctx: Handle<llama_context>, dst: *mut u8, size: usize) -> usize {
    // SAFETY: the caller's promise.
    guard(0, || lock(ctx.get())?.save_state(unsafe { array_mut(dst, size, "the buffer") }?, StateOptions::default()))
}

/// Replaces every sequence with those in a buffer. Returns the bytes read, or 0 on failure.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn llama_state_set_data(ctx: Handle<llama_context>, src: *const u8, size: usize) -> usize {
    // SAFETY: the caller's promise.
    guard(0, || lock(ctx.get())?.restore_state(unsafe { array(src, size, "the buffer") }?, StateOptions::default()))
}

/// The bytes that `llama_state_seq_get_data_ext` would write now.
#[unsafe(no_mangle)]
pub extern "C" fn llama_state_seq_get_size_ext(
    ctx: Handle<llama_context>,
    seq_id: llama_seq_id,
    flags: llama_state_seq_flags,
) -> usize {
    guard(0, || lock(ctx.get())?.state_size(options(seq_id, flags)))
}

/// Writes one sequence to a buffer. Returns the bytes written, or 0 on failure.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn llama_state_seq_get_data_ext(
    ctx: Handle<llama_context>,
    dst: *mut u8,
    size: usize,
    seq_id: llama_seq_id,
    flags: llama_state_seq_flags,
) -> usize {
    // SAFETY: the caller's promise.
    guard(0, || lock(ctx.get())?.save_state(unsafe { array_mut(dst, size, "the buffer") }?, options(seq_id, flags)))
}

/// Replaces a sequence with the one in a buffer, whichever that was saved from. Returns the bytes read, or 0 on failure.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn llama_state_seq_set_data_ext(
    ctx: Handle<llama_context>,
    src: *const u8,
    size: usize,
    dest_seq_id: llama_seq_id,
    flags: llama_state_seq_flags,
) -> usize {
    // SAFETY: the caller's promise.
    guard(0, || lock(ctx.get())?.restore_state(unsafe { array(src, size, "the buffer") }?, options(dest_seq_id, flags)))
}

/// `llama_state_seq_get_size_ext` with no flags.
#[unsafe(no_mangle)]
pub extern "C" fn llama_state_seq_get_size(ctx: Handle<llama_context>, seq_id: llama_seq_id) -> usize {
    llama_state_seq_get_size_ext(ctx, seq_id, LLAMA_STATE_SEQ_FLAGS_NONE)
}

/// `llama_state_seq_get_data_ext` with no flags.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn llama_state_seq_get_data(
    ctx: Handle<llama_context>,
    dst: *mut u8,
    size: usize,
    seq_id: llama_seq_id,
) -> usize {
    // SAFETY: the caller's promise.
    unsafe { llama_state_seq_get_data_ext(ctx, dst, size, seq_id, LLAMA_STATE_SEQ_FLAGS_NONE) }
}

/// `llama_state_seq_set_data_ext` with no flags.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn llama_state_seq_set_data(
    ctx: Handle<llama_context>,
    src: *const u8,
    size: usize,
    dest_seq_id: llama_seq_id,
) -> usize {
    // SAFETY: the caller's promise.
    unsafe { llama_state_seq_set_data_ext(ctx, src, size, dest_seq_id, LLAMA_STATE_SEQ_FLAGS_NONE) }
}

/// Writes every sequence to a file, after some tokens of the caller's.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn llama_state_save_file(
    ctx: Handle<llama_context>,
    path_session: *const c_char,
    tokens: *const llama_token,
    n_token_count: usize,
) -> bool {
    // SAFETY: the caller's promise.
    guard(0, || unsafe {
        lock(ctx.get())?.save_state_file(path(path_session)?, None, array(tokens, n_token_count, "tokens")?)
    }) > 0
}

/// Writes one sequence to a file, after some tokens of the caller's. Returns the file's size, or 0 on failure.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn llama_state_seq_save_file(
    ctx: Handle<llama_context>,
    filepath: *const c_char,
    seq_id: llama_seq_id,
    tokens: *const llama_token,
    n_token_count: usize,
) -> usize {
    // SAFETY: the caller's promise.
    guard(0, || unsafe {
        lock(ctx.get())?.save_state_file(path(filepath)?, Some(seq_id), array(tokens, n_token_count, "tokens")?)
    })
}

/// Restores a file, and only then gives the caller its tokens.
fn restore(
    ctx: Handle<llama_context>,
    file: &StateFile,
    tokens: &mut [llama_token],
    count: Option<&mut usize>,
) -> Result<usize> {
    let (len, room) = (file.tokens.len(), tokens.len());
    ensure!(len <= room, "the file has {len} tokens, and there is room for {room}");
    let read = lock(ctx.get())?.restore_state_file(file)?;
    tokens[..len].copy_from_slice(&file.tokens);
    count.into_iter().for_each(|count| *count = len);
    Ok(read)
}

/// Replaces every sequence with those in a file, and gives back its tokens.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn llama_state_load_file(
    ctx: Handle<llama_context>,
    path_session: *const c_char,
    tokens_out: *mut llama_token,
    n_token_capacity: usize,
    n_token_count_out: Option<&mut usize>,
) -> bool {
    guard(false, || {
        // SAFETY: the caller's promise.
        let (path, tokens) = unsafe { (path(path_session)?, array_mut(tokens_out, n_token_capacity, "tokens_out")?) };
        restore(ctx, &StateFile::open(path, None)?, tokens, n_token_count_out).map(|_| true)
    })
}

/// Replaces a sequence with the one in a file, and gives back its tokens. If `tokens_out` is NULL, it only counts
/// them. Returns the bytes read, or 0 on failure.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn llama_state_seq_load_file(
    ctx: Handle<llama_context>,
    filepath: *const c_char,
    dest_seq_id: llama_seq_id,
    tokens_out: *mut llama_token,
    n_token_capacity: usize,
    n_token_count_out: Option<&mut usize>,
) -> usize {
    guard(0, || {
        // SAFETY: the caller's promise.
        let file = StateFile::open(unsafe { path(filepath) }?, Some(dest_seq_id))?;
        if tokens_out.is_null() {
            n_token_count_out.into_iter().for_each(|count| *count = file.tokens.len());
            return Ok(file.header_len - size_of_val(&file.tokens[..]));
        }
        // SAFETY: the caller's promise.
        restore(ctx, &file, unsafe { array_mut(tokens_out, n_token_capacity, "tokens_out") }?, n_token_count_out)
    })
}
