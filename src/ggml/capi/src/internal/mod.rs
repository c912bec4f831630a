//! Functions that no installed header declares, but that plug-ins built for ggml import.

mod meta;
mod quants;

use std::sync::{Condvar, Mutex, PoisonError};

use ::ggml_backend::{host, log, transfer};
use ggml_core::build::amend;
use ggml_core::{alloc, graph};
use ggml_ops::RopeParams;

use crate::prelude::*;

/// The log callback that is in place until another is set.
#[export]
pub unsafe extern "C" fn ggml_log_callback_default(
    level: CEnum<ggml_log_level>,
    text: *const c_char,
    user_data: *mut c_void,
) {
    // SAFETY: the text is a C string.
    unsafe { log::to_stderr(level, text, user_data) }
}

/// Prints this thread's stack on stderr.
#[export]
pub extern "C-unwind" fn ggml_print_backtrace() {
    ::ggml_backend::abort::print_backtrace();
}

/// Memory aligned to 64 bytes, or NULL.
#[export]
pub extern "C-unwind" fn ggml_aligned_malloc(size: usize) -> *mut c_void {
    host::allocate(size).map_or(ptr::null_mut(), |memory| memory.as_ptr().cast())
}

/// Frees such memory.
#[export]
pub unsafe extern "C-unwind" fn ggml_aligned_free(memory: *mut c_void, size: usize) {
    // SAFETY: it is null or comes from there.
    unsafe { host::deallocate(memory.cast(), size) }
}

/// C takes the lock in one call and releases it in another, which a guard cannot do.
static CRITICAL_SECTION: (Mutex<bool>, Condvar) = (Mutex::new(false), Condvar::new());

/// Takes a lock that the whole process shares.
#[export]
pub extern "C-unwind" fn ggml_critical_section_start() {
    let (is_taken, released) = &CRITICAL_SECTION;
    let guard = is_taken.lock().unwrap_or_else(PoisonError::into_inner);
    *released.wait_while(guard, |is_taken| *is_taken).unwrap_or_else(PoisonError::into_inner) = true;
}

/// Releases that lock.
#[export]
pub extern "C-unwind" fn ggml_critical_section_end() {
    let (is_taken, released) = &CRITICAL_SECTION;
    *is_taken.lock().unwrap_or_else(PoisonError::into_inner) = false;
    released.notify_one();
}

/// The dimensions between which YaRN blends.
#[export]
pub extern "C-unwind" fn ggml_rope_yarn_corr_dims(
    n_dims: c_int,
    n_ctx_orig: c_int,
    freq_base: f32,
    beta_fast: f32,
    beta_slow: f32,
    truncate: bool,
    dims: Out<[f32; 2]>,
) {
    let plain = RopeParams::plain(size(n_dims), GGML_ROPE_TYPE_NORMAL);
    store(
        dims,
        RopeParams { n_ctx_orig, freq_base, beta_fast, beta_slow, untruncated: !truncate, ..plain }.yarn_corr_dims(),
    );
}

/// What `ggml_rope_set_truncate` has set.
#[export]
pub extern "C-unwind" fn ggml_rope_get_truncate(a: ConstArg<Tensor>) -> bool {
    amend::rope_truncates(*a)
}

/// Whether the allocator may put the operator's result in the memory of a source.
#[export]
pub extern "C-unwind" fn ggml_op_can_inplace(op: CEnum<ggml_op>) -> bool {
    op.get().is_some_and(alloc::can_compute_in_place)
}

/// Whether a backend may ask for scratch memory behind the operator's result.
#[export]
pub extern "C-unwind" fn ggml_op_alloc_size_may_expand(op: CEnum<ggml_op>) -> bool {
    op.get().is_some_and(alloc::may_take_extra_room)
}

/// A `uid` that no graph had before.
#[export]
pub extern "C-unwind" fn ggml_graph_next_uid() -> u64 {
    graph::next_uid()
}

/// A graph of the nodes from `i0` up to `i1`, which borrows the lists of `cgraph`.
#[export]
pub extern "C-unwind" fn ggml_graph_view(cgraph: Arg<Graph>, i0: c_int, i1: c_int) -> ggml_cgraph {
    cgraph.view(size(i0)..size(i1))
}

