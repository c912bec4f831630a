//! Saving and restoring a context's KV cache and recurrent states. A restore that fails leaves the context as it was, and a save that
//! fails leaves any old file whole.

use std::ffi::c_char;

use anyhow::{Result, ensure};
use llama_abi::*;
use llama_runtime::{StateFile, StateOptions};

use crate::boundary::{Handle, array, array_mut, guard, path};
use crate::context::{llama_context, locked};

fn options(seq_id: llama_seq_id, flags: llama_state_seq_flags) -> StateOptions {
    StateOptions {
        seq_id: Some(seq_id),
        partial: flags & LLAMA_STATE_SEQ_FLAGS_PARTIAL_ONLY != 0,
        on_device: flags & LLAMA_STATE_SEQ_FLAGS_ON_DEVICE != 0,
    }
}

/// The bytes that `llama_state_get_data` would write now.
#[unsafe(no_mangle)]
pub extern "C" fn llama_state_get_size(ctx: Handle<llama_context>) -> usize {
    guard(0, || locked(ctx.get(), |runtime| runtime.state_size(StateOptions::default())))
}

/// Writes every sequence to a buffer. Returns the bytes written, or 0 on failure.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn llama_state_get_data(ctx: Handle<llama_context>, dst: *mut u8, size: usize) -> usize {
    guard(0, || {
        // SAFETY: `dst` has room for `size` bytes.
        let buffer = unsafe { array_mut(dst, size, "the buffer") }?;
        locked(ctx.get(), |runtime| runtime.save_state(buffer, StateOptions::default()))
    })
}

/// Replaces every sequence with those in a buffer. Returns the bytes read, or 0 on failure.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn llama_state_set_data(ctx: Handle<llama_context>, src: *const u8, size: usize) -> usize {
    guard(0, || {
        // SAFETY: `src` has `size` bytes.
        let buffer = unsafe { array(src, size, "the buffer") }?;
        locked(ctx.get(), |runtime| runtime.restore_state(buffer, StateOptions::default()))
    })
}

/// The bytes that `llama_state_seq_get_data_ext` would write now.
#[unsafe(no_mangle)]
pub extern "C" fn llama_state_seq_get_size_ext(
    ctx: Handle<llama_context>,
    seq_id: llama_seq_id,
    flags: llama_state_seq_flags,
) -> usize {
    guard(0, || locked(ctx.get(), |runtime| runtime.state_size(options(seq_id, flags))))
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
    guard(0, || {
        // SAFETY: `dst` has room for `size` bytes.
        let buffer = unsafe { array_mut(dst, size, "the buffer") }?;
        locked(ctx.get(), |runtime| runtime.save_state(buffer, options(seq_id, flags)))
    })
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
    guard(0, || {
        // SAFETY: `src` has `size` bytes.
        let buffer = unsafe { array(src, size, "the buffer") }?;
        locked(ctx.get(), |runtime| runtime.restore_state(buffer, options(dest_seq_id, flags)))
    })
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
    // SAFETY: `dst` has room for `size` bytes.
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
    // SAFETY: `src` has `size` bytes.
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
    // SAFETY: the path is a C string, and `tokens` has `n_token_count` elements.
    guard(0, || unsafe {
        locked(ctx.get(), |runtime| {
            runtime.save_state_file(path(path_session)?, None, array(tokens, n_token_count, "tokens")?)
        })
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
    // SAFETY: the path is a C string, and `tokens` has `n_token_count` elements.
    guard(0, || unsafe {
        locked(ctx.get(), |runtime| {
            runtime.save_state_file(path(filepath)?, Some(seq_id), array(tokens, n_token_count, "tokens")?)
        })
    })
}

/// Restores a file, and only then gives the caller its tokens.
fn restore(
    ctx: Handle<llama_context>,
    file: &StateFile,
    tokens: &mut [llama_token],
    count: Option<&mut usize>,
) -> Result<usize> {
    let len = file.tokens.len();
    let room = tokens.len();
    ensure!(len <= room, "the file has {len} tokens, and there is room for {room}");
    let read = locked(ctx.get(), |runtime| runtime.restore_state_file(file))?;
    tokens[..len].copy_from_slice(&file.tokens);
    if let Some(count) = count {
        *count = len;
    }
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
        // SAFETY: the path is a C string.
        let path = unsafe { path(path_session) }?;
        // SAFETY: `tokens_out` has room for `n_token_capacity` tokens.
        let tokens = unsafe { array_mut(tokens_out, n_token_capacity, "tokens_out") }?;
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
        // SAFETY: the path is a C string.
        let file = StateFile::open(unsafe { path(filepath) }?, Some(dest_seq_id))?;
        if tokens_out.is_null() {
            if let Some(count) = n_token_count_out {
                *count = file.tokens.len();
            }
            return Ok(file.header_len - size_of_val(&file.tokens[..]));
        }
        // SAFETY: `tokens_out` has room for `n_token_capacity` tokens.
        restore(ctx, &file, unsafe { array_mut(tokens_out, n_token_capacity, "tokens_out") }?, n_token_count_out)
    })
}