/// Whether the nodes at these indices have these operators, and nothing else needs any but the `outputs` among them.
#[export]
pub unsafe extern "C-unwind" fn ggml_can_fuse_subgraph_ext(
    cgraph: ConstArg<Graph>,
    node_idxs: *const c_int,
    count: c_int,
    ops: *const CEnum<ggml_op>,
    outputs: *const c_int,
    num_outputs: c_int,
) -> bool {
    // SAFETY: the arrays have those lengths.
    let (indices, ops, outputs) =
        unsafe { (array(node_idxs, size(count)), array(ops, size(count)), array(outputs, size(num_outputs))) };
    let node = |index: &c_int| cgraph.nodes().get(*index as usize).copied();
    let nodes: Vec<Tensor> =
        indices.iter().zip(ops).map_while(|(index, &op)| node(index).filter(|node| op == node.op())).collect();
    nodes.len() == indices.len()
        && graph::can_fuse(*cgraph, &nodes, &outputs.iter().filter_map(node).collect::<Vec<_>>())
}

/// The slots of a hash set for at least `min_size` tensors.
#[export]
pub extern "C-unwind" fn ggml_hash_size(min_size: usize) -> usize {
    graph::hash_size(min_size)
}

/// An empty set of tensors.
#[export]
pub extern "C-unwind" fn ggml_hash_set_new(size: usize) -> ggml_hash_set {
    let size = graph::hash_size(size);
    let used = vec![0; size.div_ceil(32)].into_boxed_slice();
    let keys = vec![ptr::null_mut::<ggml_tensor>(); size].into_boxed_slice();
    ggml_hash_set { size, used: Box::into_raw(used).cast::<u32>(), keys: Box::into_raw(keys).cast() }
}

/// Empties a set.
#[export]
pub unsafe extern "C-unwind" fn ggml_hash_set_reset(set: Arg<&ggml_hash_set>) {
    // SAFETY: the set has a bit for each slot.
    unsafe { array_mut(set.used, set.size.div_ceil(32)) }.fill(0);
}

/// Frees a set from `ggml_hash_set_new`. One of zeros has nothing to free.
#[export]
pub unsafe extern "C-unwind" fn ggml_hash_set_free(set: Arg<&ggml_hash_set>) {
    if !set.keys.is_null() {
        let used = ptr::slice_from_raw_parts_mut(set.used, set.size.div_ceil(32));
        let keys = ptr::slice_from_raw_parts_mut(set.keys, set.size);
        // SAFETY: both are the boxes from there.
        drop(unsafe { (Box::from_raw(used), Box::from_raw(keys)) });
    }
}

/// A buffer with a plug-in's functions and `context`.
#[export]
pub unsafe extern "C-unwind" fn ggml_backend_buffer_init(
    buft: Arg<BufferType>,
    iface: ggml_backend_buffer_i,
    context: *mut c_void,
    size: usize,
) -> Owned<Buffer> {
    // SAFETY: the plug-in vouches for its functions.
    unsafe { Buffer::from_parts(*buft, iface, context, size) }
}

/// Has the buffer of `dst` copy a tensor itself. False if it cannot.
#[export]
pub extern "C-unwind" fn ggml_backend_buffer_copy_tensor(src: ConstArg<Tensor>, dst: Arg<Tensor>) -> bool {
    transfer::try_copy(*src, *dst)
}

/// One buffer that takes over several.
#[export]
pub unsafe extern "C-unwind" fn ggml_backend_multi_buffer_alloc_buffer(
    buffers: *mut ggml_backend_buffer_t,
    n_buffers: usize,
) -> Buffer {
    // SAFETY: the array holds that many buffers, which the caller gives up and uses no longer than the result.
    let parts = unsafe { handles(buffers, n_buffers).into_iter().map(|part| Owned::new(part).aliased()).collect() };
    Buffer::from_buffers(parts).release()
}

/// Whether the buffer is such a one.
#[export]
pub extern "C-unwind" fn ggml_backend_buffer_is_multi_buffer(buffer: Arg<Buffer>) -> bool {
    buffer.parts().is_some()
}

/// Says what each of its parts holds.
#[export]
pub extern "C-unwind" fn ggml_backend_multi_buffer_set_usage(
    buffer: Arg<Buffer>,
    usage: CEnum<ggml_backend_buffer_usage>,
) {
    buffer.set_usage(usage);
}
